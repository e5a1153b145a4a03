"""Sorts imported rollouts into a trace's writers, one for each engine that the dump names."""

from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.format import TraceNotes, WriterNotes
from rolltape.traces.manifest import update_manifest
from rolltape.traces.rollout import Rollout
from rolltape.traces.writer import TraceWriter

MAX_WRITERS = 4096
_MAX_OPEN_WRITERS = 64
# The writer batches by tokens, which says little about a wide top-k.
_MAX_WAITING_TOP_ENTRIES = 2**23


class Sink:
    def __init__(self, trace: Path) -> None:
        self.dropped = Counter[str]()
        self._trace = trace
        self._exports: list[TraceNotes] = []
        self._writers: dict[tuple[int, int, str], TraceWriter] = {}  # by export, writer number and engine
        self._open: set[TraceWriter] = set()
        self._top_entries = 0
        self._last: tuple[Engine, str] = (Engine(), repr(Engine()))

    def describe(self, notes: TraceNotes) -> None:
        """The first notes also cover earlier rollouts, since lines may have been shuffled."""
        self._exports.append(notes)

    def add(self, rollout: Rollout, engine: Engine, number: int = 0) -> None:
        if engine is not self._last[0]:
            self._last = engine, repr(engine)
        writer = self._writer((max(len(self._exports) - 1, 0), number, self._last[1]), engine)
        self._open.add(writer)
        writer.add(rollout)
        self._top_entries += rollout.top_k * len(rollout.token_ids)
        if len(self._open) > _MAX_OPEN_WRITERS:
            while self._open:
                self._open.pop().close()
        if self._top_entries > _MAX_WAITING_TOP_ENTRIES:
            self._top_entries = 0
            for writer in self._open:
                writer.flush()

    def close(self) -> None:
        notes = {(e, n): notes for e, export in enumerate(self._exports) for n, notes in enumerate(export.writers)}
        for key in sorted(notes.keys() - {key[:2] for key in self._writers}):
            self._writer((*key, ""), Engine())
        counted = set()
        for (export, number, _), writer in self._writers.items():
            known = notes.get((export, number), WriterNotes(Engine()))
            # What a line says wins: that is where a user corrects the model's name.
            writer.engine = replace(known.engine, **{name: v for name, v in asdict(writer.engine).items() if v})
            writer.add_events(known.events)
            if (export, number) not in counted:
                writer.write_dropped(dict(self.dropped + Counter(known.dropped)))
                self.dropped.clear()
                counted.add((export, number))
            writer.close(known.finished)
        if replay := next((export.replay for export in self._exports if export.replay), None):
            update_manifest(self._trace, replay=replay)

    def _writer(self, key: tuple[int, int, str], engine: Engine) -> TraceWriter:
        if key not in self._writers:
            if len(self._writers) == MAX_WRITERS:
                raise RolltapeError(f"these files name over {MAX_WRITERS:,} engines. Import fewer at a time.")
            self._writers[key] = TraceWriter(self._trace, engine)
        return self._writers[key]
