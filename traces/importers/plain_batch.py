"""Many lines of plain JSONL straight into one Arrow batch, since rollouts may be short and many.

Only ordinary lines from one engine are taken. Anything else is left to plain.py, which reads it or says what is wrong.
"""

import struct
from collections.abc import Sequence
from itertools import repeat
from operator import is_not
from typing import Annotated, Any

import msgspec
import numpy as np
import orjson
import pyarrow as pa
from msgspec.structs import astuple

from rolltape.traces.columns import Array, lengths_of, list_column
from rolltape.traces.errors import RolltapeError
from rolltape.traces.format.schema import ROLLOUTS
from rolltape.traces.importers.fields import likeliest_first, read_sampling
from rolltape.traces.importers.record import HTTP_MINUS_INFINITY, INT32_MAX, Record, packed
from rolltape.traces.rollout import inconsistency, sampling_text

_Count = Annotated[int, msgspec.Meta(ge=0, le=INT32_MAX)]
_Columns = dict[str, Sequence[Any]]  # by field, each line's value
_NULL = msgspec.Raw(b"null")
_AS_THEY_ARE = ("request_id", "time", "cache_salt", "cached_tokens", "unreplayable", "reward", "finish_reason")
# Each list of integers, and the lowest value that it may hold.
_INTEGER_LISTS = {"prompt_token_ids": 0, "token_ids": 0, "ranks": -1, "picked_ids": -1, "preempted_at": -1}
_INTEGER_LISTS |= {"versions": -INT32_MAX, "version_starts": 0}
_IN_A_NUMBER = b"0123456789+-.eE \t"


class _Line(msgspec.Struct, gc=False):
    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    ranks: list[int] | None = None
    picked_ids: list[int] | None = None
    entropies: list[float] | None = None
    preempted_at: list[int] | None = None
    versions: list[int] | None = None
    version_starts: list[int] | None = None
    top_logprobs: msgspec.Raw = _NULL

    id: str | int | None = None
    group: str | int | None = None
    request_id: str | None = None
    time: float | None = None
    cache_salt: str | None = None
    cached_tokens: _Count | None = None
    unreplayable: str | None = None
    reward: float | None = None
    finish_reason: str | None = None
    weight_version: _Count | None = None
    sampling: dict[str, Any] | None = None

    model: str | None = None
    engine: dict[str, Any] | None = None
    writer: _Count | None = None

    # A line with one of these is not ordinary.
    trace: None = None
    lora: None = None
    seed: None = None
    exact: None = None
    top_ids: None = None
    top_width: None = None


_decode = msgspec.json.Decoder(_Line).decode


def read_batch(texts: Sequence[bytes]) -> tuple[pa.RecordBatch, Record] | None:
    """The rollouts, with an empty id where a line has none, and the fields that they share. None if any is unusual."""
    try:
        return _read(texts)
    except (ValueError, OverflowError, RecursionError, struct.error, msgspec.DecodeError, RolltapeError):
        return None


def _read(texts: Sequence[bytes]) -> tuple[pa.RecordBatch, Record]:
    rows = len(texts)
    given: _Columns = dict(zip(_Line.__struct_fields__, zip(*map(_values_of, texts), strict=True), strict=True))
    shared = {name: given[name][0] for name in ("model", "engine", "writer")}
    _expect(all(given[name].count(value) == rows for name, value in shared.items()))
    given |= _versions(given)
    given = {name: values for name, values in given.items() if any(map(is_not, values, repeat(None)))}

    columns: dict[str, Any] = {name: given[name] for name in _AS_THEY_ARE if name in given}
    columns["id"] = ["" if name is None else str(name) for name in given.get("id", [None] * rows)]
    if "group" in given:
        columns["group"] = [None if name is None else str(name) for name in given["group"]]
    columns |= _sampling(given.get("sampling", [None] * rows))
    for name in _INTEGER_LISTS.keys() & given.keys():
        values, lengths, absent = _joined(given[name], "i")
        _expect(values.min(initial=0) >= _INTEGER_LISTS[name])
        columns[name] = list_column(values, lengths, absent)
    for name in {"logprobs", "entropies"} & given.keys():
        values, lengths, absent = _joined(given[name], "d")
        columns[name] = list_column(_float32(values), lengths, absent)
    columns |= _tops(given["top_logprobs"], lengths_of(columns["token_ids"]))

    nulls = {field.name: pa.nulls(rows, field.type) for field in ROLLOUTS if field.name not in columns}
    batch = pa.RecordBatch.from_pydict(columns | nulls, ROLLOUTS)
    _expect(inconsistency(batch) is None)
    return batch, Record(shared, "")


def _values_of(text: bytes) -> tuple[Any, ...]:
    """Packed at once, the long lists never leave the processor's cache as Python objects."""
    line: Any = _decode(text)
    line.prompt_token_ids = packed(line.prompt_token_ids, "i")
    line.token_ids = packed(line.token_ids, "i")
    line.logprobs = packed(line.logprobs, "d")
    return astuple(line)


def _joined(lists: Sequence[Any], code: str) -> tuple[Array, Array, Array]:
    """The values end to end, how many each line has, and which lines have no list."""
    parts = [values if type(values) is bytes else packed(values or [], code) for values in lists]
    joined: Array = np.frombuffer(b"".join(parts), code)
    absent = np.array([values is None for values in lists]) if None in lists else np.zeros(len(lists), bool)
    return joined, np.fromiter(map(len, parts), np.int64) // joined.itemsize, absent


def _versions(given: _Columns) -> _Columns:
    """`weight_version` counts where a line has no `versions`."""
    _expect([] not in given["versions"])
    if given["weight_version"].count(None) == len(given["weight_version"]):
        return {}
    rows = zip(given["weight_version"], given["versions"], given["version_starts"], strict=True)
    spans = [([first], [0]) if first is not None and not versions else (versions, at) for first, versions, at in rows]
    return dict(zip(("versions", "version_starts"), zip(*spans, strict=True), strict=True))


def _float32(values: Array) -> Array:
    _expect(HTTP_MINUS_INFINITY < values.min(initial=0) <= values.max(initial=0) < -HTTP_MINUS_INFINITY)
    return values.astype(np.float32)


def _sampling(each: Sequence[dict[str, Any] | None]) -> _Columns:
    seeds = [sampling.pop("seed", None) if sampling else None for sampling in each]
    _expect({int, type(None)}.issuperset(map(type, seeds)))
    given = [msgspec.json.encode(sampling or {}) for sampling in each]
    checked = {text: sampling_text(read_sampling(Record(orjson.loads(text), ""))) for text in set(given)}
    return {"seed": seeds, "sampling": [checked[text] for text in given]}


def _tops(lists: Sequence[msgspec.Raw], tokens: Array) -> dict[str, Any]:
    """Pairs are slow to parse. Their brackets and commas are checked as text, and the numbers read as one list."""
    widths, parts = np.zeros(len(tokens), np.int32), []
    for row, text in enumerate(map(bytes, lists)):
        if text in (b"null", b"[]"):
            continue
        shape = text.translate(None, _IN_A_NUMBER)
        widths[row] = width = shape.index(b"]]") // len(b"[,],")
        _expect(width > 0 and len(shape) == 1 + int(tokens[row]) * (4 * width + 2))
        _expect(shape == _listed(_listed(b"[,]", width), tokens[row]))
        parts.append(packed(orjson.loads(b"[%b]" % text.translate(None, b"[]")), "d"))

    pairs: Array = np.frombuffer(b"".join(parts), np.float64).reshape(-1, 2)
    _expect(0 <= pairs[:, 0].min(initial=0) <= pairs[:, 0].max(initial=0) <= INT32_MAX)
    ids, logprobs = pairs[:, 0].astype(np.int32), _float32(pairs[:, 1])
    _expect(np.array_equal(ids, pairs[:, 0]))
    if width := int(widths.max()):
        _expect(bool(np.isin(widths, (0, width)).all()))
        ids, logprobs = likeliest_first(ids.reshape(-1, width), logprobs.reshape(-1, width))
    lengths, absent = tokens * widths, widths == 0
    return {
        "top_k": widths,
        "top_ids": list_column(ids.ravel(), lengths, absent),
        "top_logprobs": list_column(logprobs.ravel(), lengths, absent),
    }


def _listed(item: bytes, count: int) -> bytes:
    return b"[%b]" % b",".join([item] * count)


def _expect(condition: bool) -> None:
    if not condition:
        raise ValueError("not an ordinary line")
