"""rolltape's own JSONL and Parquet, which exporters.py writes."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rolltape.traces.engine import Engine, Event
from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.fields import padded_top, read_engine, read_sampling, read_top
from rolltape.traces.importers.format import Format, Imported, ImportedBatch, TraceNotes, WriterNotes, one_version
from rolltape.traces.importers.plain_batch import read_batch
from rolltape.traces.importers.record import INT32_MAX, Record
from rolltape.traces.rollout import Rollout
from rolltape.traces.secrets import scrub

_OPTIONAL: dict[str, Callable[[Record, str], Any]] = {
    **dict.fromkeys(["cache_salt", "unreplayable", "finish_reason"], Record.text),
    **dict.fromkeys(["request_id", "group"], Record.label),
    **dict.fromkeys(["reward", "time"], Record.number),
    **dict.fromkeys(["ranks", "picked_ids", "preempted_at"], partial(Record.integers, low=-1)),
    "cached_tokens": Record.integer,
    "entropies": lambda record, name: record.floats(name, logprobs=False)[0],
    "lora": lambda record, name: scrub(record.child(name).free_form()) or None,
}
_PER_TOKEN = {"ranks", "picked_ids", "entropies"}


class Plain(Format):
    name = "rolltape"
    ids_are_given = True

    def __init__(self) -> None:
        self._last_engine: tuple[object, Engine] = (None, Engine())

    def recognises(self, record: Record) -> bool:
        return len(record.values.keys() & {"prompt_token_ids", "token_ids", "logprobs"}) >= 2

    def read(self, record: Record, path: Path) -> Iterator[Imported]:
        notes = _notes(record.child("trace")) if record.has("trace") else None
        yield Imported(_rollout(record), self._engine(record), writer=record.integer("writer") or 0, notes=notes)

    def read_together(self, lines: list[bytes]) -> ImportedBatch | None:
        if (found := read_batch(lines)) is None:
            return None
        batch, shared = found
        try:
            return ImportedBatch(batch, self._engine(shared), shared.integer("writer") or 0)
        except RolltapeError:
            return None  # `read` names the line

    def _engine(self, record: Record) -> Engine:
        given, model = record.child("engine"), record.text("model")
        if self._last_engine[0] != (given.free_form(), model):
            merged = Record(given.values | ({"model": model} if model else {}), given.place, given.prefix)
            self._last_engine = (given.values, model), read_engine(merged)
        return self._last_engine[1]


def _rollout(record: Record) -> Rollout:
    prompt, token_ids = record.integers("prompt_token_ids"), record.integers("token_ids")
    tokens = len(token_ids)
    logprobs, unknown = record.floats("logprobs", tokens, logprobs=not record.has("exact"))
    optional = {name: _OPTIONAL[name](record, name) for name in _OPTIONAL.keys() & record.values if record.has(name)}
    for name in _PER_TOKEN & optional.keys():
        if len(optional[name]) != tokens:
            record.fail(name, f"has {len(optional[name]):,} entries where {tokens:,} are needed")
    sampling = read_sampling(record.child("sampling"))
    if record.has("seed"):
        sampling |= read_sampling(record.holding("seed", record.values["seed"]))
    optional |= _top(record, tokens) | _versions(record, tokens)
    return Rollout(record.label("id") or "", prompt, token_ids, logprobs, unknown, sampling=sampling, **optional)


def _top(record: Record, tokens: int) -> dict[str, Any]:
    if not record.has("top_logprobs"):
        return {}
    if record.has("top_ids"):
        width = record.require("top_k").integer("top_k") or 0
        ids = record.integers("top_ids", tokens * width, low=-1)
        logprobs, _ = record.floats("top_logprobs", tokens * width, logprobs=False)
        return padded_top(record, "top_ids", ids, logprobs, np.full(tokens, width), width)
    listed = record.items("top_logprobs")
    if listed and len(listed) != tokens:
        record.fail("top_logprobs", f"has {len(listed):,} entries where {tokens:,} are needed")
    return read_top(record, "top_logprobs", listed, record.integer("top_width") or 0) if len(listed) == tokens else {}


def _versions(record: Record, tokens: int) -> dict[str, Any]:
    if not record.has("versions"):
        return one_version(record.integer("weight_version"))
    versions = record.integers("versions", low=-INT32_MAX)
    starts = record.integers("version_starts", len(versions))
    edges = [*starts.tolist(), tokens]
    if edges[0] or edges != sorted(edges):
        record.fail("version_starts", f"must rise from 0 and stay within the {tokens:,} tokens")
    return {"versions": versions, "version_starts": starts}


def _notes(trace: Record) -> TraceNotes:
    replay = trace.child("replay")
    replay.typed("complete", "true or false", bool)
    for name in ("skipped", "not_reproduced"):
        if name in replay.values:
            _counts(replay.require(name).child(name))
    return TraceNotes([_writer_notes(writer) for writer in trace.children("writers")], replay.free_form())


def _writer_notes(writer: Record) -> WriterNotes:
    events = [
        Event(
            time=event.require("time", "kind", "weight_version").number("time") or 0.0,
            kind=event.text("kind") or "",
            weight_version=event.integer("weight_version", low=-INT32_MAX) or 0,
            details=event.child("details").free_form(),
        )
        for event in writer.children("events")
    ]
    finished = writer.typed("finished", "true or false", bool) is not False
    return WriterNotes(read_engine(writer.child("engine")), finished, _counts(writer.child("dropped")), events)


def _counts(record: Record) -> dict[str, int]:
    return {reason: record.require(reason).integer(reason, high=2**63) or 0 for reason in record.values}
