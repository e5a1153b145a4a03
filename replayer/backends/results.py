"""Stores what a back end has replayed, soon enough that a killed replay has little to repeat."""

import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rolltape.traces.columns import Array
from rolltape.traces.engine import Engine
from rolltape.traces.rollout import Rollout
from rolltape.traces.writer import TraceWriter

FLUSH_SECONDS = 1
_COMPUTED = ["unknown", "ranks", "picked_ids", "entropies", "top_ids", "top_logprobs", "preempted_at", "cached_tokens"]


def rescored(rollout: Rollout, **fields: Any) -> Rollout:
    """With these fields, and nothing left of what the recorded engine computed."""
    cleared: dict[str, Any] = dict.fromkeys(_COMPUTED)
    return replace(rollout, **cleared | fields)


class Results(TraceWriter):
    def __init__(self, output: str, engine: Engine) -> None:
        super().__init__(Path(output), engine)
        self._scores = defaultdict[str, dict[int, dict[str, Array]]](dict)  # by rollout, then first position
        self._flushed = time.monotonic()

    def add_scores(self, rollout: Rollout, start: int, scores: dict[str, Array], **fields: Any) -> None:
        """Takes the per-token fields from position `start` on. A rollout is stored once it has all positions."""
        parts = self._scores[rollout.id]
        parts[start] = scores
        if sum(len(part["logprobs"]) for part in parts.values()) == len(rollout.token_ids):
            joined = {name: np.concatenate([parts[first][name] for first in sorted(parts)]) for name in scores}
            self.add(rescored(rollout, **joined, **fields))
            del self._scores[rollout.id]

    def flush_if_due(self) -> None:
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self.flush()
            self._flushed = time.monotonic()
