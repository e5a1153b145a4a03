"""Which tokens are divergences, and all else that is decided about a rollout by itself.

Rounding passes the floor now and then, so a long rollout always has a token above it. Such a token is a divergence when
it is far above the floor (a spike), or when the tokens that follow it are high too (a run).
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rolltape.analysis.noise import parameters
from rolltape.analysis.noise.deltas import Deltas, deltas_of, list_heights
from rolltape.analysis.noise.model import Noise
from rolltape.analysis.pairing.alignment import align
from rolltape.analysis.pairing.ragged import counts_in, first_in, reduce_rows, union
from rolltape.traces.columns import Array, offsets_of, ranges

# The severity of a fault that no amount of rounding gives, such as a NaN or another prompt.
CERTAIN = 1e6


@dataclass(frozen=True)
class Rules:
    noise: Noise
    free: bool = False  # the candidate chose its own tokens
    epsilon: float = 0.2


@dataclass(frozen=True)
class Divergences:
    tokens: Array  # sorted flat indices
    # [rollouts]; the worst of each kind over its limit, so 1 or more where a rollout has a divergence.
    spike: Array
    run: Array

    @property
    def severity(self) -> Array:
        worst: Array = np.maximum(self.spike, self.run)
        return worst


@dataclass(frozen=True)
class Located:
    """[rollouts]: how many tokens a finding concerns, and the position of the first."""

    counts: Array
    positions: Array


@dataclass(frozen=True)
class Inspection:
    deltas: Deltas
    heights: Array  # [tokens]; less what the edge of a kept set explains
    divergences: Divergences
    first_divergence: Array  # [rollouts]; -1 for none
    findings: dict[str, Located]  # by code, in order of importance


def inspect(baseline: pa.RecordBatch, candidate: pa.RecordBatch, rules: Rules) -> Inspection:
    """The one path for a whole trace and for one rollout."""
    aligned = align(baseline, candidate)
    deltas = deltas_of(aligned, rules.noise.tail)
    heights, edge_shifts = _without_edge_shifts(deltas)
    found = find_divergences(heights, aligned.offsets)
    divergent = union(found.tokens, deltas.non_finite)

    forked = aligned.tokens_differ & rules.free
    fork = fork_severity(deltas, forked)

    def located(tokens: Array) -> Located:
        return Located(counts_in(tokens, aligned.offsets), first_in(tokens, aligned.offsets))

    findings = {
        "prompt-differs": Located(aligned.prompt_differs, np.zeros_like(aligned.lengths)),
        "tokens-differ": Located(aligned.tokens_differ & ~forked, aligned.lengths),
        "length-differs": Located(aligned.length_differs, aligned.lengths),
        "non-finite": located(deltas.non_finite),
        "fork-shifted": Located(fork >= 1, aligned.lengths),
        "fork": Located(forked & (fork < 1), aligned.lengths),
        "cut-off": Located(aligned.cut_off, aligned.lengths),
        "edge-flip": located(deltas.edge_flips),
        "edge-shift": located(np.setdiff1d(edge_shifts, found.tokens, assume_unique=True)),
        "both-infinite": located(deltas.both_infinite),
        "unknown-logprobs": located(deltas.unknown),
    }

    ends_apart = findings["tokens-differ"].counts | aligned.length_differs
    first = first_in(divergent, aligned.offsets)
    first = np.where((first < 0) & (ends_apart | (fork >= 1)), aligned.lengths, first)
    first[aligned.prompt_differs] = 0

    certain = aligned.prompt_differs | ends_apart | (findings["non-finite"].counts > 0)
    spike = np.where(certain, CERTAIN, np.maximum(found.spike, fork).clip(0, CERTAIN))
    return Inspection(deltas, heights, Divergences(divergent, spike, found.run), first, findings)


@dataclass(frozen=True)
class MarkedTokens:
    """[tokens], as users see them."""

    delta: Array  # NaN or infinite where a side is
    floor: Array
    divergent: Array
    edge_flip: Array


@np.errstate(invalid="ignore", over="ignore")
def marked_tokens(seen: Inspection) -> MarkedTokens:
    deltas = seen.deltas
    divergent, flipped = np.zeros((2, len(deltas.delta)), bool)
    divergent[seen.divergences.tokens] = flipped[deltas.edge_flips] = True
    return MarkedTokens(deltas.candidate - deltas.baseline, deltas.floor, divergent, flipped)


def spike_limits(lengths: Array) -> Array:
    """In floors, for rollouts of these lengths."""
    return parameters.SPIKE * _growth(lengths, parameters.SPIKE_POWER)


def _growth(lengths: Array, power: float) -> Array:
    growth: Array = np.maximum(lengths / parameters.USUAL_LENGTH, 1) ** (1 / power)
    return growth


def find_divergences(heights: Array, offsets: Array) -> Divergences:
    """`heights` are in floors, for rollouts that lie end to end at these offsets."""
    lengths = np.diff(offsets)
    marks = np.flatnonzero(heights > 1)
    bounds = np.searchsorted(marks, offsets)
    rows = np.repeat(np.arange(len(lengths)), np.diff(bounds))
    spikes = heights[marks] / spike_limits(lengths)[rows]

    short, long = _runs(heights, offsets, marks, rows)
    growth = _growth(lengths, parameters.WINDOW_POWER)[rows]
    runs = np.maximum(short, long) / growth

    # A long window may open on a healthy token just before a fault, so its start has to be high too, if any is.
    divergent = (spikes >= 1) | ((runs >= 1) & (short >= parameters.OPENING))
    divergent |= (runs >= 1) & (reduce_rows(np.maximum, divergent, bounds) == 0)[rows]
    return Divergences(marks[divergent], reduce_rows(np.maximum, spikes, bounds), reduce_rows(np.maximum, runs, bounds))


def _runs(heights: Array, offsets: Array, marks: Array, rows: Array) -> list[Array]:
    """For each width, the typical height of the window that each mark opens, over its limit."""
    left = offsets[rows + 1] - marks

    # Only the tokens within reach of a mark are read; in a healthy pair they are few.
    reach = np.minimum(np.diff(marks, append=len(heights)), parameters.LONG_WINDOW)
    starts = offsets_of(reach)[:-1]
    # A mean of logarithms, so that one spike does not make a run.
    totals = np.zeros(reach.sum() + 1)
    np.cumsum(np.log1p(np.minimum(heights[ranges(marks, reach)], CERTAIN)), dtype=np.float64, out=totals[1:])

    runs = []
    for width, limit in parameters.WINDOW_LIMITS.items():
        held = np.minimum(left, width)
        counted = np.maximum(held, parameters.SHORT_WINDOW)
        typical = np.expm1((totals[starts + held] - totals[starts]) / counted)
        # A window that the rollout's end cuts short needs more.
        runs.append(typical * np.sqrt(counted / width) / limit)
    return runs


def _without_edge_shifts(deltas: Deltas) -> tuple[Array, Array]:
    """The heights less what a token crossing the edge of the kept set can give, and the spikes that this explains."""
    aligned, jumps = deltas.aligned, deltas.edge_jumps.astype(np.float32)
    if not jumps.any():
        return deltas.height, np.empty(0, np.int64)

    lowered = np.maximum(deltas.height - aligned.per_token(jumps) / deltas.floor, 0)
    limits = aligned.per_token(spike_limits(aligned.lengths).astype(np.float32))
    shifted = np.flatnonzero((deltas.height >= limits) & (lowered < limits))

    # The finer the rounding, the more rarely it moves a token across the edge. Two in one rollout prove nothing.
    allowed = 2 + parameters.EDGE_SHIFT_RATE * deltas.scale * aligned.lengths
    excused = counts_in(shifted, aligned.offsets) <= allowed
    return np.where(aligned.per_token(excused), lowered, deltas.height), shifted


def fork_severity(deltas: Deltas, forked: Array) -> Array:
    """[rollouts]: where the two sides took other tokens, 1 or more if their distributions differ beyond rounding."""
    severity = np.zeros(len(forked))
    if len(rows := np.flatnonzero(forked)):
        severity[rows] = list_heights(deltas, rows, deltas.aligned.lengths[rows])[0] / parameters.SPIKE
    return severity


def list_divergences(deltas: Deltas, rows: Array) -> tuple[Divergences, Array]:
    """As `find_divergences`, for the top-k lists of these rollouts; and where each first diverges, or -1."""
    lengths = np.zeros_like(deltas.aligned.lengths)
    lengths[rows] = deltas.aligned.lengths[rows]
    offsets = offsets_of(lengths)

    heights = np.zeros(0)
    if lengths.any():
        heights = list_heights(deltas, np.repeat(np.arange(len(lengths)), lengths), ranges(0 * lengths, lengths))[1]
    found = find_divergences(heights, offsets)
    return found, first_in(found.tokens, offsets)
