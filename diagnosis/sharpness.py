"""Tells a difference of temperature from the generated tokens' logprobs alone, for traces without top-k."""

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.traces.columns import Array

_LEAST_TOKENS = 20


def flatness(case: Case, side: Scores) -> float | None:
    """Below 1 if `side` is consistently flatter than the other: roughly the ratio of their temperatures.

    Heating a distribution takes probability from its likely tokens and gives it to its unlikely ones. No other
    cause moves the two in opposite directions.
    """
    ours, theirs = side.logprobs[case.usable], case.other(side).logprobs[case.usable]
    if len(ours) < _LEAST_TOKENS:
        return None
    middle = (ours + theirs) / 2
    likely, unlikely = (middle > -0.4) & (ours < -1e-4), middle <= min(-2.5, np.quantile(middle, 0.2))
    if min(likely.sum(), 4 * unlikely.sum()) < _LEAST_TOKENS:
        return None
    if (ours < theirs)[likely].mean() < 0.85 or (ours - theirs)[unlikely].mean() <= (ours - theirs)[likely].mean():
        return None
    if (ours > theirs)[middle <= np.quantile(middle[unlikely], 0.5)].mean() < 0.5:
        return None
    # Log-odds scale almost as logits do.
    open_ended = (ours < -1e-4) & (theirs < -1e-4)
    return float(np.std(_log_odds(ours[open_ended])) / np.std(_log_odds(theirs[open_ended])))


def _log_odds(logprobs: Array) -> Array:
    odds: Array = logprobs - np.log(-np.expm1(logprobs))
    return odds
