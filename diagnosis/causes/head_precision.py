"""Logits are rounded to 16 bits: on one side only, or so coarsely that it does harm."""

from collections.abc import Iterator

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.check import Check, Context, Explanation, Hypothesis
from rolltape.diagnosis.fixes import fixes_for
from rolltape.diagnosis.result import Blame
from rolltape.diagnosis.signals.logits import logit_grid


def find(case: Case) -> Explanation | None:
    among = case.usable & (case.lag == 0)
    # The finding covers the tokens with a lag too.
    is_harmful = bool(case.finding("harmful")) and not case.lag.any()
    if case.agrees(among) and not is_harmful:
        return None

    rounded = [(side, grid) for side in case.sides if (grid := logit_grid(case, side, among))]
    if not rounded:
        return None
    side, grid = max(rounded, key=lambda found: found[1].step)

    # What rounding two logits to the grid does to a logprob, on average.
    doubt = -np.expm1(np.minimum(case.other(side).logprobs[among], 0))
    expected = float((grid.step / 3 * doubt / case.temperatures[among]).mean())
    mean = case.mean(among)
    if mean > 2 * expected:
        return None

    # Most pairs round their logits on both sides. That is a cause only where the steps are unusually wide.
    is_alone = len(rounded) == 1 and case.other(side).top_ids.shape[1] > 1
    is_wide = expected > case.noise.slack * case.expected[among].mean()
    if not (is_alone or is_wide or is_harmful):
        return None

    evidence = f"{grid.share:.0%} of the {side.name}'s top-k logit gaps are multiples of {grid.step:g}"
    if is_alone:
        evidence += ", and the other side's lie on no grid"
    elif len(rounded) == 2:
        evidence += ", and the other side's lie on a grid too"
    evidence += f". Such rounding alone gives a mean |delta| of about {expected:.2g}; it is {mean:.2g}."

    blame: Blame = "both" if len(rounded) == 2 else side.name
    fix = " ".join(_fix(one) for one, _ in rounded)
    figures = {"step": grid.step, "on_grid": grid.share, "expected": expected, "mean_abs_diff": mean}
    rest = case.without(among & (np.abs(case.delta) <= 3 * grid.step / case.temperatures))
    return Explanation(blame, evidence, fix, rest, figures, certain=True)


def _fix(side: Scores) -> str:
    return f"Compute the {side.name}'s lm_head in float32: {fixes_for(side).float32_head}."


def hypotheses(context: Context) -> Iterator[Hypothesis]:
    for dtype, bits in (("bfloat16", 8), ("float16", 11)):
        yield Hypothesis("head_bits", bits, f"rounds its logits to {dtype}", _fix(context.side))


def lacks(case: Case) -> str | None:
    if case.reference is None and not all(side.top_ids.size for side in case.sides):
        return "it needs top-k logprobs on both sides, or the model; record and replay with --top-k"
    return None


CHECK = Check("head-precision", "path", 85, find, hypotheses, lacks=lacks)
