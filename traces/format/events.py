"""A writer's events, kept as Arrow columns. A long job has millions, so only those that are asked for are decoded."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from rolltape.traces.engine import Event
from rolltape.traces.errors import DamagedTraceError
from rolltape.traces.format.frames import FrameReader
from rolltape.traces.format.schema import EVENTS
from rolltape.traces.secrets import scrub

# Longer text may be nested more deeply, or hold a longer number, than Python's parser takes. Only it can tell.
_SHORT_TEXT = 1000


class _Flags(msgspec.Struct, gc=False):
    """All that is read of an event's details while they are checked."""

    changed: Any = None
    prefix_cache_kept: Any = None


_decode_flags = msgspec.json.Decoder(_Flags).decode


@dataclass(frozen=True)
class EventLog:
    """The sound events of one file."""

    table: pa.Table = field(default_factory=EVENTS.empty_table)
    kept_stale_cache: bool = False
    damage: DamagedTraceError | None = None  # why the rest of the file is left out

    @cached_property
    def counts(self) -> dict[str, int]:
        return {row["values"]: row["counts"] for row in self.table["kind"].value_counts().to_pylist()}

    def decoded(self) -> list[Event]:
        rows = zip(*(column.to_pylist() for column in self.table.columns), strict=True)
        return [Event(time, kind, version, json.loads(details)) for time, kind, version, details in rows]


class Updates(Mapping[int, Event]):
    """The `weights` event of each weight version; the last, if it has several."""

    def __init__(self, table: pa.Table) -> None:
        rows = np.flatnonzero(table["kind"].to_numpy() == "weights")
        self._times = table["time"]
        self._details = table["details"]
        self._rows = dict(zip(table["weight_version"].to_numpy()[rows].tolist(), rows.tolist(), strict=True))
        self._decoded: dict[int, Event] = {}

    def __getitem__(self, version: int) -> Event:
        if version not in self._decoded:
            row = self._rows[version]
            details = json.loads(self._details[row].as_py())
            self._decoded[version] = Event(self._times[row].as_py(), "weights", int(version), details)
        return self._decoded[version]

    def __contains__(self, version: object) -> bool:
        return version in self._rows

    def __iter__(self) -> Iterator[int]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


def to_event_batch(events: list[Event]) -> pa.RecordBatch:
    """As they are stored: without credentials."""
    details = scrub([event.details for event in events])
    rows = [vars(event) | {"details": json.dumps(clean)} for event, clean in zip(events, details, strict=True)]
    return pa.RecordBatch.from_pylist(rows, EVENTS)


def read_events(file: FrameReader) -> EventLog:
    """Verifies every checksum and every event, and keeps the frames that come before the first damaged one."""
    # A recorder writes a frame for nearly every event, which makes it slow to take them one by one.
    if (whole := file.table(EVENTS)) is not None:
        whole = whole.combine_chunks()
        with suppress(DamagedTraceError):
            return EventLog(whole, _check(whole, file.name))

    tables, kept_stale_cache, damage = [EVENTS.empty_table()], False, None
    try:
        for batch in file.batches(EVENTS):
            table = pa.table(batch)
            kept_stale_cache |= _check(table, file.name)
            tables.append(table)
    except DamagedTraceError as error:
        damage = error
    return EventLog(pa.concat_tables(tables).combine_chunks(), kept_stale_cache, damage)


def _check(table: pa.Table, name: str) -> bool:
    """Raises if an event is invalid. Returns whether an update changed the weights and kept the prefix cache."""
    try:
        if any(column.null_count for column in table.columns):
            raise ValueError("a value is missing")
        flags = list(map(_flags_of, table["details"].to_numpy()))
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DamagedTraceError(name, "holds an invalid event") from error

    rows = [row for row, flag in enumerate(flags) if flag.changed and flag.prefix_cache_kept]
    return bool(rows) and "weights" in table["kind"].take(rows).unique().to_pylist()


def _flags_of(details: str) -> _Flags:
    try:
        if len(details) < _SHORT_TEXT:
            return _decode_flags(details)
    except (msgspec.DecodeError, RecursionError):
        pass  # Python's parser also takes NaN and Infinity
    return msgspec.convert(json.loads(details), _Flags)
