"""The bodies of vLLM's HTTP API, for completions and for chat: a request, a choice, and the chunks of a stream.

Only known fields are taken, so no header or key is.
"""

import json
import math
import re
from contextlib import suppress
from typing import Any

from rolltape.traces.columns import Array
from rolltape.traces.importers.fields import SAMPLING_NAMES, Top, read_sampling, read_top
from rolltape.traces.importers.format import HAS_IMAGES
from rolltape.traces.importers.record import Floats, Record
from rolltape.traces.rollout import Rollout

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

_ID_PREFIX = "token_id:"
_ASK_FOR_IDS = (
    'Text cannot be replayed, because it may tokenize differently. Send "return_token_ids": true with each request, '
    "or run the server under `rolltape record`"
)

_EVENT = re.compile(r"^data: ?(.*?)\r?$", re.MULTILINE)
_LOGPROB_LISTS = ("content", "tokens", "token_logprobs", "top_logprobs")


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


def read_prompt(request: Record, response: Record, choice: Record, number: int) -> Array:
    """Of a request's prompts, the one with this number."""
    for holder in (choice, response):
        if holder.has("prompt_token_ids"):
            return holder.integers("prompt_token_ids")

    name = next(filter(request.has, ("token_ids", "input_ids")), "prompt")
    prompts = request.values.get(name)
    if isinstance(prompts, list) and prompts and not request.has("truncate_prompt_tokens"):
        prompts = prompts if isinstance(prompts[0], list | str) else [prompts]
        if number < len(prompts) and isinstance(prompts[number], list):
            return request.holding(name, prompts[number]).integers(name)
    return response.fail("prompt_token_ids", f"is missing. {_ASK_FOR_IDS}")


def read_choice(name: str, prompt: Array, choice: Record, request: Record) -> Rollout:
    """With its tokens, logprobs and finish reason."""
    logprobs = choice.child("logprobs")
    # With `echo`, completions put the prompt's tokens before the generated ones.
    echoed = len(prompt) if request.flag("echo") else 0
    columns = _chat_columns(logprobs) if _is_chat(logprobs) else _completion_columns(logprobs, echoed)

    token_ids = _token_ids(choice, columns.items("tokens") if choice.has("logprobs") else None)
    if len(token_ids) and not columns.items("token_logprobs"):
        sampled, top = Floats.all_unknown(len(token_ids)), Top()
    else:
        sampled = columns.floats("token_logprobs", len(token_ids))
        top = _top(logprobs, columns.items("top_logprobs"), token_ids, request)

    rollout = Rollout(name, prompt, token_ids, *sampled, finish_reason=choice.text("finish_reason"))
    rollout.top_ids, rollout.top_logprobs = top
    return rollout


def _is_chat(logprobs: Record) -> bool:
    return "content" in logprobs.values


def _top(logprobs: Record, listed: list[Any], token_ids: Array, request: Record) -> Top:
    # With `logprob_token_ids`, the lists hold the tokens that were asked for, however unlikely.
    if len(listed) != len(token_ids) or not any(listed) or request.values.get("logprob_token_ids"):
        return Top()

    try:
        if _is_chat(logprobs):
            tops = list(map(_chat_top, listed, token_ids.tolist()))
        else:
            tops = _completion_tops(listed, request)
    except _UnknownIdError:
        return Top()
    except (TypeError, KeyError, AttributeError, OverflowError):
        logprobs.fail("top_logprobs", "must give a token and a logprob for each entry")
    return read_top(logprobs, "top_logprobs", tops)


def _chat_columns(logprobs: Record) -> Record:
    """Chat's list of tokens, as the columns that completions have."""
    content = logprobs.items("content")
    if not {dict}.issuperset(map(type, content)):
        logprobs.fail("content", "must be a list of objects")

    names = {"token_logprobs": "logprob", "top_logprobs": "top_logprobs"}
    columns = {column: [token.get(name) for token in content] for column, name in names.items()}
    columns["tokens"] = list(map(_token_of, content))
    return Record(columns, logprobs.place, f"{logprobs.prefix}content as ")


def _completion_columns(logprobs: Record, echoed: int) -> Record:
    columns = {name: logprobs.items(name)[echoed:] for name in ("tokens", "token_logprobs", "top_logprobs")}
    return Record(columns, logprobs.place, logprobs.prefix)


def _token_ids(choice: Record, tokens: list[Any] | None) -> Array:
    if not choice.has("token_ids") and tokens is not None:
        with suppress(_UnknownIdError, AttributeError):
            choice = choice.holding("token_ids", list(map(_token_id, tokens)))
    if not choice.has("token_ids"):
        choice.fail("token_ids", f"is missing. {_ASK_FOR_IDS}")
    return choice.integers("token_ids")


class _UnknownIdError(Exception):
    """A token's id is unknown, as when it is given as text."""


def _token_of(entry: dict[str, Any]) -> Any:
    """/inference/v1/generate gives a token's id where chat gives its text."""
    return entry.get("token") if entry.get("token_id") is None else entry["token_id"]


def _token_id(token: Any) -> Any:
    if isinstance(token, int | float):
        return token
    digits = token.removeprefix(_ID_PREFIX)
    if digits == token or not digits.isdecimal() or len(digits) > 10:
        raise _UnknownIdError
    return int(digits)


def _completion_tops(listed: list[Any], request: Record) -> list[Any]:
    """vLLM adds the sampled token to the top k, wherever it ranks."""
    width = request.integer("logprobs", low=-1) if request.values.get("logprobs") is not True else None
    tops = [[(_token_id(token), value) for token, value in (top or {}).items()] for top in listed]
    if width is None or width < 0:
        return tops
    return [top if len(top) <= width else sorted(top, key=lambda pair: -pair[1])[:width] for top in tops]


def _chat_top(listed: Any, sampled: int) -> list[tuple[int, float]]:
    """vLLM lists the sampled token first and then cuts to k. If it is the least likely, it may not be in the top k."""
    top = [(_token_id(_token_of(entry)), entry["logprob"]) for entry in listed or []]
    if len(dict(top)) < len(top):
        raise _UnknownIdError  # /inference/v1/generate in vLLM 0.18 gives every entry the sampled token's id

    if top and type(rank := listed[0].get("rank")) is int:
        return top if rank <= len(top) else top[1:]
    if top and top[0][0] == sampled and all(value > top[0][1] for _, value in top[1:]):
        unlisted = 1 - sum(math.exp(value) for _, value in top)
        return top if math.exp(top[0][1]) >= unlisted else top[1:]
    return top


def chunks_of(holder: Record, name: str) -> list[Record]:
    """A stream is logged as a list of objects or of lines, or as the text of its events."""
    logged = holder.values[name]
    chunks = []
    for number, item in enumerate([logged] if isinstance(logged, str) else holder.items(name)):
        where = f"{name}[{number}]"
        parts = _objects_in(item) if isinstance(item, str) else [item]
        chunks += [holder.holding(where, part).decoded(where) for part in parts]
    return chunks


def _objects_in(text: str) -> list[str]:
    """Leaves out "[DONE]", the comments that keep a connection alive, and a proxy's error page."""
    return [part for part in _EVENT.findall(text) or [text.strip()] if part.startswith("{")]


def is_chunk(request: Record, response: Record) -> bool:
    return bool(request.values.get("stream")) and any(
        choice.has("delta") or not choice.has("finish_reason") for choice in response.children("choices")
    )


def join_chunks(chunks: list[Record], line: Record) -> Record:
    response: dict[str, Any] = {}
    choices: dict[int, dict[str, Any]] = {}
    for chunk in chunks:
        response |= {name: value for name, value in chunk.values.items() if value is not None}
        for choice in chunk.children("choices"):
            index = choice.integer("index") or 0
            # A stream that stops before its finish reason was interrupted.
            _extend(choices.setdefault(index, {"index": index, "finish_reason": "abort"}), choice)
    return Record(response | {"choices": [choices[index] for index in sorted(choices)]}, line.place, "response.")


def _extend(whole: dict[str, Any], choice: Record) -> None:
    for name, value in choice.values.items():
        if name in ("token_ids", "response_token_ids"):
            if value is not None:
                whole.setdefault(name, []).extend(choice.items(name))
        elif name != "logprobs" and (value is not None or name not in whole):
            whole[name] = value

    logprobs = choice.child("logprobs")
    for name in filter(logprobs.has, _LOGPROB_LISTS):
        whole.setdefault("logprobs", {}).setdefault(name, []).extend(logprobs.items(name))
