"""What a request to vLLM's HTTP API says about sampling. Only known fields are taken, so no header or key is."""

import json
from typing import Any

from rolltape.traces.importers.episode import HAS_IMAGES
from rolltape.traces.importers.record import Record
from rolltape.traces.importers.settings import SAMPLING_NAMES, read_sampling

_GUIDES = ("json", "regex", "choice", "grammar", "whitespace_pattern")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "reasoning_text")
# By the field that shows it, what a trace cannot hold. Some of the fields are SGLang's.
_UNREPLAYABLE = {
    **dict.fromkeys(["features", "content_parts", "image_data", "audio_data", "video_data"], HAS_IMAGES),
    **dict.fromkeys(["prompt_embeds", "input_embeds"], "prompt embeddings"),
    "use_beam_search": "beam search",
    "logits_processors": "a custom logits processor",
    "lora_path": "a LoRA adapter that the log does not identify",
    "watermark": "a watermark",
}


def request_sampling(request: Record) -> dict[str, Any]:
    """A parameter that was left out stays unknown: the server took it from the model's generation_config.json."""
    given = {name: value for name, value in request.values.items() if name in SAMPLING_NAMES and value is not None}
    if request.has("max_completion_tokens"):
        given["max_tokens"] = request.integer("max_completion_tokens")
    if grammar := _grammar(request):
        given["structured_outputs"] = grammar
    if extra := request.child("extra_args").values | request.child("vllm_xargs").values:
        given["extra_args"] = extra
    sampling = read_sampling(request.with_values(given))
    if isinstance(sampling.get("stop"), str):
        sampling["stop"] = [sampling["stop"]]
    return sampling | ({"top_k": -1} if sampling.get("top_k") == 0 else {})


def _grammar(request: Record) -> dict[str, Any]:
    """As in vLLM, `response_format` adds to the options that the request gives otherwise."""
    grammar = request.child("structured_outputs").values.copy()
    grammar |= {name: request.values[f"guided_{name}"] for name in _GUIDES if request.has(f"guided_{name}")}
    if request.has("structural_tag"):
        grammar["structural_tag"] = request.text("structural_tag")

    wanted = request.child("response_format")
    if wanted.text("type") == "json_object":
        grammar["json_object"] = True
    elif wanted.text("type") == "json_schema":
        grammar["json"] = wanted.child("json_schema").values.get("schema")
    elif wanted.text("type") == "structural_tag":
        grammar["structural_tag"] = json.dumps(wanted.free_form())
    return {name: rule for name, rule in grammar.items() if rule is not None}


def unreplayable(request: Record) -> str | None:
    if has_media(request, "messages"):
        return HAS_IMAGES
    if request.typed("tool_choice", "text or an object", str, dict) not in (None, "none", "auto"):
        return "a grammar from tool_choice"
    return next((reason for name, reason in _UNREPLAYABLE.items() if request.values.get(name)), None)


def has_media(request: Record, name: str) -> bool:
    """Whether the messages under this name hold anything but text."""
    messages = [] if isinstance(request.values.get(name), str) else request.children(name)
    contents = [message.values.get("content") for message in messages]
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and part.get("type", "text") not in _TEXT_PARTS for part in parts)
