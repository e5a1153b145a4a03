"""The sums that every metric is made of, for each stretch of a rollout under one weight version."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rolltape.analysis.inspection import Inspection
from rolltape.analysis.pairing.ragged import counts_in, heads, reduce_rows, unpack
from rolltape.traces.columns import Array, offsets_of

NO_VERSION = np.iinfo(np.int32).min
# One token counts for at most this many floors in a test for bias or spread.
_CLIP_FLOORS = 1.0
_VERL_CLAMP = 20.0
# The epsilon_high of PipelineRL's base configuration. Its default loss, `reinforce`, caps the ratio at 1 plus this.
_PIPELINERL_EPSILON = 0.02


@dataclass(frozen=True)
class Spans:
    offsets: Array  # [spans + 1] into the tokens
    rows: Array  # [spans]
    versions: Array  # [spans]
    firsts: Array  # [rollouts + 1] into the spans; every rollout has at least one


def spans_of(side: pa.RecordBatch, lengths: Array) -> Spans:
    """The side's weight-version spans over the first `lengths` tokens of each rollout."""
    counts = np.maximum(np.diff(unpack(side["versions"], np.int32)[1]), 1)
    rows, firsts, offsets = np.repeat(np.arange(len(side)), counts), offsets_of(counts), offsets_of(lengths)
    starts = np.clip(heads(side["version_starts"], counts, np.int32), 0, lengths[rows])
    starts[firsts[:-1]] = 0
    bounds = np.maximum.accumulate(np.append(offsets[rows] + starts, offsets[-1]))
    return Spans(bounds, rows, heads(side["versions"], counts, np.int32, NO_VERSION), firsts)


def versioned_side(baseline: pa.RecordBatch, candidate: pa.RecordBatch) -> pa.RecordBatch:
    """The baseline's weight versions count, unless it has none."""
    return baseline if len(unpack(baseline["versions"], np.int32)[0]) else candidate


@np.errstate(over="ignore", invalid="ignore")
def span_sums(seen: Inspection, spans: Spans, epsilon: float) -> dict[str, Array]:
    """Over the tokens that are finite on both sides; the others have a delta of 0, which adds nothing."""
    delta, size, probability = seen.deltas.delta, seen.deltas.size, seen.deltas.probability

    def total(values: Array) -> Array:
        return reduce_rows(np.add, values, spans.offsets)

    def count(chosen: Array) -> Array:
        return counts_in(np.flatnonzero(chosen), spans.offsets)

    sums = {"compared": np.diff(spans.offsets), "delta": total(delta), "size": total(size)}
    sums["tokens"] = sums["compared"] - counts_in(seen.deltas.excluded, spans.offsets)
    largest = float(size.max(initial=0))
    k3, reverse = _k3_both_ways(delta, largest, sums["size"].sum() / max(len(size), 1))
    sums |= {"k3": total(k3), "reverse_k3": total(reverse)}
    growth = np.maximum(k3, reverse, out=reverse)
    excess = np.add(k3, delta, out=k3)  # ratio - 1
    capped = np.minimum(excess, _PIPELINERL_EPSILON)
    sums |= {"capped": total(capped), "capped_squared": total(np.square(capped, out=capped))}
    sums["over_cap"] = count(delta > math.log1p(_PIPELINERL_EPSILON))
    sums["squared"] = sums["clamped_squared"] = total(np.square(excess, out=excess)) + 2 * (sums["k3"] + sums["delta"])
    if largest > _VERL_CLAMP:
        sums["clamped_squared"] = total(np.expm1(2 * np.clip(delta, -_VERL_CLAMP, _VERL_CLAMP), dtype=np.float64))
    growth += size  # exp|delta| - 1
    sums["growth"] = total(growth)
    sums["probability_gap"] = total(_probability_gaps(seen, growth, largest))
    sums["above"], sums["below"] = count(delta > math.log1p(epsilon)), count(delta < math.log1p(-epsilon))

    clipped = delta / seen.deltas.floor
    np.clip(clipped, -_CLIP_FLOORS, _CLIP_FLOORS, out=clipped)
    sums["spread"], sums["shift"] = total(np.abs(clipped)), total(clipped)
    sums["tilt"] = 2 * total(np.multiply(clipped, probability, out=clipped)) - sums["shift"]

    if all(len(unpack(side["likeliest_ids"], np.int32)[0]) for side in seen.aligned.sides):
        one, other = seen.aligned.values("likeliest_ids", np.int32, -1)
        unranked = (one < 0) | (other < 0)
        sums["ranked"] = sums["compared"] - count(unranked)
        sums["same_top"] = sums["ranked"] - count((one != other) & ~unranked)
    return sums


def _k3_both_ways(delta: Array, largest: float, mean: float) -> tuple[Array, Array]:
    """exp(d) - d - 1 of delta and of -delta, in float32 wherever that neither cancels nor overflows."""
    if largest < 0.02:
        square = delta * delta
        even, odd = square * (1 / 2 + square / 24), square * delta / 6
        return even + odd, even - odd
    if largest > _VERL_CLAMP or mean < 3e-3:
        wide = delta.astype(np.float64)
        return np.expm1(wide) - wide, np.expm1(-wide) + wide
    ratio = np.exp(delta)
    inverse = 1 / ratio
    ratio -= 1
    ratio -= delta
    inverse -= 1
    inverse += delta
    return ratio, inverse


def _probability_gaps(seen: Inspection, growth: Array, largest: float) -> Array:
    if largest <= _VERL_CLAMP:
        return np.multiply(growth, seen.deltas.probability, out=growth)
    gaps: Array = np.abs(np.exp(seen.deltas.candidate) - np.exp(seen.deltas.baseline))
    gaps[seen.deltas.excluded] = 0
    return gaps


@np.errstate(over="ignore", invalid="ignore")
def rollout_sums(seen: Inspection, totals: dict[str, Array], epsilon: float) -> dict[str, Array]:
    """Figures that are averaged within each rollout first. `totals` are the span sums of whole rollouts."""
    tokens = np.maximum(totals["tokens"], 1)
    scored, mean_delta = totals["tokens"] > 0, totals["delta"] / tokens
    sums = {
        "rollouts": scored,
        "rollout_k3": totals["k3"] / tokens,
        "rollout_delta": mean_delta,
        "rollout_capped": totals["capped"] / tokens,
        "rollout_over_cap": totals["over_cap"] / tokens,
        "rollout_above": totals["above"] / tokens,
        "rollout_below": totals["below"] / tokens,
        "rollout_clipped": (mean_delta > np.log1p(epsilon)) | (mean_delta < np.log1p(-epsilon)),
    }
    for name, side in zip(("baseline", "candidate"), seen.aligned.sides, strict=True):
        entropies, offsets = unpack(side["entropies"], np.float32)
        means = {
            "reward": side["reward"].to_numpy(zero_copy_only=False),
            "entropy": reduce_rows(np.add, entropies, offsets) / np.diff(offsets),
        }
        for figure, values in means.items():
            if (known := np.isfinite(values)).any():
                sums[f"{name}_{figure}"], sums[f"{name}_{figure}_count"] = np.where(known, values, 0), known
    return sums
