"""Joins the chunks of a streamed response into the response that the server would have sent whole."""

import re
from typing import Any

from rolltape.traces.importers.record import Record

_EVENT = re.compile(r"^data: ?(.*?)\r?$", re.MULTILINE)
_LOGPROB_LISTS = ("content", "tokens", "token_logprobs", "top_logprobs")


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


def join(chunks: list[Record], line: Record) -> Record:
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
