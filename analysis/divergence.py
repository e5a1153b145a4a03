"""Which tokens are divergences, and how severe each rollout's worst is.

Rounding passes the floor now and then, so a long rollout always has a token above it. A token is a divergence
when it is far above the floor (a spike), or above it and followed by more (a run).
"""

from dataclasses import dataclass

import numpy as np

from rolltape.analysis.alignment import Aligned
from rolltape.analysis.deltas import Deltas, edges_of
from rolltape.analysis.ragged import counts_in, reduce_rows, rows_of
from rolltape.traces.columns import Array, offsets_of

# All in floors. A spike's limit grows by _SPIKE_GROWTH, and a run's by _RUN_GROWTH, as a rollout doubles in length.
_SPIKE, _SPIKE_GROWTH = 2.0, 0.2
_RUN, _RUN_GROWTH = 3.0, 0.4
_USUAL_LENGTH = 128
# A run gains each token that is above _MARK, up to _CAP, and loses _DECAY with every token.
_MARK, _CAP, _DECAY = 0.5, 2.0, 0.12
# A run opens with a token above the floor that has this much more in the next _NEAR tokens.
_NEAR, _SUPPORT = 4, 0.5


@dataclass(frozen=True)
class Divergences:
    tokens: Array  # sorted flat indices
    severity: Array  # [rollouts]; 1 or more where a rollout has a divergence


def find_divergences(aligned: Aligned, deltas: Deltas, floors: Array) -> Divergences:
    """`floors` is each token's |delta| over its floor."""
    marks = np.flatnonzero(floors > _MARK)
    rows, heights = rows_of(marks, aligned.offsets), floors[marks]
    doublings = np.log2(np.maximum(aligned.lengths / _USUAL_LENGTH, 1))
    # When another token crosses the edge of the kept set, renormalising moves this one by up to that token's share.
    jump = np.log1p(edges_of(aligned).min(axis=0))
    spikes = (heights - jump[rows] / deltas.floor[marks]) / (_SPIKE + _SPIKE_GROWTH * doublings)[rows]
    runs = _runs(marks, rows, heights) / (_RUN + _RUN_GROWTH * doublings)[rows]
    scores = np.maximum(spikes, runs)
    severity = reduce_rows(np.maximum, scores, offsets_of(counts_in(marks, aligned.offsets)))
    return Divergences(marks[scores >= 1], severity)


def _runs(marks: Array, rows: Array, heights: Array) -> Array:
    """The height of the best run that opens at each mark; 0 where none can."""
    gains = np.minimum(heights, _CAP)
    gained = np.cumsum(gains, dtype=np.float64)
    # Rollouts are set so far apart that no run reaches from one into the next.
    places = marks + rows * (_CAP / _DECAY * len(marks) + _NEAR)
    level = gained - _DECAY * places
    best = np.maximum.accumulate(level[::-1])[::-1] - level + gains
    support = gained[np.searchsorted(places, places + _NEAR, side="right") - 1] - gained
    return np.where((heights > 1) & (support >= _SUPPORT), best, 0)
