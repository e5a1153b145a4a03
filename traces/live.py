"""Writes a live engine's steps: to the journal at once, and to segments in bulk when rollouts have ended."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from rolltape.traces.columns import Array, lengths_of, offsets_of
from rolltape.traces.engine import Engine
from rolltape.traces.frames import FrameWriter
from rolltape.traces.journal import JOURNAL, Steps
from rolltape.traces.schema import JOURNAL_FILE
from rolltape.traces.writer import BATCH_TOKENS, TraceWriter

# A journal is short-lived, so zstd's fastest level serves: little more than a copy and a checksum.
_JOURNAL_LEVEL = -50
# Bounds the per-frame overhead of a slow engine, in memory and on disk.
_MAX_JOURNAL_FRAMES = 1000


class LiveWriter:
    """A method that raises OSError has lost nothing, and can be called again."""

    def __init__(self, trace: Path, engine: Engine) -> None:
        self.writer = TraceWriter(trace, engine)
        self._journal: FrameWriter | None = None
        self._held = [Steps.empty()]  # all that is not in a segment
        self._carried = 0  # the size of what the journal began with
        self._added = 0

    def append(self, steps: Steps) -> None:
        # Rarely enough that carrying the rollouts in flight over to the next journal costs little.
        if self._added > max(4 * BATCH_TOKENS, self._carried) or len(self._held) > _MAX_JOURNAL_FRAMES:
            # Before these steps, which may still correct the end of a rollout in the last ones.
            self._store_ended(sparing=steps.ended)
        journal = self._journal or self._begin_journal()
        journal.append(steps.to_batch(self.writer.stored))
        self._held.append(steps)
        self._added += steps.size

    def close(self) -> None:
        self._store(Steps.join(self._held))
        self._held = [Steps.empty()]
        self.writer.close()
        self._close_journal()
        (self.writer.path / JOURNAL_FILE).unlink(missing_ok=True)

    def _store_ended(self, sparing: Array) -> None:
        held = Steps.join(self._held)
        ended = np.setdiff1d(held.ended, sparing)
        self._store(held, ended)
        self._held = [held.without(ended)]
        self._carried, self._added = self._held[0].size, 0
        self._close_journal()

    def _store(self, steps: Steps, keys: Array | None = None) -> None:
        batch = steps.assemble(keys)
        sizes = offsets_of(lengths_of(batch["token_ids"]) + lengths_of(batch["prompt_token_ids"]))
        # Evenly sized batches, each about the usual size.
        cuts = np.searchsorted(sizes, np.linspace(0, sizes[-1], max(1, sizes[-1] // BATCH_TOKENS), endpoint=False))
        edges = np.union1d(cuts, [len(batch)]).tolist()
        self.writer.add_batch(*(batch[start:end] for start, end in pairwise(edges)))

    def _begin_journal(self) -> FrameWriter:
        """Replaces the last journal in one step, once the segments are sure to hold what it held."""
        self.writer.sync()
        journal = FrameWriter(self.writer.path / f".{JOURNAL_FILE}", JOURNAL, _JOURNAL_LEVEL)
        try:
            journal.append(Steps.join(self._held).to_batch(self.writer.stored))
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
