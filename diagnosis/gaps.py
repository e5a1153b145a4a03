"""Compares the two sides' top-k lists. Gaps between logprobs are gaps between logits: no normaliser is in them."""

from dataclasses import dataclass

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.traces.columns import Array

_LEAST_GAPS = 30


@dataclass(frozen=True)
class Shared:
    """The tokens that both sides scored at each position. Column 0 is the generated one; NaN pads."""

    ids: Array  # [tokens, 1 + k]
    ours: Array
    theirs: Array

    def gaps(self) -> tuple[Array, Array]:
        """Each side's distances from one token, the one that they like best together; NaN for that token itself."""
        anchor = np.nan_to_num(self.ours + self.theirs, nan=-np.inf).argmax(1)[:, None]
        ours, theirs = (values - np.take_along_axis(values, anchor, 1) for values in (self.ours, self.theirs))
        np.put_along_axis(ours, anchor, np.nan, 1)
        return ours, np.where(np.isnan(ours), np.nan, theirs)

    def stretch(self, scale: Array | float = 1.0) -> float | None:
        """How many times wider our gaps are than theirs once multiplied by `scale`; None if there are too few."""
        ours, theirs = self.gaps()
        ours = ours * np.reshape(scale, (-1, 1))
        wide = (ours < 0) & (theirs < 0) & (ours + theirs < -2)
        if wide.sum() < _LEAST_GAPS:
            return None
        # The middle half: unmoved by penalised tokens like a median, and not stuck on bfloat16's grid like one.
        ratios = np.sort(np.log(ours[wide] / theirs[wide]))
        return float(np.exp(ratios[len(ratios) // 4 : -(len(ratios) // 4)].mean()))

    def is_stretched(self, scale: Array | float = 1.0) -> bool:
        """Whether a further factor, beyond `scale`, makes the gaps fit clearly better."""
        stretch = self.stretch(scale) or 1
        return abs(np.log(stretch)) > 0.01 and self._misfit(scale / stretch) < 0.75 * self._misfit(scale)

    def _misfit(self, scale: Array | float = 1.0) -> float:
        """Mean distance between the two sides' gaps, with ours multiplied by `scale`."""
        ours, theirs = self.gaps()
        scale = np.reshape(scale, (-1, 1))
        return float(np.nanmean(np.minimum(np.abs(ours * scale - theirs) / np.sqrt(scale), 1)))


def shared(case: Case, side: Scores) -> Shared:
    other = case.other(side)
    same = (side.top_ids[:, :, None] == other.top_ids[:, None, :]) & np.isfinite(other.top_logprobs)[:, None, :]
    listed = (
        same.any(2) & (side.top_ids >= 0) & np.isfinite(side.top_logprobs) & (side.top_ids != case.token_ids[:, None])
    )
    present = np.column_stack([case.usable, listed]) & case.usable[:, None]
    theirs = np.where(same, other.top_logprobs[:, None, :], 0).sum(2)
    ours, theirs = np.column_stack([side.logprobs, side.top_logprobs]), np.column_stack([other.logprobs, theirs])
    ids = np.column_stack([case.token_ids, side.top_ids])
    return Shared(ids, np.where(present, ours, np.nan), np.where(present, theirs, np.nan))


def rescaled(case: Case, side: Scores, scale: Array | float = 1.0) -> Case:
    """Multiplies one side's gaps by `scale`, and gives the shared tokens the mass that they have on the other side."""
    both, scale = shared(case, side), np.reshape(scale, (-1, 1))
    ours = both.ours * scale
    shift = np.where(case.usable, _log_total(both.theirs) - _log_total(ours), 0)
    top_logprobs = side.top_logprobs * scale + shift[:, None]
    return case.corrected(side, np.where(case.usable, ours[:, 0] + shift, side.logprobs), top_logprobs=top_logprobs)


def _log_total(logprobs: Array) -> Array:
    total: Array = np.logaddexp.reduce(np.nan_to_num(logprobs, nan=-1e30), axis=1)
    return total


def lacks_top_k(case: Case) -> str | None:
    if case.reference is None and not all(side.top_ids.size for side in case.sides):
        return "it needs top-k logprobs on both sides, or the model; record and replay with --top-k"
    return None
