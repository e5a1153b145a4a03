"""One side reports logprobs from before temperature, penalties and truncation, and the other from after."""

from collections.abc import Iterator

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.check import Check, Context, Explanation, Hypothesis
from rolltape.diagnosis.fixes import processed_fix
from rolltape.diagnosis.signals.ids import repeats_of
from rolltape.diagnosis.signals.logits import flatness, rescaled, shared_top


def find(case: Case) -> Explanation | None:
    heated = case.without(case.temperatures == 1)
    if not heated.usable.any():
        return None

    temperature = float(np.median(case.temperatures[heated.usable]))
    test = _from_gaps if shared_top(heated, case.baseline).stretch() else _from_logprobs
    for side in case.sides:
        if side.engine.logprobs_mode != "processed_logprobs" and (found := test(case, heated, side, temperature)):
            return found
    return None


def _from_gaps(case: Case, heated: Case, side: Scores, temperature: float) -> Explanation | None:
    top = shared_top(heated, side)
    cooling = 1 / case.temperatures
    stretch, left = top.stretch(), top.stretch(cooling)
    if not stretch or not left or abs(np.log(left)) > 0.2 * abs(np.log(stretch)) or top.is_stretched(cooling):
        return None

    rest = rescaled(case, side, cooling)

    # Raw logprobs lack the penalties too, which move the repeated tokens' gaps.
    penalized = case.declared("repetition_penalty") != 1
    penalized |= (case.declared("presence_penalty") != 0) | (case.declared("frequency_penalty") != 0)
    if penalized.any():
        rest = rest.without(penalized & repeats_of(case, top.ids).seen.any(1))

    evidence = (
        f"The {side.name}'s top-k gaps are {stretch:.3f} times the {case.other(side).name}'s, and the temperature is "
        f"{temperature:g}: it reports logprobs from before temperature. "
        f"Applying it takes the mean |delta| from {case.mean():.3g} to {rest.mean():.3g}."
    )
    figures = {"gap_ratio": stretch, "temperature": temperature, "before": case.mean(), "after": rest.mean()}

    # Otherwise the other side may have applied the temperature twice, which looks the same.
    certain = side.engine.logprobs_mode == "raw_logprobs"
    return Explanation(side.name, evidence, processed_fix(side), rest, figures, certain)


def _from_logprobs(case: Case, heated: Case, side: Scores, temperature: float) -> Explanation | None:
    other = case.other(side)
    ratio = flatness(heated, side if temperature < 1 else other)
    if ratio is None or not 0.5 < np.log(ratio) / -abs(np.log(temperature)) < 2:
        return None

    # raw - T * processed is minus the log of the sum of p^T, so it has one sign.
    bound = np.sign(1 - case.temperatures) * (side.logprobs - case.temperatures * other.logprobs)
    fitting = heated.usable & (bound <= case.floor)
    share = fitting.sum() / heated.usable.sum()
    if share < 0.9:
        return None

    evidence = (
        f"At temperature {temperature:g}, the {side.name}'s likely and unlikely tokens move in opposite directions, "
        f"and {share:.1%} of its logprobs obey the bound that logprobs from before temperature must."
    )
    return Explanation(side.name, evidence, processed_fix(side), case.without(fitting), {"temperature": temperature})


def hypotheses(context: Context) -> Iterator[Hypothesis]:
    case = context.case
    is_declared = all(rollout.sampling.get("temperature") is not None for rollout in case.baseline.rollouts)
    if is_declared and (case.temperatures[case.open] != 1).any():
        yield Hypothesis("raw", True, "reports logprobs from before temperature", processed_fix(context.side))


CHECK = Check("raw-vs-processed", "meaning", 30, find, hypotheses)
