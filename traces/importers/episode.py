"""A trainer's sequence of prompt, generated and tool tokens, cut into one rollout for each turn."""

from collections.abc import Iterator
from dataclasses import dataclass

from rolltape.traces.columns import Array
from rolltape.traces.engine import Engine
from rolltape.traces.importers.format import MAX_REPEATED_TOKENS, Dropped, Imported
from rolltape.traces.importers.record import Floats, Record
from rolltape.traces.rollout import Rollout, turns


@dataclass
class Episode:
    name: str
    token_ids: Array  # [sequence]
    generated: Array  # [sequence], bool
    engine_logprobs: Floats  # [sequence]
    trainer_logprobs: Floats | None = None  # [sequence]
    trainer_entropies: Array | None = None  # [sequence]
    group: str | None = None
    reward: float | None = None
    finish_reason: str | None = None  # of the last turn
    unreplayable: str | None = None
    weight_version: int | None = None

    def rollouts(self, record: Record, engine: Engine) -> Iterator[Imported | Dropped]:
        spans = turns(self.generated)
        if not spans:
            yield Dropped("no token is marked as generated")
        if sum(span.start for span in spans) > MAX_REPEATED_TOKENS:
            record.fail("mask", f"has {len(spans):,} turns, whose prompts come to over {MAX_REPEATED_TOKENS:,} tokens")

        for number, span in enumerate(spans):
            name = turn_name(self.name, number, len(spans))
            finish_reason = self.finish_reason if span is spans[-1] else None

            found = Imported(self._turn(name, span, self.engine_logprobs, finish_reason), engine)
            found.rollout.set_version(self.weight_version)
            if self.trainer_logprobs:
                found.trainer = self._turn(name, span, self.trainer_logprobs, finish_reason)
                if self.trainer_entropies is not None:
                    found.trainer.entropies = self.trainer_entropies[span]
            yield found

    def _turn(self, name: str, span: slice, logprobs: Floats, finish_reason: str | None) -> Rollout:
        return Rollout(
            name,
            self.token_ids[: span.start],
            self.token_ids[span],
            *logprobs.cut(span),
            group=self.group,
            reward=self.reward,
            finish_reason=finish_reason,
            unreplayable=self.unreplayable,
        )


def episode_name(*parts: str | None) -> str:
    return "/".join(filter(None, parts)) or "rollout"


def turn_name(episode: str, number: int, count: int) -> str:
    return episode if count == 1 else f"{episode}/turn{number}"
