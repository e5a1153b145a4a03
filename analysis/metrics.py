"""The figures that trainers log, under their names and with their averaging. docs/metrics.md lists them."""

import math
from collections import defaultdict

import numpy as np

from rolltape.analysis.tally import BUCKETS
from rolltape.traces.columns import Array

Figures = dict[str, float]
Intervals = dict[str, list[float]]

# Other frameworks' names for a figure that is already there.
ALIASES = {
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
_RESAMPLES = 200
_GROUPS_AT_ONCE = 256


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def _formulas(given: dict[str, Array]) -> dict[str, Array]:
    """NaN where a figure has nothing to be computed from."""
    sums = defaultdict(lambda: np.zeros_like(given["tokens"]), given)
    tokens, rollouts = sums["tokens"], sums["rollouts"]
    mean_ratio = 1 + (sums["k3"] + sums["delta"]) / tokens
    capped_ratio = 1 + sums["capped"] / tokens
    return {
        "mean_abs_diff": sums["size"] / tokens,
        "mean_delta": sums["delta"] / tokens,
        "k3_kl": sums["k3"] / tokens,
        "mult_prob_error": 1 + sums["growth"] / tokens,
        "policy_kl_error": sums["reverse_k3"] / tokens,
        "kl": 0 - sums["delta"] / tokens,
        "chi2_token": sums["clamped_squared"] / tokens,
        "rollout_probs_diff_mean": sums["probability_gap"] / tokens,
        "ess": capped_ratio**2 / (2 * capped_ratio - 1 + sums["capped_squared"] / tokens),
        "ess_unclamped": mean_ratio**2 / (1 + sums["squared"] / tokens),
        "kl_new_old": sums["rollout_k3"] / rollouts,
        "ratio_new_old": 1 + sums["rollout_capped"] / rollouts,
        "ratio_unclamped": 1 + (sums["rollout_k3"] + sums["rollout_delta"]) / rollouts,
        "clamp_log_ratio_new_old_indicator": sums["rollout_over_cap"] / rollouts,
        "clip_rate_ppo": (sums["rollout_above"] + sums["rollout_below"]) / rollouts,
        "clip_rate_reinforce": sums["rollout_above"] / rollouts,
        "clip_rate_gspo": sums["rollout_clipped"] / rollouts,
        "clip_rate_tokens": (sums["above"] + sums["below"]) / tokens,
        "top1_agreement": sums["same_top"] / sums["ranked"],
        "baseline_entropy": sums["baseline_entropy"] / sums["baseline_entropy_count"],
        "candidate_entropy": sums["candidate_entropy"] / sums["candidate_entropy_count"],
        "reward": sums["baseline_reward"] / sums["baseline_reward_count"],
        "candidate_reward": sums["candidate_reward"] / sums["candidate_reward_count"],
        "noise": sums["spread"] / tokens,
    }


def metric_names() -> list[str]:
    return [*_formulas({"tokens": np.ones(1)}), "max_abs_diff", *_PERCENTILES, *ALIASES]


def metrics_of(cells: dict[str, Array], largest: list[float], sizes: list[Array]) -> list[tuple[Figures, Intervals]]:
    """For each group, from its sums [groups, BUCKETS], its largest |delta| and a sample of its |delta|."""
    values = {name: row.tolist() for name, row in _formulas({n: c.sum(axis=1) for n, c in cells.items()}).items()}
    bounds = _bounds(cells)
    resampled = ((cells["tokens"] > 0).sum(axis=1) > 1).tolist()
    results = []
    for group, sample in enumerate(sizes):
        figures = {name: row[group] for name, row in values.items() if not math.isnan(row[group])}
        intervals = {name: bounds[name][group] for name in figures if resampled[group]}
        figures["max_abs_diff"] = largest[group] if "mean_abs_diff" in figures else math.nan
        figures |= {name: math.nan for name in _ALWAYS if name not in figures}
        if len(sample):
            figures |= zip(_PERCENTILES, np.percentile(sample, list(_PERCENTILES.values())).tolist(), strict=True)
        figures |= {alias: figures[name] for alias, name in ALIASES.items() if name in figures}
        intervals |= {alias: intervals[name] for alias, name in ALIASES.items() if name in intervals}
        results.append((figures, intervals))
    return results


def _bounds(cells: dict[str, Array]) -> dict[str, list[list[float]]]:
    """95% intervals by the Bayesian bootstrap, whose weights are never 0, so that small groups need no special case."""
    weights = np.random.default_rng(0).exponential(size=(BUCKETS, _RESAMPLES))
    tail = _RESAMPLES // 40
    bounds: dict[str, list[list[float]]] = defaultdict(list)
    for start in range(0, len(cells["tokens"]), _GROUPS_AT_ONCE):
        with np.errstate(invalid="ignore", over="ignore"):
            # Not `@`: BLAS would start a pool of threads for these small products.
            sums = {
                name: np.einsum("gb,br->gr", cell[start : start + _GROUPS_AT_ONCE], weights)
                for name, cell in cells.items()
            }
        for name, values in _formulas(sums).items():
            bounds[name] += np.sort(values, axis=1)[:, [tail - 1, -tail]].tolist()
    return bounds
