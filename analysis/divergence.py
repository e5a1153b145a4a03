"""Which tokens are divergences, and how severe each rollout's worst is.

Rounding passes the floor now and then, so a long rollout always has a token above it. A token is a divergence when
it is far above the floor (a spike), above it and followed by more (a run), or above it in a rollout that leans one way.
"""

from dataclasses import dataclass

import numpy as np

from rolltape.analysis.deltas import Deltas, edge_jumps
from rolltape.analysis.pairing.alignment import Aligned
from rolltape.analysis.pairing.ragged import reduce_rows, rows_of
from rolltape.traces.columns import Array, ranges

# Heights are |delta| over the floor. Only tokens above _MARK are looked at, and each counts for at most _CAP.
_MARK, _CAP = 0.5, 2.0
_TALLEST = 1e6  # keeps products finite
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
    bounds, heights = np.searchsorted(marks, aligned.offsets), floors[marks]
    counts = np.diff(bounds)
    doublings = np.log2(np.maximum(aligned.lengths / _USUAL_LENGTH, 1), dtype=np.float32)
    spike_limits = np.repeat(_SPIKE + _SPIKE_GROWTH * doublings, counts)
    unexcused, shifted = _excused(aligned, deltas, marks, heights, spike_limits)
    spikes = unexcused / spike_limits
    sustained = _runs(marks, counts, unexcused) / np.repeat(_RUN + _RUN_GROWTH * doublings, counts)
    spike = reduce_rows(np.maximum, spikes, bounds)

    # A last resort, since it says little about where a fault begins.
    unflagged = np.maximum(spike, reduce_rows(np.maximum, sustained, bounds)) < 1
    rest = ranges(bounds[:-1], counts * unflagged)
    leaning, leans = _leaning(aligned, marks[rest], heights[rest], np.sign(deltas.delta[marks[rest]]))
    sustained[rest[leaning]] = leans

    divergent = np.maximum(spikes, sustained) >= 1
    edge_shifts = marks[shifted[~divergent[shifted]]]
    return Divergences(marks[np.flatnonzero(divergent)], edge_shifts, spike, reduce_rows(np.maximum, sustained, bounds))


def _excused(aligned: Aligned, deltas: Deltas, marks: Array, heights: Array, limits: Array) -> tuple[Array, Array]:
    """The heights less what a token crossing the edge of the kept set can give, and which spikes that explains."""
    if not (jumps := edge_jumps(aligned)).any():
        return heights, np.empty(0, np.int64)
    rows = rows_of(marks, aligned.offsets)
    lowered = heights - jumps.astype(np.float32)[rows] / deltas.floor[marks]
    shifted = np.flatnonzero((heights >= limits) & (lowered < limits))
    # The finer the rounding, the more rarely it moves a token across the edge.
    allowed = _SHIFTS_ALLOWED + SHIFT_RATE * aligned.scale * aligned.lengths
    excused = np.bincount(rows[shifted], minlength=len(allowed)) <= allowed
    return np.where(excused[rows], lowered, heights), shifted


def _leaning(aligned: Aligned, marks: Array, heights: Array, signs: Array) -> tuple[Array, Array]:
    """Which marks lean as their rollout does and are seconded by the next token, and that lean over its limit."""
    rows = rows_of(marks, aligned.offsets)
    totals = np.bincount(rows, signs * np.minimum(heights, _CAP), len(aligned.lengths))
    leans = (totals / np.maximum(_LEAN * aligned.lengths + _LEAN_ERROR * np.sqrt(aligned.lengths), _RUN + _CAP))[rows]
    seconded = (np.diff(marks) == 1) & (np.diff(rows) == 0) & (signs[1:] == signs[:-1])
    leaning = np.flatnonzero(((signs * leans >= 1) & (heights > 1))[:-1] & seconded)
    return leaning, np.abs(leans[leaning])


def _runs(marks: Array, counts: Array, heights: Array) -> Array:
    """The height of the best run that opens at each mark; 0 where none can. `counts` are the marks of each rollout.

    In a faulty pair most tokens are marks, so this multiplies by masks: np.where is several times slower.
    """
    heights = heights.clip(0, _TALLEST)
    gains = np.minimum(heights, _CAP) * (heights > _MARK)
    # Rollouts are set so far apart that no run reaches from one into the next.
    places = marks + np.repeat(np.arange(len(counts)) * (round(_CAP / _DECAY * counts.max()) + _NEAR + 1), counts)
    level = np.cumsum(gains, dtype=np.float64) - _DECAY * places
    # A run ends once it has lost all that it gained, so that noise is not credited with a fault far ahead.
    before = level - gains
    level -= np.cumsum(before <= np.minimum.accumulate(before)) * (_CAP * counts.max())
    best = (np.maximum.accumulate(level[::-1])[::-1] - level).astype(np.float32) + gains
    following, distances = np.zeros_like(heights), np.zeros(len(marks), np.int8)
    gaps = np.minimum(np.diff(places), _NEAR + 1).astype(np.int8)
    for step in range(1, _NEAR + 1):
        distances = distances[:-1] + gaps[step - 1 :]
        np.maximum(following[:-step], heights[step:] * (distances <= _NEAR), out=following[:-step])
    dwarfed = (heights < _CAP) & (following > _DWARFED * heights)
    runs: Array = best * ((heights > 1) & (following > _MARK) & ~dwarfed)
    return runs
