"""What logprobs show of the logits behind them: their temperature, and the grid that they were rounded to.

The gaps in a top-k list are gaps between logits, since no normaliser is in them.
"""

from dataclasses import dataclass, replace

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.traces.columns import Array

_LEAST_GAPS = 30
_LEAST_TOKENS = 20
_GRID_STEPS = 2.0 ** np.arange(4, -8, -1)


@dataclass(frozen=True)
class SharedTop:
    """The tokens that both sides scored at each position. Column 0 is the generated one; NaN pads."""

    ids: Array  # [tokens, 1 + k]
    ours: Array
    theirs: Array

    def stretch(self, scale: Array | float = 1.0) -> float | None:
        """How many times wider our gaps are than theirs once multiplied by `scale`; None if there are too few."""
        ours, theirs = self._gaps()
        ours = ours * _by_row(scale)
        wide = (ours < 0) & (theirs < 0) & (ours + theirs < -2)
        if wide.sum() < _LEAST_GAPS:
            return None

        # The middle half: unmoved by penalised tokens like a median, and not stuck on bfloat16's grid like one.
        ratios = np.sort(np.log(ours[wide] / theirs[wide]))
        quarter = len(ratios) // 4
        return float(np.exp(ratios[quarter:-quarter].mean()))

    def is_stretched(self, scale: Array | float = 1.0) -> bool:
        """Whether a further factor, beyond `scale`, makes the gaps fit clearly better."""
        stretch = self.stretch(scale) or 1
        return abs(np.log(stretch)) > 0.01 and self._misfit(scale / stretch) < 0.75 * self._misfit(scale)

    def _gaps(self) -> tuple[Array, Array]:
        """Each side's distances from one token, the one that they like best together; NaN for that token itself."""
        anchor = np.nan_to_num(self.ours + self.theirs, nan=-np.inf).argmax(1, keepdims=True)
        ours, theirs = (values - np.take_along_axis(values, anchor, 1) for values in (self.ours, self.theirs))
        np.put_along_axis(ours, anchor, np.nan, 1)
        return ours, np.where(np.isnan(ours), np.nan, theirs)

    def _misfit(self, scale: Array | float) -> float:
        """Mean distance between the two sides' gaps, with ours multiplied by `scale`."""
        ours, theirs = self._gaps()
        distances = np.abs(ours * _by_row(scale) - theirs) / np.sqrt(_by_row(scale))
        return float(np.nanmean(np.minimum(distances, 1)))


def shared_top(case: Case, side: Scores) -> SharedTop:
    other = case.other(side)
    same = side.top_ids[:, :, None] == other.top_ids[:, None, :]
    same &= np.isfinite(other.top_logprobs)[:, None, :]

    listed = same.any(2) & (side.top_ids >= 0) & np.isfinite(side.top_logprobs)
    listed &= side.top_ids != case.token_ids[:, None]
    present = np.column_stack([case.usable, listed]) & case.usable[:, None]

    ids = np.column_stack([case.token_ids, side.top_ids])
    ours = np.column_stack([side.logprobs, side.top_logprobs])
    theirs = np.column_stack([other.logprobs, np.where(same, other.top_logprobs[:, None, :], 0).sum(2)])
    return SharedTop(ids, np.where(present, ours, np.nan), np.where(present, theirs, np.nan))


def rescaled(case: Case, side: Scores, scale: Array | float = 1.0) -> Case:
    """Multiplies one side's gaps by `scale`, and gives the shared tokens the mass that they have on the other side."""
    top = shared_top(case, side)
    ours = top.ours * _by_row(scale)
    shift = np.where(case.usable, _log_total(top.theirs) - _log_total(ours), 0)

    logprobs = np.where(case.usable, ours[:, 0] + shift, side.logprobs)
    top_logprobs = side.top_logprobs * _by_row(scale) + shift[:, None]
    return case.corrected(replace(side, top_logprobs=top_logprobs), logprobs)


def flatness(case: Case, side: Scores) -> float | None:
    """Below 1 if `side` is consistently flatter than the other: roughly the ratio of their temperatures.

    It needs no top-k. Heating a distribution takes probability from its likely tokens and gives it to its unlikely
    ones, and no other cause moves the two in opposite directions.
    """
    ours, theirs = side.logprobs[case.usable], case.other(side).logprobs[case.usable]
    if len(ours) < _LEAST_TOKENS:
        return None

    middle = (ours + theirs) / 2
    likely = (middle > -0.4) & (ours < -1e-4)
    unlikely = middle <= min(-2.5, np.quantile(middle, 0.2))
    if min(likely.sum(), 4 * unlikely.sum()) < _LEAST_TOKENS:
        return None

    gain = ours - theirs
    rarest = middle <= np.median(middle[unlikely])
    likely_fall = (gain[likely] < 0).mean() >= 0.85
    unlikely_rise = gain[unlikely].mean() > gain[likely].mean() and (gain[rarest] > 0).mean() >= 0.5
    if not (likely_fall and unlikely_rise):
        return None

    # Log-odds scale almost as logits do.
    uncertain = np.maximum(ours, theirs) < -1e-4
    return float(_log_odds(ours[uncertain]).std() / _log_odds(theirs[uncertain]).std())


def is_offset(case: Case) -> bool:
    """Whether tokens that are certain moved as far as the others, which no fault in the logits makes them do."""
    higher = np.maximum(case.baseline.logprobs, case.candidate.logprobs)
    # Exactly 0 is what truncation to one token gives.
    certain = case.usable & (higher > -1e-3) & (higher != 0)
    doubtful = case.usable & (higher < -0.5)
    if min(certain.sum(), doubtful.sum()) < _LEAST_TOKENS:
        return False

    there, elsewhere = case.delta[certain].mean(), case.delta[doubtful].mean()
    is_alike = abs(there - elsewhere) < abs(there)
    # Not just a few that lost their certainty altogether.
    return bool(is_alike and abs(there) > 0.03 * case.mean(doubtful) and np.abs(case.delta[certain]).max() < 1)


@dataclass(frozen=True)
class Grid:
    step: float
    share: float  # of the gaps that are multiples of it


def logit_grid(case: Case, side: Scores, among: Array) -> Grid | None:
    """The coarsest power of two that most gaps between a side's two likeliest logits are multiples of."""
    if side.top_ids.shape[1] < 2:
        return None

    listed = among & np.isfinite(side.top_logprobs[:, :2]).all(1)
    if listed.sum() < _LEAST_TOKENS:
        return None

    gaps = side.top_logprobs[listed, 0] - side.top_logprobs[listed, 1]
    for step in _GRID_STEPS:
        # The logprobs may be from after temperature, or from before.
        for steps in (gaps * case.temperatures[listed] / step, gaps / step):
            share = float((np.abs(steps - np.round(steps)) < 0.02 / max(step, 1)).mean())
            if share > 0.75:
                return Grid(step, share)
    return None


def _by_row(scale: Array | float) -> Array:
    return np.reshape(scale, (-1, 1))


def _log_total(logprobs: Array) -> Array:
    return np.asarray(np.logaddexp.reduce(np.nan_to_num(logprobs, nan=-1e30), axis=1))


def _log_odds(logprobs: Array) -> Array:
    return np.asarray(logprobs - np.log(-np.expm1(logprobs)))
