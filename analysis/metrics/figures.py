"""The figures that trainers log, under their names and with their averaging, and the series that plots draw.

docs/metrics.md lists them.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from rolltape.analysis.metrics.sums import RolloutSums, TokenSums
from rolltape.analysis.summary import Figures, Histogram, Intervals, PositionFigures
from rolltape.traces.columns import Array

# Whole rollouts are dealt into this many buckets, which the intervals resample.
BUCKETS = 64
_RESAMPLES = 200
_GROUPS_AT_ONCE = 256

# Other frameworks' names for a figure that is already there.
_ALIASES = {
    "token_mult_prob_error": "mult_prob_error",
    "gen_kl_error": "k3_kl",
    "mismatch_kl": "k3_kl",
    "sampling_logp_difference_mean": "mean_abs_diff",
    "sampling_logp_difference_max": "max_abs_diff",
    "clip_rate_grpo": "clip_rate_ppo",
}
_PERCENTILES = {"abs_diff_p50": 50, "abs_diff_p90": 90, "abs_diff_p99": 99, "abs_diff_p999": 99.9}
# Present even when no token is finite on both sides.
_ALWAYS = ["mean_abs_diff", "mean_delta", "k3_kl", "mult_prob_error"]

# A float's sign and exponent: one bin for each power of two.
OCTAVES = 512
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_OCTAVES_SHOWN = 14
_POSITION_BINS = 48


@dataclass(frozen=True)
class Sums:
    of_tokens: TokenSums
    of_rollouts: RolloutSums

    def map(self, function: Callable[[Array], Array]) -> Self:
        return type(self)(self.of_tokens.map(function), self.of_rollouts.map(function))

    def arrays(self) -> list[Array]:
        return [*vars(self.of_tokens).values(), *vars(self.of_rollouts).values()]

    @classmethod
    def zeros(cls, groups: int) -> Self:
        def blank(kind: type) -> list[Array]:
            return [np.zeros((groups, BUCKETS)) for _ in fields(kind)]

        return cls(TokenSums(*blank(TokenSums)), RolloutSums(*blank(RolloutSums)))


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def _formulas(given: Sums) -> dict[str, Array]:
    """NaN where a figure has nothing to be computed from."""
    sums, means = given.of_tokens, given.of_rollouts
    tokens, rollouts = sums.tokens, means.rollouts
    mean_ratio = 1 + (sums.k3 + sums.delta) / tokens
    capped_ratio = 1 + sums.capped / tokens

    return {
        "mean_abs_diff": sums.size / tokens,
        "mean_delta": sums.delta / tokens,
        "k3_kl": sums.k3 / tokens,
        "mult_prob_error": 1 + sums.growth / tokens,
        "policy_kl_error": sums.reverse_k3 / tokens,
        "kl": 0 - sums.delta / tokens,
        "chi2_token": sums.clamped_squared / tokens,
        "rollout_probs_diff_mean": sums.probability_gap / tokens,
        "ess": capped_ratio**2 / (2 * capped_ratio - 1 + sums.capped_squared / tokens),
        "ess_unclamped": mean_ratio**2 / (1 + sums.squared / tokens),
        "kl_new_old": means.k3 / rollouts,
        "ratio_new_old": 1 + means.capped / rollouts,
        "ratio_unclamped": 1 + (means.k3 + means.delta) / rollouts,
        "clamp_log_ratio_new_old_indicator": means.over_cap / rollouts,
        "clip_rate_ppo": (means.above + means.below) / rollouts,
        "clip_rate_reinforce": means.above / rollouts,
        "clip_rate_gspo": means.clipped / rollouts,
        "clip_rate_tokens": (sums.above + sums.below) / tokens,
        "top1_agreement": sums.same_top / sums.ranked,
        "baseline_entropy": means.baseline_entropy / means.baseline_entropies,
        "candidate_entropy": means.candidate_entropy / means.candidate_entropies,
        "reward": means.reward / means.rewards,
        "candidate_reward": means.candidate_reward / means.candidate_rewards,
        "noise": sums.height / tokens,
    }


def metric_names() -> list[str]:
    return [*_formulas(Sums.zeros(1)), "max_abs_diff", *_PERCENTILES, *_ALIASES]


def metrics_of(cells: Sums, largest: list[float], sizes: list[Array]) -> list[tuple[Figures, Intervals]]:
    """For each group, from its sums [groups, BUCKETS], its largest |delta| and a sample of its |delta|."""
    values = {name: row.tolist() for name, row in _formulas(cells.map(lambda cell: cell.sum(axis=1))).items()}
    bounds = _bounds(cells)
    resampled = ((cells.of_tokens.tokens > 0).sum(axis=1) > 1).tolist()

    results = []
    for group, sample in enumerate(sizes):
        figures = {name: row[group] for name, row in values.items() if not math.isnan(row[group])}
        intervals = {name: bounds[name][group] for name in figures if resampled[group]}

        figures["max_abs_diff"] = largest[group] if "mean_abs_diff" in figures else math.nan
        figures |= {name: math.nan for name in _ALWAYS if name not in figures}
        if len(sample):
            figures |= zip(_PERCENTILES, np.percentile(sample, list(_PERCENTILES.values())).tolist(), strict=True)

        figures |= {alias: figures[name] for alias, name in _ALIASES.items() if name in figures}
        intervals |= {alias: intervals[name] for alias, name in _ALIASES.items() if name in intervals}
        results.append((figures, intervals))
    return results


@np.errstate(invalid="ignore", over="ignore")
def _bounds(cells: Sums) -> dict[str, list[list[float]]]:
    """95% intervals by the Bayesian bootstrap, whose weights are never 0, so that small groups need no special case."""
    weights = np.random.default_rng(0).exponential(size=(BUCKETS, _RESAMPLES))
    tail = _RESAMPLES // 40

    def resampled(start: int) -> Sums:
        # Not `@`: BLAS would start a pool of threads for these small products.
        return cells.map(lambda cell: np.einsum("gb,br->gr", cell[start : start + _GROUPS_AT_ONCE], weights))

    bounds: dict[str, list[list[float]]] = defaultdict(list)
    for start in range(0, len(cells.of_tokens.tokens), _GROUPS_AT_ONCE):
        for name, values in _formulas(resampled(start)).items():
            bounds[name] += np.sort(values, axis=1)[:, [tail - 1, -tail]].tolist()
    return bounds


def octaves_of(delta: Array) -> Array:
    return np.bincount(delta.view(np.uint32) >> _MANTISSA_BITS, minlength=OCTAVES)


def histogram(octaves: Array) -> Histogram:
    """Signed deltas in bins that double in width; the middle one holds all that are too small to show."""
    positive, negative = octaves[: OCTAVES // 2], octaves[OCTAVES // 2 :]
    used = np.flatnonzero((positive + negative)[1:]) + 1
    end = int(used[-1]) + 1 if len(used) else _EXPONENT_BIAS
    start = max(end - _OCTAVES_SHOWN, 1)

    edges = 2.0 ** (np.arange(start, end + 1) - _EXPONENT_BIAS)
    middle = positive[:start].sum() + negative[:start].sum()
    counts = np.concatenate([negative[start:end][::-1], [middle], positive[start:end]])
    return {"edges": np.concatenate([-edges[::-1], edges]).tolist(), "counts": counts.tolist()}


def by_position(positions: Array, delta: Array, lengths: Array) -> list[PositionFigures]:
    """Means over some sampled tokens, in equal bins of position. `tokens` counts all tokens in the bin."""
    longest = int(lengths.max())
    width = -(-longest // _POSITION_BINS)
    reaching = np.cumsum(np.bincount(lengths)[::-1])[::-1][1:]
    tokens = np.add.reduceat(reaching, np.arange(0, longest, width))

    counts, deltas, sizes = (np.bincount(positions // width, values) for values in (None, delta, np.abs(delta)))
    return [
        {
            "start": index * width,
            "end": min((index + 1) * width, longest),
            "tokens": int(tokens[index]),
            "mean_delta": float(deltas[index] / counts[index]),
            "mean_abs_diff": float(sizes[index] / counts[index]),
        }
        for index in np.flatnonzero(counts).tolist()
    ]
