"""One side rounds its logits to 16 bits, and the other computes them in float32."""

from collections.abc import Iterator

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.check import Check, Context, Finding, Hypothesis
from rolltape.diagnosis.gaps import lacks_top_k
from rolltape.traces.columns import Array

_STEPS = [2.0**-power for power in range(8)]


def find(case: Case) -> Finding | None:
    among = case.usable & (case.lag == 0)
    if case.agrees(among) or not all(side.top_ids.shape[1] > 1 for side in case.sides):
        return None
    rounded = [(side, *grid) for side in case.sides if (grid := _grid(case, side, among))]
    if len(rounded) != 1:
        return None
    side, step, share = rounded[0]
    # What rounding two logits to the grid does to a logprob, on average.
    doubt = -np.expm1(np.minimum(case.other(side).logprobs[among], 0))
    expected = float((step / 3 * doubt / case.temperatures[among]).mean())
    if case.mean(among) > 2 * expected:
        return None
    evidence = (
        f"{share:.0%} of the {side.name}'s top-k logit gaps are multiples of {step:g}, and the other side's lie on no "
        f"grid. Such rounding alone gives a mean |delta| of about {expected:.2g}; it is {case.mean(among):.2g}."
    )
    figures = {"step": step, "on_grid": share, "expected": expected, "mean_abs_diff": case.mean(among)}
    rest = case.without(among & (np.abs(case.delta) <= 3 * step / case.temperatures))
    return Finding(side.name, evidence, _fix(side), rest, figures, certain=True)


def _grid(case: Case, side: Scores, among: Array) -> tuple[float, float] | None:
    """The coarsest power of two that most of a side's logit gaps are multiples of, and their share."""
    listed = among & np.isfinite(side.top_logprobs[:, :2]).all(1)
    if listed.sum() < 20:
        return None
    gaps = side.top_logprobs[listed, 0] - side.top_logprobs[listed, 1]
    for step in _STEPS:
        for steps in (gaps * case.temperatures[listed] / step, gaps / step):
            if (share := float((np.abs(steps - np.round(steps)) < 0.02).mean())) > 0.75:
                return step, share
    return None


def _fix(side: Scores) -> str:
    return (
        f'Compute the {side.name}\'s lm_head in float32: hf_overrides={{"head_dtype": "float32"}} where vLLM has it '
        "(0.32 does, 0.18.1 does not), or rolltape replay --set head_dtype=float32 on any engine."
    )


def hypotheses(context: Context) -> Iterator[Hypothesis]:
    for dtype, bits in (("bfloat16", 8), ("float16", 11)):
        yield Hypothesis("head_bits", bits, f"rounds its logits to {dtype}", _fix(context.side))


CHECK = Check("head-precision", "path", 85, find, hypotheses, lacks=lacks_top_k)
