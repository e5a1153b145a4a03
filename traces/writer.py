"""Appends one engine's rollouts and events to a trace. Any number of writers can share the trace."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from itertools import count, pairwise
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from rolltape.traces.columns import offsets_of
from rolltape.traces.engine import Engine, Event
from rolltape.traces.format import schema
from rolltape.traces.format.events import to_event_batch
from rolltape.traces.format.frames import ArrowFile, Content, FrameFile
from rolltape.traces.format.journal import Assembly, Steps
from rolltape.traces.rollout import Rollout, to_batch
from rolltape.traces.secrets import scrub
from rolltape.traces.storage import layout, manifest
from rolltape.traces.storage.access import make_folder, private

# Prompt and generated tokens in a batch: enough to compress well, few enough to fetch one rollout in milliseconds.
BATCH_TOKENS = 400_000
BATCH_ROLLOUTS = 8192
SEGMENT_BYTES = 64 * 2**20
_DROPPED_BYTES = 2048

# A journal is short-lived, so a very fast level of zstd serves: little more than a copy and a checksum.
_JOURNAL_LEVEL = -500
# Bounds the per-frame overhead of a slow engine, in memory and on disk.
_MAX_JOURNAL_FRAMES = 1000


class TraceWriter:
    """As a context manager, it marks its part of the trace finished unless the block raises."""

    def __init__(self, trace: Path, engine: Engine, segment_bytes: int = SEGMENT_BYTES) -> None:
        described = manifest.create_trace(trace)
        self.number, self.path = _claim_directory(trace, manifest.writers_in(described))
        self._trace_id = described.get("id")
        self.engine = engine
        self.stored = 0

        self._segment_bytes = segment_bytes
        self._segment_numbers = count()
        self._segment: ArrowFile | None = None
        self._events: ArrowFile | None = None
        self._closed_files: dict[str, int] = {}
        self._waiting: list[Rollout] = []
        self._waiting_tokens = 0

        self.write_dropped({})
        self.write_description()
        # Raising here would abandon the directory. `close` tries again.
        with suppress(OSError):
            manifest.count_writer(trace, self.number)

    def add(self, rollout: Rollout) -> None:
        self._waiting.append(rollout)
        self._waiting_tokens += len(rollout.prompt_token_ids) + len(rollout.token_ids)
        if self._waiting_tokens >= BATCH_TOKENS or len(self._waiting) >= BATCH_ROLLOUTS:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._waiting_tokens = self._waiting, [], 0
        if waiting:
            self.add_batch(to_batch(waiting))

    def add_batch(self, batch: pa.RecordBatch) -> None:
        self.add_batches([batch])

    def add_batches(self, batches: Iterable[pa.RecordBatch]) -> None:
        """Stores them all, or raises and stores none."""
        if self._segment and self._segment.size >= self._segment_bytes:
            self._close_segment()
            self.write_description()
        if self._segment is None:
            self._segment = ArrowFile(self.path / layout.segment_name(next(self._segment_numbers)), schema.ROLLOUTS)
        self.stored += self._segment.append(batches)

    def add_events(self, events: list[Event]) -> None:
        if events:
            self.add_event_batches([to_event_batch(events)])

    def add_event_batches(self, batches: list[pa.RecordBatch]) -> None:
        if batches:
            self._events = self._events or ArrowFile(self.path / layout.EVENTS_FILE, schema.EVENTS)
            self._events.append(batches)

    def write_dropped(self, rollouts_by_reason: dict[str, int]) -> None:
        write_dropped(self.path, rollouts_by_reason)

    def write_description(self, finished: bool = False) -> None:
        engine = scrub(asdict(self.engine))
        # A package's name, such as tiktoken, does not make its version a secret.
        engine["packages"] = {name: scrub(version) for name, version in self.engine.packages.items()}

        description = {
            "engine": engine,
            "finished": finished,
            "files": self._closed_files,
            "trace": self._trace_id,
            "name": self.path.name,
        }
        manifest.write_json(self.path / layout.WRITER_FILE, description)

    def sync(self) -> None:
        if self._segment:
            self._segment.sync()

    def close(self, finished: bool = True) -> None:
        self.flush()
        self._close_segment()
        if self._events:
            self._close_file(self._events)
            self._events = None

        manifest.count_writer(self.path.parent, self.number)
        self.write_description(finished)

    def _close_segment(self) -> None:
        if self._segment:
            self._close_file(self._segment)
            self._segment = None

    def _close_file(self, file: ArrowFile) -> None:
        file.sync()
        file.close()
        self._closed_files[file.path.name] = file.size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        self.close(finished=kind is None)


def write_dropped(folder: Path, rollouts_by_reason: dict[str, int]) -> None:
    """Counts what a writer could not store. The file is overwritten in place, which works on a full disk."""
    descriptor = private(str(folder / layout.DROPPED_FILE), os.O_WRONLY | os.O_CREAT)
    with os.fdopen(descriptor, "wb") as file:
        file.write(manifest.encode({"rollouts": scrub(rollouts_by_reason)}).ljust(_DROPPED_BYTES))


def _claim_directory(trace: Path, number: int) -> tuple[int, Path]:
    """mkdir is atomic, on network file systems too, so no two writers get one number."""
    while True:
        with suppress(FileExistsError):
            path = trace / layout.writer_name(number)
            make_folder(path)
            return number, path
        number += 1


class LiveWriter:
    """Writes a live engine's steps: to the journal at once, and to segments in bulk when rollouts have ended.

    A method that raises OSError has lost nothing, and can be called again.
    """

    def __init__(self, trace: Path, engine: Engine, batch_tokens: int = BATCH_TOKENS) -> None:
        self.writer = TraceWriter(trace, engine)
        self._batch_tokens = batch_tokens
        self._journal: FrameFile | None = None
        # All that is not in a segment: what the journal began with, and then its other frames.
        self._held = [Steps([], [], [])]
        self._added = 0

    def append(self, steps: Steps) -> None:
        journal = self._journal or self._begin_journal()
        journal.write([Content(steps.encode(self.writer.stored))])
        self._held.append(steps)
        self._added += steps.size

    @property
    def journal_is_full(self) -> bool:
        """Rarely enough that carrying the rollouts in flight over to the next journal costs little."""
        grown = self._added > 4 * self._batch_tokens and self._added > self._held[0].size
        return grown or len(self._held) > _MAX_JOURNAL_FRAMES

    def store_ended(self) -> None:
        assembly = Assembly(self._held)
        # The next steps may still correct the latest ends.
        ended = assembly.ended - {end.key for end in self._held[-1].ends}
        self._store(assembly, sorted(ended))

        self._held = [assembly.steps(sorted(assembly.started - ended))]
        self._added = 0
        self._close_journal()
        self._begin_journal()

    def close(self) -> None:
        assembly = Assembly(self._held)
        self._store(assembly, sorted(assembly.started))
        self._held = [Steps([], [], [])]

        self.writer.close()
        self._close_journal()
        (self.writer.path / layout.JOURNAL_FILE).unlink(missing_ok=True)

    def _store(self, assembly: Assembly, keys: list[int]) -> None:
        if keys:
            sizes = offsets_of(assembly.sizes(keys))
            # Evenly sized batches, each about the usual size.
            shares = np.linspace(0, sizes[-1], max(1, sizes[-1] // self._batch_tokens), endpoint=False)
            edges = sorted({*np.searchsorted(sizes, shares).tolist(), len(keys)})
            self.writer.add_batches(assembly.batch(keys[start:stop]) for start, stop in pairwise(edges))

    def _begin_journal(self) -> FrameFile:
        """Replaces the last journal in one step, once the segments are sure to hold what it held."""
        self.writer.sync()
        journal = FrameFile(self.writer.path / f".{layout.JOURNAL_FILE}", _JOURNAL_LEVEL)
        try:
            journal.write([Content(self._held[0].encode(self.writer.stored))])
            journal.path.replace(self.writer.path / layout.JOURNAL_FILE)
        except OSError:
            journal.close()
            raise
        self._journal = journal
        return journal

    def _close_journal(self) -> None:
        if self._journal:
            self._journal.close()
            self._journal = None
