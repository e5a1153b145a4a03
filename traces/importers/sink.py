"""Sorts imported rollouts into a trace's writers, one for each engine that the dump names."""

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from rolltape.traces.engine import Engine, Event
from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.format import TraceNotes, WriterNotes
from rolltape.traces.rollout import Rollout, to_batch
from rolltape.traces.storage.background import Background
from rolltape.traces.storage.manifest import update_manifest
from rolltape.traces.writer import BATCH_ROLLOUTS, BATCH_TOKENS, TraceWriter

MAX_WRITERS = 4096
_MAX_OPEN_WRITERS = 64


@dataclass(eq=False)
class _Part:
    """What one writer will hold. Its folder is made only once there is something to store."""

    engine: Engine
    writer: TraceWriter | None = None
    labels: dict[int, str] = field(default_factory=dict)


class Sink:
    def __init__(self, trace: Path, background: Background) -> None:
        self.dropped = Counter[str]()
        self._trace, self._background = trace, background
        self._exports: list[TraceNotes] = []
        self._parts: dict[tuple[int, int, str], _Part] = {}  # by export, writer number and engine
        self._waiting: dict[_Part, list[Rollout]] = {}
        self._waiting_rollouts = self._waiting_values = 0
        self._open: set[TraceWriter] = set()
        self._last_engine: tuple[Engine, str] = (Engine(), repr(Engine()))

    def describe(self, notes: TraceNotes) -> None:
        """The first notes also cover earlier rollouts, since lines may have been shuffled."""
        self._exports.append(notes)

    def add(self, rollout: Rollout, engine: Engine, number: int = 0, labels: dict[int, str] | None = None) -> None:
        part = self._part_of(engine, number)
        part.labels |= labels or {}
        self._waiting.setdefault(part, []).append(rollout)
        self._waiting_rollouts += 1
        self._waiting_values += len(rollout.prompt_token_ids) + (1 + rollout.top_k) * len(rollout.token_ids)
        if self._waiting_rollouts >= BATCH_ROLLOUTS or self._waiting_values >= BATCH_TOKENS:
            self._flush()

    def add_batch(self, batch: pa.RecordBatch, engine: Engine, number: int = 0) -> None:
        self._flush()
        self._background.run(self._writer(self._part_of(engine, number)).add_batch, batch)

    def close(self, config: dict[str, float] | None = None) -> None:
        """`config` is what only the whole dump showed of its engines."""
        self._flush()
        notes = {(e, n): notes for e, export in enumerate(self._exports) for n, notes in enumerate(export.writers)}
        for key in sorted(notes.keys() - {key[:2] for key in self._parts}):
            self._part((*key, ""), Engine())
        counted = set()
        for (export, number, _), part in self._parts.items():
            writer, known = self._writer(part), notes.get((export, number), WriterNotes(Engine()))
            # What a line says wins: that is where a user corrects the model's name.
            writer.engine = replace(known.engine, **{name: v for name, v in asdict(writer.engine).items() if v})
            writer.engine = replace(writer.engine, config=writer.engine.config | (config or {}))
            labels = [Event(0.0, "label", version, {"label": label}) for version, label in sorted(part.labels.items())]
            writer.add_events(known.events + labels)
            if (export, number) not in counted:
                writer.write_dropped(dict(self.dropped + Counter(known.dropped)))
                self.dropped.clear()
                counted.add((export, number))
            writer.close(known.finished)
            self._open.discard(writer)
        if replay := next((export.replay for export in self._exports if export.replay), None):
            update_manifest(self._trace, replay=replay)

    def _part_of(self, engine: Engine, number: int) -> _Part:
        if engine is not self._last_engine[0]:
            self._last_engine = engine, repr(engine)
        return self._part((max(len(self._exports) - 1, 0), number, self._last_engine[1]), engine)

    def _part(self, key: tuple[int, int, str], engine: Engine) -> _Part:
        if key not in self._parts:
            if len(self._parts) == MAX_WRITERS:
                raise RolltapeError(f"these files name over {MAX_WRITERS:,} engines. Import fewer at a time.")
            self._parts[key] = _Part(engine)
        return self._parts[key]

    def _flush(self) -> None:
        for part, rollouts in self._waiting.items():
            batch = to_batch(rollouts)
            self._background.run(self._writer(part).add_batch, batch)
        self._waiting, self._waiting_rollouts, self._waiting_values = {}, 0, 0

    def _writer(self, part: _Part) -> TraceWriter:
        self._background.wait()
        part.writer = part.writer or TraceWriter(self._trace, part.engine)
        if part.writer not in self._open and len(self._open) == _MAX_OPEN_WRITERS:
            self._open.pop().close()
        self._open.add(part.writer)
        return part.writer
