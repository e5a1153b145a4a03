"""The temperature or the penalties that one side applied are not the declared ones."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.diagnosis.check import Check, Context, Explanation, Hypothesis
from rolltape.diagnosis.fixes import fixes_for, processed_fix
from rolltape.diagnosis.signals.ids import repeats_of
from rolltape.diagnosis.signals.logits import flatness, is_offset, rescaled, shared_top
from rolltape.replayer.backends.sampling import NEUTRAL


def find(case: Case) -> Explanation | None:
    return None if is_offset(case) else _temperature(case) or _penalty(case)


def _temperature(case: Case) -> Explanation | None:
    fix = "Use one temperature on both sides. If one side is at 1, it may report raw logprobs. "
    fix += fixes_for(*case.sides).explicit_sampling

    top = shared_top(case, case.candidate)
    if stretch := top.stretch():
        if not top.is_stretched():
            return None
        evidence = (
            f"The candidate's top-k gaps are {stretch:.3f} times the baseline's: the temperatures differ by that."
        )
        rest = rescaled(case, case.candidate, 1 / stretch)
        return Explanation("unknown", evidence, fix, rest, {"gap_ratio": stretch})

    for side in case.sides:
        if (flatness(case, side) or 1) < 0.97:
            evidence = f"The {side.name}'s likely tokens are less likely and its unlikely ones more: it is hotter."
            return Explanation("unknown", evidence, fix, case.without(case.usable))
    return None


def _penalty(case: Case) -> Explanation | None:
    """A penalty only lowers repeated tokens, so every other token gains."""
    repeats = repeats_of(case, case.token_ids)
    # Large enough to have a sign, whatever the dtype.
    moved = np.abs(case.delta) > np.maximum(0.4 * case.floor, min(0.5 * case.mean(), 0.2))

    for side, gained in (case.baseline, case.delta < 0), (case.candidate, case.delta > 0):
        for repeated in repeats.seen, repeats.generated > 0:
            new, old = gained[moved & ~repeated], gained[moved & repeated]
            if min(len(new), len(old)) < 10 or new.mean() < 0.93 or old.mean() > 0.4:
                continue

            raised, lowered = new.mean(), 1 - old.mean()
            evidence = (
                f"Of the tokens that differ, the {side.name} raises {raised:.0%} of the new ones and "
                f"lowers {lowered:.0%} of the repeated ones: only it applies a penalty."
            )
            fix = "Set repetition_penalty=1, presence_penalty=0 and frequency_penalty=0. "
            fix += fixes_for(side).explicit_sampling
            figures = {"new_tokens_raised": raised, "repeated_tokens_lowered": lowered}
            return Explanation(side.name, evidence, fix, case.without(case.usable), figures)
    return None


@dataclass(frozen=True)
class Parameter:
    """A sampling parameter, and the values of it that the reference tries."""

    name: str
    usual: list[float]
    steps: tuple[float, ...] = (0.01, 0.02, 0.05, 0.1)
    low: float = -2
    high: float = 3

    def hypotheses(self, context: Context, fix: str | None = None) -> Iterator[Hypothesis]:
        name, side = self.name, context.side
        declared = {rollout.sampling.get(name, NEUTRAL.get(name)) for rollout in context.case.baseline.rollouts}
        shown = " or ".join(sorted("none" if value is None else f"{value:g}" for value in declared)[:3])
        explicit = fixes_for(side).explicit_sampling

        for value in self._values(context):
            if declared == {value}:
                continue

            origin = ", the value in generation_config.json," if value == context.generation_config.get(name) else ""
            claim = f"applies {name}={value:g}{origin} where the rollouts declare {shown}"
            is_off = value == NEUTRAL.get(name)
            if is_off and side.engine.logprobs_mode == "raw_logprobs":
                remedy = processed_fix(side)
            else:
                remedy = fix or f"Use the same {name} on both sides: the {side.name} has {value:g}. {explicit}"
            yield Hypothesis(name, value, claim, remedy, fitted=not is_off)

    def _values(self, context: Context) -> list[float]:
        """Round values and the model's default at first; once a value is accepted, its neighbours too."""
        stated = [context.generation_config.get(self.name), context.side.rollouts[0].sampling.get(self.name)]
        values = self.usual + [value for value in stated if isinstance(value, int | float)]
        if self.name in context.settings:
            values += [context.settings[self.name] + sign * step for step in self.steps for sign in (-1, 1)]

        rounded = {round(float(value), 3) for value in values}
        return sorted(value for value in rounded if self.low <= value <= self.high)


_PARAMETERS = [
    Parameter("temperature", [tenths / 10 for tenths in range(2, 21)], low=0.01, high=5),
    Parameter("repetition_penalty", [1, 1.02, 1.05, 1.1, 1.2, 1.3, 1.5]),
    Parameter("presence_penalty", [0, 0.1, 0.3, 0.5, 1, 1.5, 2]),
    Parameter("frequency_penalty", [0, 0.1, 0.3, 0.5, 1, 2]),
]


def hypotheses(context: Context) -> Iterator[Hypothesis]:
    for parameter in _PARAMETERS:
        yield from parameter.hypotheses(context)


CHECK = Check("sampling-params", "meaning", 40, find, hypotheses)
