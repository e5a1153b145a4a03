"""Each compared token's delta and noise floor, and what became of the tokens that have no finite delta."""

from dataclasses import dataclass

import numpy as np

from rolltape.analysis.noise.model import floor_at, lower_probability
from rolltape.analysis.pairing.alignment import Aligned
from rolltape.analysis.pairing.ragged import rows_of, union
from rolltape.analysis.pairing.side import UNKNOWN_BITS
from rolltape.traces.columns import Array

# A logprob that is computed as a logit minus a logsumexp can round to just above 0.
_POSITIVE_ABOVE = 1e-3


@dataclass(frozen=True)
class Deltas:
    baseline: Array  # [tokens]
    candidate: Array  # [tokens]
    delta: Array  # [tokens]; 0 where it is not finite
    size: Array  # [tokens]; |delta|
    probability: Array  # [tokens]; the lower of the two
    floor: Array  # [tokens]
    # Sorted flat indices.
    excluded: Array  # not finite on both sides: one of the next four
    unknown: Array
    both_infinite: Array
    edge_flips: Array  # -inf on one side, for a token at the edge of the kept set
    non_finite: Array  # any other NaN or infinity, and positive logprobs


def deltas_of(aligned: Aligned) -> Deltas:
    baseline, candidate = aligned.values("logprobs", np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        delta = candidate - baseline
    size = np.abs(delta)
    probability = lower_probability(baseline, candidate)
    excluded = np.empty(0, np.int64) if np.isfinite(size.max(initial=0)) else np.flatnonzero(~np.isfinite(size))
    delta[excluded] = size[excluded] = probability[excluded] = 0
    if aligned.logits.any():
        probability *= ~aligned.per_token(aligned.logits)
    floor = floor_at(probability, aligned.per_token(aligned.scale))

    sides = np.stack([baseline[excluded], candidate[excluded]])
    absent = sides.view(np.uint32) == UNKNOWN_BITS
    broken = ((np.isnan(sides) & ~absent) | np.isposinf(sides)).any(axis=0)
    unknown = absent.any(axis=0) & ~broken
    both = np.isneginf(sides).all(axis=0)
    flipped = ~(broken | unknown | both) & _at_edge(aligned, sides, rows_of(excluded, aligned.offsets))
    non_finite = union(excluded[~(unknown | both | flipped)], _positive(aligned, baseline, candidate))
    kinds = excluded[unknown], excluded[both], excluded[flipped], non_finite
    return Deltas(baseline, candidate, delta, size, probability, floor, excluded, *kinds)


def edge_jumps(aligned: Aligned) -> Array:
    """[rollouts]: how far renormalising can move a logprob when another token crosses the edge of the kept set."""
    jumps: Array = np.log1p(edges_of(aligned).min(axis=0))
    return jumps


def edges_of(aligned: Aligned) -> Array:
    """[2, rollouts]: each side's edge. A side that does not say how it sampled is taken to follow the other."""
    edges = np.stack([side["edge"].to_numpy() for side in aligned.sides])
    return np.nan_to_num(np.where(np.isnan(edges), edges[::-1], edges))


def _at_edge(aligned: Aligned, sides: Array, rows: Array) -> Array:
    """Whether the side that gave -inf cuts tokens off, and the other finds the token unlikely enough to be the last."""
    edge = edges_of(aligned)[np.isneginf(sides[1]).astype(int), rows]
    with np.errstate(divide="ignore", invalid="ignore"):
        unlikely = sides.max(axis=0) <= np.log(edge) + aligned.scale[rows]
    at_edge: Array = (edge > 0) & (unlikely | aligned.logits[rows])
    return at_edge


def _positive(aligned: Aligned, baseline: Array, candidate: Array) -> Array:
    if all(side.max(initial=0) <= _POSITIVE_ABOVE for side in (baseline, candidate)):
        return np.empty(0, np.int64)
    found = np.flatnonzero((baseline > _POSITIVE_ABOVE) | (candidate > _POSITIVE_ABOVE))
    positive: Array = found[~aligned.logits[rows_of(found, aligned.offsets)]]
    return positive
