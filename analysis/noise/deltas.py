"""Each compared token's delta and noise floor, and how far apart the two sides' top-k lists are."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rolltape.analysis.noise import parameters
from rolltape.analysis.noise.model import combined, floor_at, lower_probability
from rolltape.analysis.pairing.alignment import Aligned
from rolltape.analysis.pairing.ragged import rows_of, union, unpack
from rolltape.analysis.pairing.sampling import GREEDY_BELOW, divisor
from rolltape.analysis.pairing.side import UNKNOWN_BITS
from rolltape.traces.columns import Array

# A logprob that is computed as a logit minus a logsumexp can round to just above 0.
_POSITIVE_ABOVE = 1e-3
# Comparing two lists takes time with the square of their length, and later entries hold little probability.
_LONGEST_LIST = 10
# The height of a listed token that the other side rules out.
_RULED_OUT = 100.0


@dataclass(frozen=True)
class Deltas:
    aligned: Aligned
    # [rollouts]
    body: Array  # the healthy mean |delta| of an unlikely token
    scale: Array  # its floor
    logits: Array  # a side reports logits, not logprobs
    edges: Array  # [2, rollouts]; the most probability that a token at the edge of each side's kept set can hold
    # [tokens]
    baseline: Array
    candidate: Array
    delta: Array  # 0 where it is not finite
    size: Array  # |delta|
    probability: Array  # the lower of the two
    floor: Array
    height: Array  # size / floor
    # Sorted flat indices.
    excluded: Array  # not finite on both sides: one of the next four
    unknown: Array
    both_infinite: Array
    edge_flips: Array  # -inf on one side, for a token at the edge of the kept set
    non_finite: Array  # any other NaN or infinity, and positive logprobs

    @property
    def edge_jumps(self) -> Array:
        """[rollouts]: how far renormalising can move a logprob when another token crosses the edge of the kept set."""
        jumps: Array = np.log1p(self.edges.min(axis=0))
        return jumps


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def deltas_of(aligned: Aligned, tail: float) -> Deltas:
    # A side that does not say how it sampled is taken to follow the other.
    divisors, edges = aligned.both("divisor"), aligned.both("edge")
    divisors = np.where(np.isnan(divisors), divisor(aligned.both("temperature")[::-1], None), divisors)
    edges = np.nan_to_num(np.where(np.isnan(edges), edges[::-1], edges))
    body = combined(*aligned.both("body") / divisors).astype(np.float32)
    scale, logits = body * np.float32(tail), aligned.both("logits").max(axis=0) > 0

    baseline, candidate = aligned.values("logprobs", np.float32)
    delta = candidate - baseline
    size = np.abs(delta)
    probability = lower_probability(baseline, candidate)
    excluded = np.empty(0, np.int64) if np.isfinite(size.max(initial=0)) else np.flatnonzero(~np.isfinite(size))
    delta[excluded] = size[excluded] = probability[excluded] = 0
    if logits.any():
        probability *= ~aligned.per_token(logits)
    floor = floor_at(probability, aligned.per_token(scale))
    height = size / floor
    # In float32 a certain token's floor is finer than dumps store logprobs.
    if scale.min(initial=np.inf) * parameters.CERTAIN_SHARE < parameters.EQUAL_NATS:
        height *= size > parameters.EQUAL_NATS

    sides, rows = np.stack([baseline[excluded], candidate[excluded]]), rows_of(excluded, aligned.offsets)
    absent = sides.view(np.uint32) == UNKNOWN_BITS
    broken = ((np.isnan(sides) & ~absent) | np.isposinf(sides)).any(axis=0)
    unknown = absent.any(axis=0) & ~broken
    both = np.isneginf(sides).all(axis=0)

    # The side that gave -inf cuts tokens off, and the other finds the token unlikely enough to be the last.
    edge = edges[np.isneginf(sides[1]).astype(int), rows]
    at_edge = (edge > 0) & ((sides.max(axis=0) <= np.log(edge) + scale[rows]) | logits[rows])
    flipped = at_edge & ~(broken | unknown | both)

    positive = _positive(baseline, candidate)
    positive = positive[~logits[rows_of(positive, aligned.offsets)]]
    return Deltas(
        aligned,
        body,
        scale,
        logits,
        edges,
        baseline,
        candidate,
        delta,
        size,
        probability,
        floor,
        height,
        excluded=excluded,
        unknown=excluded[unknown],
        both_infinite=excluded[both],
        edge_flips=excluded[flipped],
        non_finite=union(excluded[~(unknown | both | flipped)], positive),
    )


def _positive(baseline: Array, candidate: Array) -> Array:
    if all(side.max(initial=0) <= _POSITIVE_ABOVE for side in (baseline, candidate)):
        return np.empty(0, np.int64)
    return np.flatnonzero((baseline > _POSITIVE_ABOVE) | (candidate > _POSITIVE_ABOVE))


@dataclass(frozen=True)
class _Known:
    """[places, 1 + top-k]: the token that a side took, then its top-k, padded with id -1 and NaN."""

    ids: Array
    logprobs: Array


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def list_heights(deltas: Deltas, rows: Array, positions: Array) -> tuple[Array, Array]:
    """How far apart the two distributions are at these places, in floors, over all tokens that either side lists.

    Gives the tallest height, and the height to expect had another of the tokens been sampled.
    """
    aligned = deltas.aligned
    baseline, candidate = (_known(side, rows, positions) for side in aligned.sides)
    greedy = aligned.both("temperature").max(axis=0)[rows] < GREEDY_BELOW
    jump, truncates = deltas.edge_jumps[rows, None], deltas.edges.max(axis=0)[rows, None] > 0

    tallest, expected = np.zeros((2, len(rows)))
    for own, other in [(baseline, candidate), (candidate, baseline)]:
        at_most, exact = _under(other, own, greedy)
        gap = np.where(exact, np.abs(own.logprobs - at_most), own.logprobs - at_most) - jump
        # A token that is missing from the other's kept set may have been at its edge.
        at_edge = np.where(deltas.logits[rows, None], 0, np.exp(own.logprobs)) - 2 * np.expm1(jump)
        gap = np.where(np.isneginf(at_most), np.where(truncates, at_edge, np.inf), gap)

        probability = lower_probability(own.logprobs, at_most) * ~deltas.logits[rows, None]
        heights = np.nan_to_num(gap / floor_at(probability, deltas.scale[rows, None])).clip(0, _RULED_OUT)
        heights *= np.isfinite(own.logprobs) & (gap > parameters.EQUAL_NATS)
        tallest = np.maximum(tallest, heights.max(axis=1))

        weights = np.nan_to_num(np.exp(own.logprobs - np.fmax.reduce(own.logprobs, axis=1)[:, None]))[:, 1:]
        expected = np.fmax(expected, (weights * heights[:, 1:]).sum(axis=1) / weights.sum(axis=1))
    return tallest, expected


def _known(side: pa.RecordBatch, rows: Array, positions: Array) -> _Known:
    top_k = side["top_k"].to_numpy()[rows, None]
    columns = np.arange(min(top_k.max(initial=0), _LONGEST_LIST))
    held = columns < top_k

    def table(taken: str, top: str, dtype: type, padding: float) -> Array:
        values, offsets = unpack(side[taken], dtype)
        tops, top_offsets = unpack(side[top], dtype)
        known: Array = np.full((len(rows), 1 + len(columns)), padding, dtype)
        known[:, 0] = values[offsets[rows] + positions]
        known[:, 1:][held] = tops[(top_offsets[rows, None] + positions[:, None] * top_k + columns)[held]]
        return known

    ids, logprobs = table("token_ids", "top_ids", np.int32, -1), table("logprobs", "top_logprobs", np.float32, np.nan)
    return _Known(ids, np.where(ids < 0, np.float32(np.nan), logprobs))


def _under(side: _Known, asked: _Known, greedy: Array) -> tuple[Array, Array]:
    """The side's logprob for each id asked, and whether that is exact or only an upper bound."""
    same = asked.ids[:, :, None] == side.ids[:, None, :]
    exact = same.any(axis=2)
    # Of an id that is listed twice, the nearer entry counts.
    apart = np.nan_to_num(np.abs(asked.logprobs[:, :, None] - side.logprobs[:, None, :]))
    found = np.take_along_axis(side.logprobs, np.where(same, apart, np.inf).argmin(axis=2), axis=1)

    # An unlisted token is below the top-k, below a greedy choice, and within what the token taken leaves over.
    # Servers list the token taken whatever its rank, so that entry bounds nothing.
    taken = side.logprobs[:, 0].astype(np.float64)
    bound = np.fmin.reduce(side.logprobs, axis=1, initial=np.inf, where=side.ids != side.ids[:, :1])
    bound = np.fmin(bound, np.where(greedy, taken, np.inf))
    bound = np.fmin(bound, np.where(taken <= 0, np.log(1e-6 - np.expm1(np.minimum(taken, 0))), np.inf))
    return np.where(exact, found, bound[:, None]), exact
