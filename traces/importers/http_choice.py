"""The tokens and logprobs in one choice of a response from vLLM's HTTP API, for completions and for chat."""

import math
from contextlib import suppress
from typing import Any

from rolltape.traces.columns import Array
from rolltape.traces.importers.episode import all_unknown
from rolltape.traces.importers.record import Record
from rolltape.traces.importers.top import read_top

_ID_PREFIX = "token_id:"
ASK_FOR_IDS = (
    'Text cannot be replayed, because it may tokenize differently. Send "return_token_ids": true with each request, '
    "or run the server under `rolltape record`"
)


def read_choice(choice: Record, request: Record, echoed: int) -> dict[str, Any]:
    """Rollout's per-token fields. With `echo`, completions put `echoed` prompt tokens before the generated ones."""
    logprobs = choice.child("logprobs")
    is_chat = "content" in logprobs.values
    columns = _chat_columns(logprobs) if is_chat else _completion_columns(logprobs, echoed)
    token_ids = _token_ids(choice, columns.items("tokens") if choice.has("logprobs") else None)
    if not columns.items("token_logprobs") and len(token_ids):
        values, unknown = all_unknown(len(token_ids))
        return {"token_ids": token_ids, "logprobs": values, "unknown": unknown}
    values, unknown = columns.floats("token_logprobs", len(token_ids))
    found = {"token_ids": token_ids, "logprobs": values, "unknown": unknown}
    listed = columns.items("top_logprobs")
    # With `logprob_token_ids`, the lists hold the tokens that were asked for, however unlikely.
    if len(listed) != len(token_ids) or not any(listed) or request.values.get("logprob_token_ids"):
        return found
    try:
        tops = list(map(_chat_top, listed, token_ids.tolist())) if is_chat else _completion_tops(listed, request)
    except _UnknownIdError:
        return found
    except (TypeError, KeyError, AttributeError, OverflowError):
        logprobs.fail("top_logprobs", "must give a token and a logprob for each entry")
    return found | read_top(logprobs, "top_logprobs", tops)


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
        choice.fail("token_ids", f"is missing. {ASK_FOR_IDS}")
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
