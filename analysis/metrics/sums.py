"""The sums that every metric is made of. A new metric adds its sum here, and its formula in figures.py."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rolltape.analysis.noise.deltas import Deltas
from rolltape.analysis.pairing.alignment import Spans
from rolltape.analysis.pairing.ragged import Columns, counts_in, reduce_rows, unpack
from rolltape.traces.columns import Array

_VERL_CLAMP = 20.0
# The epsilon_high of PipelineRL's base configuration. Its default loss, `reinforce`, caps the ratio at 1 plus this.
_PIPELINERL_EPSILON = 0.02


@dataclass(frozen=True)
class TokenSums(Columns):
    """Over the tokens that are finite on both sides. d is a delta, and the ratio is exp(d)."""

    spans: Array  # stretches of a rollout under one weight version that have such a token
    compared: Array  # tokens whose logprob both sides know, finite or not
    tokens: Array
    delta: Array
    size: Array  # |d|
    height: Array  # |d| in floors, 1 at most
    k3: Array
    reverse_k3: Array  # of -d
    growth: Array  # exp|d| - 1
    squared: Array  # ratio ** 2 - 1
    clamped_squared: Array  # the same under verl's clamp
    capped: Array  # ratio - 1 under PipelineRL's cap
    capped_squared: Array
    probability_gap: Array
    # Counts.
    over_cap: Array
    above: Array  # the clip range
    below: Array
    ranked: Array  # both sides list the likeliest token
    same_top: Array


@dataclass(frozen=True)
class RolloutSums(Columns):
    """Of figures that are averaged within each rollout first."""

    rollouts: Array
    k3: Array
    delta: Array
    capped: Array
    over_cap: Array
    above: Array
    below: Array
    clipped: Array  # its mean ratio is outside the clip range
    # Each with the number of rollouts that have one.
    reward: Array
    rewards: Array
    candidate_reward: Array
    candidate_rewards: Array
    baseline_entropy: Array
    baseline_entropies: Array
    candidate_entropy: Array
    candidate_entropies: Array


@np.errstate(over="ignore", invalid="ignore")
def token_sums(deltas: Deltas, spans: Spans, epsilon: float) -> TokenSums:
    """For each span. A token that is not finite has a delta of 0, which adds nothing."""
    delta, size, total = deltas.delta, deltas.size, spans.total

    def count(chosen: Array) -> Array:
        return counts_in(np.flatnonzero(chosen), spans.offsets)

    held = np.diff(spans.offsets)
    tokens = held - counts_in(deltas.excluded, spans.offsets)
    deltas_sum, sizes_sum = total(delta), total(size)
    largest = float(size.max(initial=0))

    # Each array is reused once it has been summed, which keeps the work in the processor's cache.
    excess, inverse = _excess_both_ways(delta, largest, sizes_sum.sum() / max(len(size), 1))
    excess_sum, inverse_sum = total(excess), total(inverse)
    exact_sum = deltas_sum if excess.dtype == delta.dtype else total(delta.astype(excess.dtype))
    growth = np.maximum(excess, inverse, out=inverse)
    capped = np.minimum(excess, _PIPELINERL_EPSILON)

    squared = clamped_squared = total(np.square(excess, out=excess)) + 2 * excess_sum
    if largest > _VERL_CLAMP:
        clamped_squared = total(np.expm1(2 * np.clip(delta, -_VERL_CLAMP, _VERL_CLAMP), dtype=np.float64))

    ranked = same_top = 0 * held
    if all(len(unpack(side["likeliest_ids"], np.int32)[0]) for side in deltas.aligned.sides):
        one, other = deltas.aligned.values("likeliest_ids", np.int32, -1)
        unranked = (one < 0) | (other < 0)
        ranked = held - count(unranked)
        same_top = ranked - count((one != other) & ~unranked)

    return TokenSums(
        spans=tokens > 0,
        compared=held - counts_in(deltas.unknown, spans.offsets),
        tokens=tokens,
        delta=deltas_sum,
        size=sizes_sum,
        height=total(np.minimum(deltas.height, 1, out=excess)),
        k3=excess_sum - exact_sum,
        reverse_k3=inverse_sum + exact_sum,
        growth=total(growth),
        squared=squared,
        clamped_squared=clamped_squared,
        capped=total(capped),
        capped_squared=total(np.square(capped, out=capped)),
        probability_gap=total(_probability_gaps(deltas, growth, largest)),
        over_cap=count(delta > math.log1p(_PIPELINERL_EPSILON)),
        above=count(delta > math.log1p(epsilon)),
        below=count(delta < math.log1p(-epsilon)),
        ranked=ranked,
        same_top=same_top,
    )


def _excess_both_ways(delta: Array, largest: float, mean: float) -> tuple[Array, Array]:
    """exp(d) - 1 and exp(-d) - 1, in float32 wherever k3 then neither cancels nor overflows."""
    if largest > _VERL_CLAMP or mean < 0.01:
        wide = delta.astype(np.float64)
        return np.expm1(wide), np.expm1(-wide)

    ratio = np.exp(delta)
    inverse = 1 / ratio
    ratio -= 1
    inverse -= 1
    return ratio, inverse


def _probability_gaps(deltas: Deltas, growth: Array, largest: float) -> Array:
    if largest <= _VERL_CLAMP:
        return np.multiply(growth, deltas.probability, out=growth)

    gaps: Array = np.abs(np.exp(deltas.candidate) - np.exp(deltas.baseline))
    gaps[deltas.excluded] = 0
    return gaps


@np.errstate(over="ignore", invalid="ignore")
def rollout_sums(totals: TokenSums, sides: tuple[pa.RecordBatch, pa.RecordBatch], epsilon: float) -> RolloutSums:
    """For each rollout, from the sums over all its tokens."""
    tokens = np.maximum(totals.tokens, 1)
    mean_delta = totals.delta / tokens
    rewards = [side["reward"].to_numpy(zero_copy_only=False) for side in sides]
    entropies = [unpack(side["entropies"], np.float32) for side in sides]
    entropy_means = [reduce_rows(np.add, values, offsets) / np.diff(offsets) for values, offsets in entropies]

    return RolloutSums(
        totals.tokens > 0,
        totals.k3 / tokens,
        mean_delta,
        totals.capped / tokens,
        totals.over_cap / tokens,
        totals.above / tokens,
        totals.below / tokens,
        (mean_delta > np.log1p(epsilon)) | (mean_delta < np.log1p(-epsilon)),
        *(part for values in rewards + entropy_means for part in _where_known(values)),
    )


def _where_known(values: Array) -> tuple[Array, Array]:
    known = np.isfinite(values)
    return np.where(known, values, 0), known
