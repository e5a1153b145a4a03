"""Each metric against its definition, written out slowly in float64."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltape.analysis.metrics.figures import metric_names
from tests.analysis.made import compared, healthy
from tests.support import make_rollout


def k3(delta):
    return np.expm1(delta) - delta


def capped(delta):
    """The ratio as PipelineRL's default loss leaves it."""
    return np.minimum(np.exp(delta), 1.02)


def defined(baseline, candidate, epsilon):
    pairs = [np.array([one.logprobs, other.logprobs], float) for one, other in zip(baseline, candidate, strict=True)]
    pairs = [pair[:, np.isfinite(pair).all(axis=0)] for pair in pairs]
    deltas = [pair[1] - pair[0] for pair in pairs if pair.size]
    delta, probabilities = np.concatenate(deltas), np.exp(np.concatenate(pairs, axis=1))
    ratio = np.exp(delta)

    def by_rollout(figure):
        return np.mean([np.mean(figure(delta)) for delta in deltas])

    def clipped(ratio):
        return (ratio < 1 - epsilon) | (ratio > 1 + epsilon)

    return {
        "mean_abs_diff": np.abs(delta).mean(),
        "max_abs_diff": np.abs(delta).max(),
        "abs_diff_p90": np.percentile(np.abs(delta), 90),
        "k3_kl": k3(delta).mean(),
        "policy_kl_error": k3(-delta).mean(),
        "mult_prob_error": np.exp(np.abs(delta)).mean(),
        "kl": -delta.mean(),
        "chi2_token": np.expm1(2 * np.clip(delta, -20, 20)).mean(),
        "rollout_probs_diff_mean": np.abs(probabilities[0] - probabilities[1]).mean(),
        "ess": capped(delta).sum() ** 2 / len(delta) / (capped(delta) ** 2).sum(),
        "ess_unclamped": ratio.sum() ** 2 / len(ratio) / (ratio**2).sum(),
        "kl_new_old": by_rollout(k3),
        "ratio_new_old": by_rollout(capped),
        "ratio_unclamped": by_rollout(np.exp),
        "clamp_log_ratio_new_old_indicator": by_rollout(lambda delta: np.exp(delta) > 1.02),
        "clip_rate_ppo": by_rollout(lambda delta: clipped(np.exp(delta))),
        "clip_rate_reinforce": by_rollout(lambda delta: np.exp(delta) > 1 + epsilon),
        "clip_rate_gspo": by_rollout(lambda delta: clipped(np.exp(delta.mean()))),
        "clip_rate_tokens": clipped(ratio).mean(),
    }


@given(
    lengths=st.lists(st.integers(0, 60), max_size=6),
    size=st.sampled_from([1e-5, 1e-3, 0.03, 0.5, 30]),
    epsilon=st.sampled_from([0.02, 0.2]),
    holes=st.booleans(),
)
def test_metrics_match_their_definitions(lengths, size, epsilon, holes):
    random = np.random.default_rng(len(lengths))
    baseline = [make_rollout(number, length) for number, length in enumerate([*lengths, 40])]
    candidate = [
        replace(r, logprobs=-np.abs(r.logprobs + random.normal(0, size, len(r.logprobs))).astype(np.float32))
        for r in baseline
    ]
    for rollout in candidate if size > 1 else []:
        rollout.logprobs[::2], baseline[candidate.index(rollout)].logprobs[::2] = -1, rollout.logprobs[::2].copy()
    for rollout in candidate if holes else []:
        rollout.logprobs[::7] = -math.inf
    with tempfile.TemporaryDirectory() as folder:
        metrics = compared(Path(folder), baseline, candidate, epsilon=epsilon).metrics
    assert set(metrics) <= set(metric_names())
    for name, value in defined(baseline, candidate, epsilon).items():
        assert metrics[name] == pytest.approx(value, rel=1e-3, abs=min(size, 1) ** 2 * 1e-3), name


def test_tokens_count_under_the_version_that_sampled_them(tmp_path):
    baseline, candidate = healthy(noise=0, versions=[4, 5], version_starts=[0, 30], reward=1.0)
    for rollout in candidate:
        rollout.logprobs[30:] -= 0.5
    before, after = compared(tmp_path, baseline, candidate).summary.by_weight_version
    assert (before["weight_version"], before["tokens"], before["metrics"]["max_abs_diff"]) == (4, 24 * 30, 0)
    assert (after["weight_version"], after["tokens"], after["rollouts"]) == (5, 24 * 66, 24)
    assert [after["metrics"][name] for name in ("mean_delta", "abs_diff_p50")] == pytest.approx([-0.5, 0.5])
    assert before["metrics"]["reward"] == 1


def test_entropy_reward_and_top_1_appear_only_where_the_traces_hold_them(tmp_path):
    baseline, candidate = healthy(4, 10)
    assert not {"reward", "candidate_entropy", "top1_agreement"} & set(
        compared(tmp_path / "a", baseline, candidate).metrics
    )
    for number in range(3):
        for rollout, width in [(baseline[number], 1 + number), (candidate[number], 2)]:
            rollout.top_ids, rollout.top_logprobs = np.tile(np.arange(width), (10, 1)), np.zeros((10, width))
        baseline[number].reward, candidate[number].entropies = number, np.full(10, 2.0 * number)
    candidate[1].top_ids[:6, 0] = 9
    metrics = compared(tmp_path / "b", baseline, candidate).metrics
    assert [metrics[name] for name in ("reward", "candidate_entropy", "top1_agreement")] == pytest.approx([1, 2, 0.8])


def test_intervals_resample_whole_rollouts(tmp_path):
    baseline, candidate = healthy(400, noise=0)
    shifts = np.random.default_rng(0).uniform(0, 1, 400)
    for rollout, shift in zip(candidate, shifts, strict=True):
        rollout.logprobs -= shift
    low, high = compared(tmp_path, baseline, candidate).summary.intervals["mean_abs_diff"]
    assert low < shifts.mean() < high
    assert high - low == pytest.approx(2 * 1.96 * shifts.std() / math.sqrt(400), rel=0.3)


def test_series_hold_every_token(tmp_path):
    baseline, candidate = healthy()
    for rollout in candidate:
        rollout.logprobs[48:] -= 0.8
    summary = compared(tmp_path, baseline, candidate).summary
    delta = np.concatenate([other.logprobs - one.logprobs for one, other in zip(baseline, candidate, strict=True)])
    assert summary.histogram["counts"] == np.histogram(delta, summary.histogram["edges"])[0].tolist()
    assert sum(summary.histogram["counts"]) == sum(part["tokens"] for part in summary.by_position) == 24 * 96
    assert [round(part["mean_delta"]) for part in summary.by_position] == [0] * 24 + [-1] * 24
