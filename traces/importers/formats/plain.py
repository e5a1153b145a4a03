"""rolltape's own JSONL and Parquet, which `export` writes.

Rollouts may be short and many, so ordinary lines from one engine go straight into one Arrow batch. Anything else is
read line by line, which also says what is wrong with a line.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import orjson
import pyarrow as pa

from rolltape.traces.columns import Array, lengths_of, list_column
from rolltape.traces.engine import Engine, Event
from rolltape.traces.errors import RolltapeError
from rolltape.traces.format.events import to_event_batch
from rolltape.traces.format.schema import ROLLOUTS
from rolltape.traces.importers.fields import Top, likeliest_first, padded_top, read_engine, read_sampling, read_top
from rolltape.traces.importers.format import Format, Imported, ImportedBatch, ImportedEvents, TraceNotes, WriterNotes
from rolltape.traces.importers.record import HTTP_MINUS_INFINITY, INT32_MAX, Record, packed
from rolltape.traces.rollout import Rollout, inconsistency, sampling_text
from rolltape.traces.secrets import scrub
from rolltape.traces.storage.manifest import ReplayShape

REQUIRED = ("prompt_token_ids", "token_ids", "logprobs")
_OPTIONAL: dict[str, Callable[[Record, str], Any]] = {
    **dict.fromkeys(["cache_salt", "unreplayable", "finish_reason"], Record.text),
    **dict.fromkeys(["request_id", "group"], Record.label),
    **dict.fromkeys(["reward", "time"], Record.number),
    **dict.fromkeys(["ranks", "picked_ids", "preempted_at"], partial(Record.integers, low=-1)),
    "cached_tokens": Record.integer,
    "entropies": lambda record, name: record.floats(name, logprobs=False).values,
    "lora": lambda record, name: scrub(record.child(name).free_form()) or None,
}
_PER_TOKEN = {"ranks", "picked_ids", "entropies"}
_NOT_ORDINARY = (ValueError, OverflowError, RecursionError, struct.error, msgspec.DecodeError, RolltapeError)


class Plain(Format):
    name = "rolltape"
    ids_are_given = True

    def __init__(self) -> None:
        # Most lines repeat the last one's engine.
        self._described: dict[str, Any] = {}
        self._engine = Engine()

    def recognises(self, record: Record) -> bool:
        return len(record.values.keys() & REQUIRED) >= 2 or _holds_events(record)

    def read(self, record: Record, path: Path) -> Iterator[Imported | ImportedEvents]:
        if _holds_events(record):
            trace = record.child("trace")
            batch = to_event_batch(_events(trace.require("events")))
            yield ImportedEvents(batch, record.integer("writer") or 0, trace.integer("first_event") or 0)
            return

        notes = _notes(record.child("trace")) if record.has("trace") else None
        yield Imported(_rollout(record), self._engine_of(record), writer=record.integer("writer") or 0, notes=notes)

    def read_together(self, lines: list[bytes]) -> ImportedBatch | None:
        try:
            decoded = list(map(_read_line, lines))
            first = decoded[0]
            _expect(list(map(_origin, decoded)).count(_origin(first)) == len(decoded))
            engine = self._engine_of(Record({"model": first.model, "engine": first.engine}, ""))
            return ImportedBatch(_batch(decoded), engine, first.writer or 0)
        except _NOT_ORDINARY:
            return None

    def _engine_of(self, record: Record) -> Engine:
        given = record.child("engine")
        model = record.text("model")
        described = given.free_form() | ({"model": model} if model else {})
        if described != self._described:
            self._engine = read_engine(given.with_values(described))
            self._described = described
        return self._engine


# One line at a time.


def _rollout(record: Record) -> Rollout:
    prompt = record.integers("prompt_token_ids")
    token_ids = record.integers("token_ids")
    tokens = len(token_ids)
    logprobs = record.floats("logprobs", tokens, logprobs=not record.has("exact"))

    optional = {name: _OPTIONAL[name](record, name) for name in _OPTIONAL.keys() & record.values if record.has(name)}
    for name in _PER_TOKEN & optional.keys():
        record.check_length(name, optional[name], tokens)
    rollout = Rollout(record.label("id") or "", prompt, token_ids, *logprobs, **optional)

    rollout.sampling = read_sampling(record.child("sampling"))
    if record.has("seed"):
        rollout.sampling |= read_sampling(record.holding("seed", record.values["seed"]))
    if record.has("top_logprobs"):
        rollout.top_ids, rollout.top_logprobs = _top(record, tokens)

    if record.has("versions"):
        rollout.versions = record.integers("versions", low=-INT32_MAX)
        rollout.version_starts = record.integers("version_starts", len(rollout.versions))
        edges = [*rollout.version_starts.tolist(), tokens]
        if edges[0] or edges != sorted(edges):
            record.fail("version_starts", f"must rise from 0 and stay within the {tokens:,} tokens")
    else:
        rollout.set_version(record.integer("weight_version"))
    return rollout


def _top(record: Record, tokens: int) -> Top:
    """Parquet has two flat columns, and JSONL a list of pairs for each token."""
    if record.has("top_ids"):
        width = record.require("top_k").integer("top_k") or 0
        ids = record.integers("top_ids", tokens * width, low=-1)
        logprobs = record.floats("top_logprobs", tokens * width, logprobs=False).values
        return padded_top(record, "top_ids", ids, logprobs, np.full(tokens, width), width)

    listed = record.items("top_logprobs")
    if tokens and not listed:
        return Top()
    record.check_length("top_logprobs", listed, tokens)
    return read_top(record, "top_logprobs", listed, record.integer("top_width") or 0)


def _notes(trace: Record) -> TraceNotes:
    replay = trace.child("replay").free_form()
    try:
        msgspec.convert(replay, ReplayShape)
    except msgspec.ValidationError as error:
        trace.fail("replay", f"is not as `export` writes it: {error}. Correct it, or remove `trace` from the line")
    return TraceNotes([_writer_notes(writer) for writer in trace.children("writers")], replay)


def _writer_notes(writer: Record) -> WriterNotes:
    counts = writer.child("dropped")
    return WriterNotes(
        engine=read_engine(writer.child("engine")),
        finished=writer.flag("finished") is not False,
        dropped={reason: counts.require(reason).integer(reason, high=2**63) or 0 for reason in counts.values},
        events=_events(writer),
        event_count=writer.integer("event_count") or 0,
    )


def _holds_events(record: Record) -> bool:
    trace = record.values.get("trace")
    return isinstance(trace, dict) and trace.get("first_event") is not None and not any(map(record.has, REQUIRED))


def _events(holder: Record) -> list[Event]:
    return [
        Event(
            time=event.require("time", "kind", "weight_version").number("time") or 0.0,
            kind=event.text("kind") or "",
            weight_version=event.integer("weight_version", low=-INT32_MAX) or 0,
            details=event.child("details").free_form(),
        )
        for event in holder.children("events")
    ]


# Many ordinary lines at once.

_Count = Annotated[int, msgspec.Meta(ge=0, le=INT32_MAX)]
_NULL = msgspec.Raw(b"null")
_AS_THEY_ARE = ("request_id", "time", "cache_salt", "cached_tokens", "unreplayable", "reward", "finish_reason")
# Each list of integers, and the lowest value that it may hold.
_INTEGER_LISTS = {
    **dict.fromkeys(["prompt_token_ids", "token_ids", "version_starts"], 0),
    **dict.fromkeys(["ranks", "picked_ids", "preempted_at"], -1),
    "versions": -INT32_MAX,
}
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
_origin = attrgetter("model", "engine", "writer")


def _read_line(text: bytes) -> Any:
    """A _Line whose long lists are bytes. Kept as Python's objects, they make short rollouts a fifth slower."""
    line: Any = _decode(text)
    line.prompt_token_ids = packed(line.prompt_token_ids, "i")
    line.token_ids = packed(line.token_ids, "i")
    line.logprobs = packed(line.logprobs, "d")
    return line


def _batch(lines: list[_Line]) -> pa.RecordBatch:
    """A line without an id gets an empty one."""
    for line in lines:
        _expect(line.versions != [])
        if line.versions is None and line.weight_version is not None:
            line.versions, line.version_starts = [line.weight_version], [0]

    columns = {field.name: pa.nulls(len(lines), field.type) for field in ROLLOUTS}
    columns["id"] = ["" if line.id is None else str(line.id) for line in lines]
    columns["group"] = [None if line.group is None else str(line.group) for line in lines]
    columns["seed"], columns["sampling"] = _seeds_and_sampling(lines)

    for name in (*_AS_THEY_ARE, *_INTEGER_LISTS, "logprobs", "entropies"):
        cells = list(map(attrgetter(name), lines))
        if cells.count(None) < len(cells):
            columns[name] = cells if name in _AS_THEY_ARE else _list_column(name, cells)
    columns |= _top_columns(lines, lengths_of(columns["token_ids"]))

    batch = pa.RecordBatch.from_pydict(columns, ROLLOUTS)
    _expect(inconsistency(batch) is None)
    return batch


def _list_column(name: str, lists: Sequence[list[Any] | bytes | None]) -> pa.ListArray:
    code = "i" if name in _INTEGER_LISTS else "d"
    parts = [values if isinstance(values, bytes) else packed(values or [], code) for values in lists]
    joined: Array = np.frombuffer(b"".join(parts), code)
    lengths = np.fromiter(map(len, parts), np.int64) // joined.itemsize

    if name in _INTEGER_LISTS:
        _expect(joined.min(initial=0) >= _INTEGER_LISTS[name])
    else:
        joined = _float32(joined)
    return list_column(joined, lengths, absent=np.array([values is None for values in lists]))


def _float32(values: Array) -> Array:
    _expect(HTTP_MINUS_INFINITY < values.min(initial=0) <= values.max(initial=0) < -HTTP_MINUS_INFINITY)
    return values.astype(np.float32)


def _seeds_and_sampling(lines: list[_Line]) -> tuple[list[int | None], list[str]]:
    seeds = [line.sampling.pop("seed", None) if line.sampling else None for line in lines]
    _expect({int, type(None)}.issuperset(map(type, seeds)))

    given = [msgspec.json.encode(line.sampling or {}) for line in lines]
    checked = {text: sampling_text(read_sampling(Record(orjson.loads(text), ""))) for text in set(given)}
    return seeds, [checked[text] for text in given]


def _top_columns(lines: list[_Line], tokens: Array) -> dict[str, Any]:
    """Pairs are slow to parse. Their brackets and commas are checked as text, and the numbers read as one list."""
    widths = np.zeros(len(lines), np.int32)
    parts = []
    for row, line in enumerate(lines):
        text = bytes(line.top_logprobs)
        if text in (b"null", b"[]"):
            continue
        shape = text.translate(None, _IN_A_NUMBER)
        widths[row] = width = shape.index(b"]]") // len(b"[,],")
        _expect(width > 0 and len(shape) == 1 + int(tokens[row]) * (4 * width + 2))
        _expect(shape == _listed(_listed(b"[,]", width), tokens[row]))
        parts.append(packed(orjson.loads(b"[%b]" % text.translate(None, b"[]")), "d"))

    pairs: Array = np.frombuffer(b"".join(parts), np.float64).reshape(-1, 2)
    _expect(0 <= pairs[:, 0].min(initial=0) <= pairs[:, 0].max(initial=0) <= INT32_MAX)
    ids = pairs[:, 0].astype(np.int32)
    logprobs = _float32(pairs[:, 1])
    _expect(np.array_equal(ids, pairs[:, 0]))

    if width := int(widths.max()):
        _expect(bool(np.isin(widths, (0, width)).all()))
        ids, logprobs = likeliest_first(ids.reshape(-1, width), logprobs.reshape(-1, width))

    lengths = tokens * widths
    absent = widths == 0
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
