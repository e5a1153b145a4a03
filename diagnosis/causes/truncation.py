"""One side renormalises over the tokens that top-p, top-k or min-p kept, and the other does not."""

from collections.abc import Iterator

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.causes.sampling_params import Parameter
from rolltape.diagnosis.check import Check, Context, Explanation, Hypothesis
from rolltape.diagnosis.fixes import fixes_for, processed_fix
from rolltape.diagnosis.signals.logits import is_offset, rescaled, shared_top

_PARAMETERS = [
    Parameter("top_p", [1, 0.99, 0.95, 0.9, 0.8, 0.7, 0.5], steps=(0.01, 0.02, 0.05), low=0.01, high=1),
    Parameter("top_k", [-1, 1, 5, 10, 20, 50, 100], steps=(1, 5, 10), low=-1, high=128),
    Parameter("min_p", [0, 0.01, 0.05, 0.1, 0.2], steps=(0.01,), low=0, high=1),
]


def find(case: Case) -> Explanation | None:
    for test in _renormalises, _cuts_tail:
        for side in case.sides:
            if found := test(case, side):
                return found
    return None


def _renormalises(case: Case, side: Scores) -> Explanation | None:
    """The side that truncates is higher by minus the log of the kept mass, on every token that it kept."""
    gain = case.delta if side.name == "candidate" else -case.delta
    count = case.usable.sum()
    if count < 30 or gain.clip(0, 1).sum() <= 4 * (-gain).clip(0, 1).sum() or np.median(gain[case.usable]) > 3:
        return None

    # Any two models differ in one direction on average, but not on almost every token.
    moved = np.abs(gain) > np.minimum(0.1 * case.floor, 0.01)
    one_sided = float((gain[moved] > 0).mean()) if moved.any() else 0.0
    if one_sided < (0.9 if case.agrees() else 0.8) or (gain < -case.floor).sum() > 0.01 * count:
        return None

    if is_offset(case):
        return None

    if shared_top(case, side).stretch():
        rest = rescaled(case, side)
        if rest.mean() > 0.7 * case.mean():
            return None
    else:
        rest = case.without(gain > 0)

    kept = float(np.exp(-gain[case.usable]).mean())
    is_declared = ((case.declared("top_p") < 1) | (case.declared("top_k") > 0) | (case.declared("min_p") > 0)).any()
    evidence = (
        f"The {side.name} is the higher on {one_sided:.0%} of the tokens that differ, as if it kept {kept:.1%} of the "
        f"probability mass and renormalised. The rollouts declare {'such a' if is_declared else 'no'} limit."
    )
    at_fault = case.other(side) if is_declared else side
    fix = processed_fix(at_fault) if at_fault.engine.logprobs_mode == "raw_logprobs" else _fix(case)
    figures = {"kept_mass": kept, "one_sided": one_sided}
    return Explanation(at_fault.name, evidence, fix, rest.without(np.isneginf(side.logprobs)), figures)


def _cuts_tail(case: Case, side: Scores) -> Explanation | None:
    """A mask or an overflow would also hit likely tokens."""
    other = case.other(side)
    cut = case.open & np.isneginf(side.logprobs) & other.valid
    likeliest = float(np.exp(other.logprobs[cut].max(initial=-np.inf)))
    if cut.sum() < 5 or likeliest > 0.1:
        return None

    evidence = (
        f"The {side.name} gives -inf to {cut.sum():,} sampled tokens, none of which has a probability above "
        f"{likeliest:.2g} on the other side: it cuts off the tail."
    )
    figures = {"tokens": cut.sum(), "likeliest": likeliest}
    return Explanation(side.name, evidence, _fix(case), case.without(cut), figures)


def _fix(case: Case) -> str:
    fix = "Sample with top_p=1, top_k=-1 and min_p=0, or renormalise the other side over the same kept tokens. "
    return fix + fixes_for(*case.sides).explicit_sampling


def hypotheses(context: Context) -> Iterator[Hypothesis]:
    for parameter in _PARAMETERS:
        yield from parameter.hypotheses(context, _fix(context.case))


CHECK = Check("truncation", "meaning", 50, find, hypotheses)
