"""One side rounds its logits to 16 bits, and the other computes them in float32."""

from collections.abc import Iterator

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.check import Check, Context, Explanation, Hypothesis
from rolltape.diagnosis.fixes import fixes_for
from rolltape.diagnosis.signals.logits import logit_grid


def find(case: Case) -> Explanation | None:
    among = case.usable & (case.lag == 0)
    if case.agrees(among) or not all(side.top_ids.shape[1] > 1 for side in case.sides):
        return None

    rounded = [(side, grid) for side in case.sides if (grid := logit_grid(case, side, among))]
    if len(rounded) != 1:
        return None
    side, grid = rounded[0]

    # What rounding two logits to the grid does to a logprob, on average.
    doubt = -np.expm1(np.minimum(case.other(side).logprobs[among], 0))
    expected = float((grid.step / 3 * doubt / case.temperatures[among]).mean())
    mean = case.mean(among)
    if mean > 2 * expected:
        return None

    evidence = (
        f"{grid.share:.0%} of the {side.name}'s top-k logit gaps are multiples of {grid.step:g}, and the other side's "
        f"lie on no grid. Such rounding alone gives a mean |delta| of about {expected:.2g}; it is {mean:.2g}."
    )
    figures = {"step": grid.step, "on_grid": grid.share, "expected": expected, "mean_abs_diff": mean}
    rest = case.without(among & (np.abs(case.delta) <= 3 * grid.step / case.temperatures))
    return Explanation(side.name, evidence, _fix(side), rest, figures, certain=True)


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
