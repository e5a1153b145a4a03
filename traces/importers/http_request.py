"""What a request to vLLM's HTTP API says about sampling. Only known fields are taken, so no header or key is."""

from typing import Any

from rolltape.traces.importers.episode import HAS_IMAGES
from rolltape.traces.importers.record import Record
from rolltape.traces.importers.settings import SAMPLING_NAMES, read_sampling

_GUIDES = ("json", "regex", "choice", "grammar")


def request_sampling(request: Record) -> dict[str, Any]:
    """A parameter that was left out stays unknown: the server took it from the model's generation_config.json."""
    given = {name: value for name, value in request.values.items() if name in SAMPLING_NAMES and value is not None}
    if request.has("max_completion_tokens"):
        given["max_tokens"] = request.integer("max_completion_tokens")
    if grammar := _grammar(request):
        given["structured_outputs"] = grammar
    sampling = read_sampling(Record(given, request.place, request.prefix))
    if isinstance(sampling.get("stop"), str):
        sampling["stop"] = [sampling["stop"]]
    return sampling | ({"top_k": -1} if sampling.get("top_k") == 0 else {})


def _grammar(request: Record) -> dict[str, Any]:
    wanted = request.child("response_format")
    if wanted.text("type") == "json_object":
        return {"json_object": True}
    if wanted.text("type") == "json_schema":
        return {"json": wanted.child("json_schema").values.get("schema")}
    return {name: request.values[f"guided_{name}"] for name in _GUIDES if request.has(f"guided_{name}")}


def unreplayable(request: Record) -> str | None:
    parts = (part for message in request.children("messages") for part in _content_parts(message))
    if any(part.get("type", "text") not in ("text", "refusal", "thinking") for part in parts):
        return HAS_IMAGES
    if request.has("prompt_embeds"):
        return "prompt embeddings"
    if request.typed("use_beam_search", "true or false", bool):
        return "beam search"
    if request.typed("tool_choice", "text or an object", str, dict) not in (None, "none", "auto"):
        return "a grammar from tool_choice"
    return None


def _content_parts(message: Record) -> list[dict[str, Any]]:
    content = message.values.get("content")
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
