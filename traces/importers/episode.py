"""A trainer's sequence of prompt, generated and tool tokens, cut into one rollout for each turn."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rolltape.traces.columns import Array
from rolltape.traces.engine import Engine
from rolltape.traces.importers.format import Dropped, Imported
from rolltape.traces.importers.record import Record
from rolltape.traces.rollout import Rollout, turns

# Every turn repeats the earlier ones in its prompt, so a short line could otherwise ask for any amount of disk.
MAX_REPEATED_TOKENS = 2**27
HAS_IMAGES = "multimodal input"

Logprobs = tuple[Array, Array | None]  # the values, and which are unknown


@dataclass(frozen=True)
class Episode:
    """Every array has one entry for each token of the sequence."""

    token_ids: Array
    generated: Array
    engine_logprobs: Logprobs
    trainer_logprobs: Logprobs | None = None
    trainer_entropies: Array | None = None

    def rollouts(self, record: Record, name: str, engine: Engine, **fields: Any) -> Iterator[Imported | Dropped]:
        spans = turns(self.generated)
        if not spans:
            yield Dropped("no token is marked as generated")
        if sum(span.start for span in spans) > MAX_REPEATED_TOKENS:
            problem = f"has {len(spans):,} turns, whose prompts come to over {MAX_REPEATED_TOKENS:,} tokens"
            record.fail("mask", problem)
        for number, span in enumerate(spans):
            turn = name if len(spans) == 1 else f"{name}/turn{number}"
            given = _cut(self.engine_logprobs, span) | fields
            rollout, trainer = Rollout(turn, self.token_ids[: span.start], self.token_ids[span], **given), None
            if span is not spans[-1]:
                rollout.finish_reason = None
            if self.trainer_logprobs:
                entropies = None if self.trainer_entropies is None else self.trainer_entropies[span]
                trainer = replace(rollout, entropies=entropies, versions=None, version_starts=None)
                trainer = replace(trainer, **_cut(self.trainer_logprobs, span))
            yield Imported(rollout, engine, trainer)


def spread(logprobs: Logprobs, where: Array) -> Logprobs:
    """Lays out logprobs that a dump keeps for only some tokens of the sequence."""
    values, unknown = np.full(len(where), np.nan, np.float32), ~where
    values[where] = logprobs[0]
    unknown[where] = False if logprobs[1] is None else logprobs[1]
    return values, unknown


def all_unknown(tokens: int) -> Logprobs:
    return np.full(tokens, np.nan, np.float32), np.ones(tokens, bool)


def _cut(logprobs: Logprobs, span: slice) -> dict[str, Any]:
    values, unknown = logprobs
    return {"logprobs": values[span], "unknown": unknown[span] if unknown is not None and unknown[span].any() else None}
