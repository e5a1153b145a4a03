"""Which tokens are divergences, and how severe each rollout's worst is.

Rounding passes the floor now and then, so a long rollout always has a token above it. A token is a divergence when
it is far above the floor (a spike), above it and followed by more (a run), or above it in a rollout that leans one way.
"""

from dataclasses import dataclass

import numpy as np

from rolltape.analysis.alignment import Aligned
from rolltape.analysis.deltas import Deltas, edge_jumps
from rolltape.analysis.ragged import reduce_rows, rows_of
from rolltape.traces.columns import Array

# Heights are |delta| over the floor. Only tokens above _MARK are looked at, and each counts for at most _CAP.
_MARK, _CAP = 0.5, 2.0
# A limit, and what is added to it each time a rollout doubles in length.
_SPIKE, _SPIKE_GROWTH = 2.0, 0.2
_RUN, _RUN_GROWTH = 3.0, 0.4
_USUAL_LENGTH = 128
# A run gains each mark and loses _DECAY with every token. It opens with a token above the floor that has another
# mark in the next _NEAR tokens, and is not dwarfed by them: that would be noise just before the fault.
_DECAY, _NEAR, _DWARFED = 0.12, 4, 5.0
# The limit on a rollout's signed marks per token is _LEAN + _LEAN_ERROR / sqrt(tokens).
_LEAN, _LEAN_ERROR = 0.08, 0.9
# The share of tokens that may be edge shifts, per nat of floor scale, and how many more any one rollout may have.
SHIFT_RATE, _SHIFTS_ALLOWED = 0.5, 2


@dataclass(frozen=True)
class Divergences:
    tokens: Array  # sorted flat indices
    edge_shifts: Array  # the same, of spikes that another token's crossing the edge of the kept set explains
    # [rollouts]; the worst of each kind over its limit, so 1 or more where a rollout has a divergence.
    spike: Array
    sustained: Array


def find_divergences(aligned: Aligned, deltas: Deltas, floors: Array) -> Divergences:
    """`floors` is each token's height."""
    marks = np.flatnonzero(floors > _MARK)
    bounds, rows, heights = np.searchsorted(marks, aligned.offsets), rows_of(marks, aligned.offsets), floors[marks]
    doublings = np.log2(np.maximum(aligned.lengths / _USUAL_LENGTH, 1))
    spike_limits = (_SPIKE + _SPIKE_GROWTH * doublings)[rows]
    unexcused = heights - edge_jumps(aligned)[rows] / deltas.floor[marks]
    shifted = (heights >= spike_limits) & (unexcused < spike_limits)
    # The finer the rounding, the more rarely it moves a token across the edge.
    allowed = _SHIFTS_ALLOWED + SHIFT_RATE * aligned.scale * aligned.lengths
    excused = (np.bincount(rows[shifted], minlength=len(allowed)) <= allowed)[rows]
    unexcused = np.where(excused, unexcused, heights)
    spikes = unexcused / spike_limits
    runs = _runs(marks, rows, unexcused) / (_RUN + _RUN_GROWTH * doublings)[rows]
    spike = reduce_rows(np.maximum, spikes, bounds)
    severity = np.maximum(spike, reduce_rows(np.maximum, runs, bounds))

    # A last resort, since it says little about where a fault begins: tokens that the next one seconds.
    signs = np.sign(deltas.delta[marks])
    leans = reduce_rows(np.add, signs * np.minimum(heights, _CAP), bounds)
    leans /= np.maximum(_LEAN * aligned.lengths + _LEAN_ERROR * np.sqrt(aligned.lengths), _RUN + _CAP)
    leaning = (signs * leans[rows] >= 1) & (severity < 1)[rows] & (heights > 1)
    leaning[:-1] &= (np.diff(marks) == 1) & (np.diff(rows) == 0) & (signs[1:] == signs[:-1])
    leaning[-1:] = False
    sustained = np.where(leaning, np.abs(leans)[rows], runs)
    divergent = np.maximum(spikes, sustained) >= 1
    return Divergences(marks[divergent], marks[shifted & ~divergent], spike, reduce_rows(np.maximum, sustained, bounds))


def _runs(marks: Array, rows: Array, heights: Array) -> Array:
    """The height of the best run that opens at each mark; 0 where none can."""
    gains = np.where(heights > _MARK, np.minimum(heights, _CAP), 0)
    gained = np.cumsum(gains, dtype=np.float64)
    # Rollouts are set so far apart that no run reaches from one into the next.
    places = marks + rows * (_CAP / _DECAY * len(marks) + _NEAR)
    level = gained - _DECAY * places
    # A run ends once it has lost all that it gained, so that noise is not credited with a fault far ahead.
    before = level - gains
    level -= np.cumsum(before <= np.minimum.accumulate(before)) * (_CAP * len(marks))
    best = np.maximum.accumulate(level[::-1])[::-1] - level + gains
    following = np.zeros(len(marks))
    for step in range(1, _NEAR + 1):
        near = places[step:] - places[:-step] <= _NEAR
        np.maximum(following[:-step], np.where(near, heights[step:], 0), out=following[:-step])
    dwarfed = (heights < _CAP) & (following > _DWARFED * heights)
    return np.where((heights > 1) & (following > _MARK) & ~dwarfed, best, 0)
