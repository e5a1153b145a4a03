"""Writes a live engine's steps: to the journal at once, and to segments in bulk when rollouts have ended."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from rolltape.traces.assembly import Assembly
from rolltape.traces.columns import offsets_of
from rolltape.traces.engine import Engine
from rolltape.traces.frames import FrameFile
from rolltape.traces.journal import Steps
from rolltape.traces.schema import JOURNAL_FILE
from rolltape.traces.writer import BATCH_TOKENS, TraceWriter

# A journal is short-lived, so a very fast level of zstd serves: little more than a copy and a checksum.
_JOURNAL_LEVEL = -500
# Bounds the per-frame overhead of a slow engine, in memory and on disk.
_MAX_JOURNAL_FRAMES = 1000


class LiveWriter:
    """A method that raises OSError has lost nothing, and can be called again."""

    def __init__(self, trace: Path, engine: Engine, batch_tokens: int = BATCH_TOKENS) -> None:
        self.writer = TraceWriter(trace, engine)
        self._batch_tokens = batch_tokens
        self._journal: FrameFile | None = None
        # All that is not in a segment: what the journal began with, and then its other frames.
        self._held = [Steps([], [], [])]
        self._added = 0

    def append(self, steps: Steps) -> None:
        journal = self._journal or self._begin_journal()
        journal.write([(steps.encode(self.writer.stored), 0, 0)])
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
        (self.writer.path / JOURNAL_FILE).unlink(missing_ok=True)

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
        journal = FrameFile(self.writer.path / f".{JOURNAL_FILE}", _JOURNAL_LEVEL)
        try:
            journal.write([(self._held[0].encode(self.writer.stored), 0, 0)])
            journal.path.replace(self.writer.path / JOURNAL_FILE)
        except OSError:
            journal.close()
            raise
        self._journal = journal
        return journal

    def _close_journal(self) -> None:
        if self._journal:
            self._journal.close()
            self._journal = None
