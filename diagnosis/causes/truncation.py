"""One side renormalises over the tokens that top-p, top-k or min-p kept, and the other does not."""

from collections.abc import Iterator

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.check import Check, Context, Finding, Hypothesis
from rolltape.diagnosis.fixes import PASS_EXPLICITLY, processed_fix
from rolltape.diagnosis.gaps import rescaled, shared
from rolltape.diagnosis.trials import trials

_FIX = (
    "Sample with top_p=1, top_k=-1 and min_p=0, or renormalise the other side over the same kept tokens. "
    + PASS_EXPLICITLY
)


def find(case: Case) -> Finding | None:
    return next(filter(None, (test(case, side) for test in (_renormalises, _cuts_tail) for side in case.sides)), None)


def _renormalises(case: Case, side: Scores) -> Finding | None:
    """The side that truncates is higher by minus the log of the kept mass, on every token that it kept."""
    gain = case.delta if side.name == "candidate" else -case.delta
    higher, lower = np.clip(gain, 0, 1).sum(), np.clip(-gain, 0, 1).sum()
    if case.usable.sum() < 30 or higher <= 4 * lower or np.median(gain[case.usable]) > 3:
        return None
    # Any two models differ in one direction on average, but not on almost every token.
    moved = np.abs(gain) > np.minimum(0.1 * case.floor, 0.01)
    one_sided = float((gain[moved] > 0).mean()) if moved.any() else 0.0
    if one_sided < 0.8 or (gain < -case.floor).sum() > 0.01 * case.usable.sum() or (case.agrees() and one_sided < 0.9):
        return None
    if shared(case, side).stretch() is None:
        rest = case.without(gain > 0)
    else:
        rest = rescaled(case, side)
        if rest.mean() > 0.7 * case.mean():
            return None
    kept = float(np.exp(-gain[case.usable]).mean())
    declared = (case.declared("top_p", 1) < 1) | (case.declared("top_k", -1) > 0) | (case.declared("min_p", 0) > 0)
    evidence = (
        f"The {side.name} is the higher on {one_sided:.0%} of the tokens that differ, as if it kept {kept:.1%} of the "
        f"probability mass and renormalised. The rollouts declare {'such a' if declared.any() else 'no'} limit."
    )
    at_fault = case.other(side) if declared.any() else side
    figures = {"kept_mass": kept, "one_sided": one_sided}
    fix = processed_fix(at_fault) if at_fault.engine.logprobs_mode == "raw_logprobs" else _FIX
    return Finding(at_fault.name, evidence, fix, rest.without(np.isneginf(side.logprobs)), figures)


def _cuts_tail(case: Case, side: Scores) -> Finding | None:
    """A mask or an overflow would also hit likely tokens."""
    cut = case.open & np.isneginf(side.logprobs) & case.other(side).valid
    likeliest = float(np.exp(case.other(side).logprobs[cut].max(initial=-np.inf)))
    if cut.sum() < 5 or likeliest > 0.1:
        return None
    evidence = (
        f"The {side.name} gives -inf to {cut.sum():,} sampled tokens, none of which has a probability above "
        f"{likeliest:.2g} on the other side: it cuts off the tail."
    )
    return Finding(side.name, evidence, _FIX, case.without(cut), {"tokens": cut.sum(), "likeliest": likeliest})


def hypotheses(context: Context) -> Iterator[Hypothesis]:
    yield from trials(context, "top_p", [1, 0.99, 0.95, 0.9, 0.8, 0.7, 0.5], [0.01, 0.02, 0.05], _FIX)
    yield from trials(context, "top_k", [-1, 1, 5, 10, 20, 50, 100], [1, 5, 10], _FIX)
    yield from trials(context, "min_p", [0, 0.01, 0.05, 0.1, 0.2], [0.01], _FIX)


CHECK = Check("truncation", "meaning", 50, find, hypotheses)
