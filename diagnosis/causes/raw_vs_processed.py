"""One side reports logprobs from before temperature, penalties and truncation, and the other from after."""

from collections.abc import Iterator

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.check import Check, Context, Finding, Hypothesis
from rolltape.diagnosis.fixes import processed_fix
from rolltape.diagnosis.gaps import rescaled, shared
from rolltape.diagnosis.repeats import occurrences
from rolltape.diagnosis.sharpness import flatness


def find(case: Case) -> Finding | None:
    heated = case.without(case.temperatures == 1)
    if not heated.usable.any():
        return None
    has_gaps = shared(heated, case.baseline).stretch() is not None
    suspects = [side for side in case.sides if side.engine.logprobs_mode != "processed_logprobs"]
    findings = ((_from_gaps if has_gaps else _from_logprobs)(case, heated, side) for side in suspects)
    return next(filter(None, findings), None)


def _from_gaps(case: Case, heated: Case, side: Scores) -> Finding | None:
    both, temperature = shared(heated, side), float(np.median(case.temperatures[heated.usable]))
    stretch, left = both.stretch(), both.stretch(1 / case.temperatures)
    if stretch is None or left is None or abs(np.log(left)) > 0.2 * abs(np.log(stretch)):
        return None
    if both.is_stretched(1 / case.temperatures):
        return None
    rest = rescaled(case, side, 1 / case.temperatures)
    # Raw logprobs lack the penalties too, which move the repeated tokens' gaps.
    penalized = case.declared("repetition_penalty", 1) != 1
    penalized |= (case.declared("presence_penalty", 0) != 0) | (case.declared("frequency_penalty", 0) != 0)
    if penalized.any():
        counts, in_prompt = occurrences(case, both.ids)
        rest = rest.without(penalized & ((counts > 0) | in_prompt).any(1))
    evidence = (
        f"The {side.name}'s top-k gaps are {stretch:.3f} times the {case.other(side).name}'s, and the temperature is "
        f"{temperature:g}: it reports logprobs from before temperature. "
        f"Applying it takes the mean |delta| from {case.mean():.3g} to {rest.mean():.3g}."
    )
    figures = {"gap_ratio": stretch, "temperature": temperature, "before": case.mean(), "after": rest.mean()}
    # Otherwise the other side may have applied the temperature twice, which looks the same.
    return Finding(side.name, evidence, processed_fix(side), rest, figures, side.engine.logprobs_mode == "raw_logprobs")


def _from_logprobs(case: Case, heated: Case, side: Scores) -> Finding | None:
    temperature = float(np.median(case.temperatures[heated.usable]))
    ratio = flatness(heated, side if temperature < 1 else case.other(side))
    if ratio is None or not 0.5 < np.log(ratio) / -abs(np.log(temperature)) < 2:
        return None
    # raw - T * processed is minus the log of the sum of p^T, so it has one sign.
    bound = np.sign(1 - case.temperatures) * (side.logprobs - case.temperatures * case.other(side).logprobs)
    fitting = heated.usable & (bound <= case.floor)
    share = fitting.sum() / heated.usable.sum()
    if share < 0.9:
        return None
    evidence = (
        f"At temperature {temperature:g}, the {side.name}'s likely and unlikely tokens move in opposite directions, "
        f"and {share:.1%} of its logprobs obey the bound that logprobs from before temperature must."
    )
    return Finding(side.name, evidence, processed_fix(side), case.without(fitting), {"temperature": temperature})


def hypotheses(context: Context) -> Iterator[Hypothesis]:
    case = context.case
    unknown = any(rollout.sampling.get("temperature") is None for rollout in case.baseline.rollouts)
    if (case.temperatures[case.open] != 1).any() and not unknown:
        yield Hypothesis("raw", True, "reports logprobs from before temperature", processed_fix(context.side))


CHECK = Check("raw-vs-processed", "meaning", 30, find, hypotheses)
