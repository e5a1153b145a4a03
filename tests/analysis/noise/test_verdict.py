from dataclasses import replace

import numpy as np
import pytest

from rolltape.analysis.compare import compare
from tests.analysis.made import codes, compared, first_divergences, healthy, logprobs_of
from tests.support import write_trace

FLOAT32 = {"dtype": "float32"}


def test_a_trace_is_identical_to_itself(tmp_path):
    baseline, _ = healthy()
    comparison = compared(tmp_path, baseline, baseline[::-1])
    assert comparison.verdict == "identical"
    assert (comparison.summary.rollouts, comparison.summary.tokens) == (24, 24 * 96)
    assert comparison.metrics["max_abs_diff"] == 0


@pytest.mark.parametrize(("count", "tokens"), [(4, 30), (2000, 96), (60, 8000)])
@pytest.mark.parametrize("temperature", [0, 0.3, 1.0])
def test_rounding_is_parity_at_any_length(tmp_path, count, tokens, temperature):
    comparison = compared(tmp_path, *healthy(count, tokens, temperature=temperature))
    assert comparison.verdict == "parity"
    assert comparison.summary.diverged_rollouts <= 0.02 * count


@pytest.mark.parametrize(
    ("dtypes", "noise", "verdict"),
    [
        (("float32", "float32"), 1e-5, "parity"),
        (("float32", "float32"), 2e-3, "diverged"),
        (("float32", "torch.float16"), 0.007, "parity"),
        (("float16", "float32"), 0.06, "diverged"),
        (("float32", "bfloat16"), 0.06, "parity"),
        ((None, "float32"), 0.06, "parity"),
        (("bfloat16", "bfloat16"), 0.2, "diverged"),
    ],
)
def test_the_noisier_dtype_sets_the_floor(tmp_path, dtypes, noise, verdict):
    assert compared(tmp_path, *healthy(noise=noise), *({"dtype": dtype} for dtype in dtypes)).verdict == verdict


@pytest.mark.parametrize(("both", "verdict"), [(True, "parity"), (False, "diverged")])
def test_quantising_one_side_is_a_change_and_both_is_noise(tmp_path, both, verdict):
    quantised = {"config": {"model_config.quantization": "fp8"}}
    assert compared(tmp_path, *healthy(noise=0.19), quantised if both else {}, quantised).verdict == verdict


@pytest.mark.parametrize(("mode", "verdict"), [("processed_logprobs", "parity"), ("raw_logprobs", "diverged")])
def test_a_low_temperature_widens_the_floor_only_where_it_is_applied(tmp_path, mode, verdict):
    assert compared(tmp_path, *healthy(temperature=0.2), {"logprobs_mode": mode}).verdict == verdict


def test_logits_may_be_positive_and_have_a_flat_floor(tmp_path):
    baseline, _ = healthy()
    random = np.random.default_rng(0)
    baseline = [replace(rollout, logprobs=rollout.logprobs + 20) for rollout in baseline]
    candidate = [replace(rollout, logprobs=rollout.logprobs + random.normal(0, 0.06, 96)) for rollout in baseline]
    assert compared(tmp_path, baseline, candidate, {"logprobs_mode": "raw_logits"}).verdict == "parity"


@pytest.mark.parametrize("fault", [lambda odds: odds * 0.97, lambda odds: odds - 0.05])
def test_a_bias_that_no_token_shows_is_found(tmp_path, fault):
    baseline, candidate = healthy(100)
    for rollout in candidate:
        logprobs = rollout.logprobs.astype(float)
        rollout.logprobs = logprobs_of(fault(logprobs - np.log(-np.expm1(logprobs))))
    comparison = compared(tmp_path, baseline, candidate)
    assert comparison.verdict == "diverged"
    assert "bias" in codes(comparison)
    assert comparison.summary.diverged_rollouts < 10


@pytest.mark.parametrize(
    ("fields", "where"),
    [
        ({"cached_tokens": 128}, "with a cached prefix"),
        ({"versions": [3], "version_starts": [0]}, "under weight version 3"),
        ({"sampling": {"temperature": 1.1}}, "at temperature 1.1"),
    ],
)
def test_a_mild_fault_in_a_subgroup_is_not_averaged_away(tmp_path, fields, where):
    baseline, candidate = healthy(500, versions=[0], version_starts=[0])
    baseline[:20], candidate[:20] = healthy(20, noise=0.21, **{"versions": [0], "version_starts": [0]} | fields)
    comparison = compared(tmp_path, baseline, candidate)
    assert comparison.verdict == "diverged"
    assert where in codes(comparison)["spread"].message


def test_one_faulty_rollout_among_thousands_is_found(tmp_path):
    baseline, candidate = healthy(5000)
    candidate[1234].logprobs[50:] -= 0.7
    comparison = compared(tmp_path, baseline, candidate)
    assert comparison.verdict == "diverged"
    assert comparison.summary.worst == {"rollout": "r1234", "position": 50}


def test_one_token_is_enough_where_the_rest_is_quiet(tmp_path):
    baseline, candidate = healthy(500, noise=1e-5)
    candidate[7].logprobs[20] -= 0.004
    comparison = compared(tmp_path, baseline, candidate, FLOAT32)
    assert comparison.verdict == "diverged"
    assert first_divergences(comparison) == {"r7": 20}


@pytest.mark.parametrize("tokens", [96, 3000])
def test_an_onset_is_located_closely_and_never_early(tmp_path, tokens):
    baseline, candidate = healthy(200, tokens)
    onsets = np.random.default_rng(0).integers(10, tokens - 30, 200)
    for rollout, faulty, onset in zip(candidate, healthy(200, tokens, noise=1.0)[1], onsets, strict=True):
        rollout.logprobs[onset:] = faulty.logprobs[onset:]
    found = first_divergences(compared(tmp_path, baseline, candidate))
    late = np.array([found[f"r{number}"] for number in range(200)]) - onsets
    assert late.min() >= 0
    assert np.quantile(late, 0.9) <= 4


def test_a_run_does_not_reach_into_the_next_rollout(tmp_path):
    baseline, _ = healthy(2, logprobs=None)
    baseline[0].logprobs[-1] = -5
    candidate = [replace(rollout, logprobs=rollout.logprobs.copy()) for rollout in baseline]
    candidate[0].logprobs[-1] -= 0.6
    candidate[1].logprobs -= 1
    assert first_divergences(compared(tmp_path, baseline, candidate)) == {"r1": 0}


@pytest.mark.parametrize(
    ("control_noise", "noise", "verdict"), [(0.3, 0.3, "parity"), (0.3, 1.2, "diverged"), (0, 0.06, "parity")]
)
def test_a_control_trace_replaces_the_floor(tmp_path, control_noise, noise, verdict):
    control = write_trace(tmp_path / "control", healthy(noise=control_noise)[1])
    baseline, candidate = healthy(noise=noise)
    assert compared(tmp_path, baseline, candidate, control=control).verdict == verdict
    assert compare(tmp_path / "baseline", tmp_path / "candidate").noise.source == "prior"


def test_noise_long_before_a_fault_is_not_its_onset(tmp_path):
    baseline, candidate = healthy(1, 1000)
    baseline[0].logprobs[100:102], candidate[0].logprobs[100:102] = -5, [-5.6, -4.6]
    candidate[0].logprobs[400:] -= 2
    assert first_divergences(compared(tmp_path, baseline, candidate)) == {"r0": 400}
