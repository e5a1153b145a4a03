"""Where a free replay takes another token: did the random numbers differ, or the distribution?"""

import numpy as np
import pyarrow as pa

from rolltape.analysis.deltas import edge_jumps
from rolltape.analysis.noise.model import floor_at, lower_probability
from rolltape.analysis.pairing.alignment import Aligned
from rolltape.analysis.pairing.ragged import unpack
from rolltape.analysis.pairing.sampling import GREEDY_BELOW
from rolltape.traces.columns import Array

# In floors: the largest of several deltas is higher than one.
_SHIFTED = 2.5


def fork_severity(aligned: Aligned) -> Array:
    """[rollouts]: 1 or more where the two distributions at the fork differ by more than rounding."""
    severity = np.zeros(len(aligned.lengths))
    rows = np.flatnonzero(aligned.tokens_differ)
    if not len(rows):
        return severity
    (ids, logprobs), (other_ids, other_logprobs) = (_known(side, rows, aligned.lengths[rows]) for side in aligned.sides)
    greedy = np.all([side["temperature"].to_numpy()[rows] < GREEDY_BELOW for side in aligned.sides], axis=0)
    jump = edge_jumps(aligned)[rows, None]
    for own, other in [((ids, logprobs), (other_ids, other_logprobs)), ((other_ids, other_logprobs), (ids, logprobs))]:
        at_most, exact = _under_other(own[0], *other, greedy)
        with np.errstate(invalid="ignore"):
            gap = np.where(exact, np.abs(own[1] - at_most), own[1] - at_most) - jump
            # A token that is missing from the other's kept set may have been at its edge.
            gap = np.where(np.isneginf(at_most), np.exp(own[1]) - 2 * np.expm1(jump), gap)
            floors = gap / floor_at(
                lower_probability(own[1], at_most) * ~aligned.logits[rows, None], aligned.scale[rows, None]
            )
        worst = np.where(np.isfinite(floors) & (own[0] >= 0), floors, 0).max(axis=1)
        severity[rows] = np.maximum(severity[rows], worst / _SHIFTED)
    return severity


def _known(side: pa.RecordBatch, rows: Array, positions: Array) -> tuple[Array, Array]:
    """[forks, 1 + top-k] ids and logprobs: the token that the side took, then its top-k, padded with id -1."""
    top_k = side["top_k"].to_numpy()[rows, None]
    columns = np.arange(top_k.max())
    held = columns < top_k
    known = []
    for taken, top, dtype, padding in [
        ("token_ids", "top_ids", np.int32, -1),
        ("logprobs", "top_logprobs", np.float32, np.nan),
    ]:
        values, offsets = unpack(side[taken], dtype)
        tops, top_offsets = unpack(side[top], dtype)
        table = np.full((len(rows), 1 + len(columns)), padding, dtype)
        table[:, 0] = values[offsets[rows] + positions]
        table[:, 1:][held] = tops[(top_offsets[rows, None] + positions[:, None] * top_k + columns)[held]]
        known.append(table)
    return known[0], known[1]


def _under_other(ids: Array, other_ids: Array, other_logprobs: Array, greedy: Array) -> tuple[Array, Array]:
    """The other side's logprob for each id, and whether that is exact or only an upper bound."""
    same = ids[:, :, None] == other_ids[:, None, :]
    exact = same.any(axis=2)
    found = np.take_along_axis(other_logprobs, same.argmax(axis=2), axis=1)
    taken = other_logprobs[:, 0].astype(np.float64)
    # An unlisted token is below the top-k, below a greedy choice, and within what the token taken leaves over.
    bound = np.fmin.reduce(other_logprobs[:, 1:], axis=1, initial=np.inf)
    bound = np.fmin(bound, np.where(greedy, taken, np.inf))
    bound = np.fmin(bound, np.where(taken <= 0, np.log(1e-6 - np.expm1(np.minimum(taken, 0))), np.inf))
    return np.where(exact, found, bound[:, None]), exact
