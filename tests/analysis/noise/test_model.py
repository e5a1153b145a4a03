"""The maths of the noise model, against slow definitions and made-up noise."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltape.analysis.compare import compare
from rolltape.analysis.noise import parameters
from rolltape.analysis.noise.divergence import find_divergences
from rolltape.analysis.noise.model import architecture_of, measure
from rolltape.traces.columns import offsets_of
from rolltape.traces.engine import Engine
from rolltape.traces.storage.manifest import update_manifest
from tests.analysis.made import compared, healthy


def slow_run(heights):
    """The worst window that a token above the floor opens, over its limit."""
    growth = max(len(heights) / parameters.USUAL_LENGTH, 1) ** (1 / parameters.WINDOW_POWER)
    worst = 0
    for start in np.flatnonzero(heights > 1):
        for width, limit in parameters.WINDOW_LIMITS.items():
            window = heights[start : start + width]
            counted = max(len(window), parameters.SHORT_WINDOW)
            worst = max(worst, np.expm1(np.log1p(window).sum() / counted) * (counted / width) ** 0.5 / limit / growth)
    return worst


@given(lengths=st.lists(st.integers(0, 200), min_size=1, max_size=5), scale=st.sampled_from([0.2, 0.5, 3.0]))
def test_runs_match_their_definition(lengths, scale):
    random = np.random.default_rng(sum(lengths))
    rollouts = [random.exponential(scale, length) for length in lengths]
    offsets = offsets_of(np.array(lengths))

    found = find_divergences(np.concatenate(rollouts), offsets)
    assert found.run == pytest.approx(list(map(slow_run, rollouts)))
    assert list(np.diff(np.searchsorted(found.tokens, offsets)) > 0) == list(found.severity >= 1)


@given(noise=st.sampled_from([1e-3, 0.05, 0.2]), temperature=st.sampled_from([0, 0.5, 1.0]))
def test_a_measurement_finds_the_logits_noise_at_any_temperature(noise, temperature):
    sides = healthy(40, noise=noise, temperature=temperature)
    found = measure(*([rollout.logprobs for rollout in side] for side in sides), [temperature] * 40)
    # The mean size of Student's t with 10 degrees of freedom.
    assert found.body == pytest.approx(0.865 * noise, rel=0.15)
    assert 3 < found.tail < 7


@pytest.mark.parametrize(
    ("noise", "source", "verdict"),
    [
        ({"bfloat16": {"body": 0.2, "tail": 5.0, "tokens": 2000}}, "measured", "parity"),
        ({"bfloat16": {"body": 0.0, "tail": 0.0, "tokens": 2000}}, "measured", "diverged"),
        ({"float16": {"body": 0.2, "tail": 5.0, "tokens": 2000}}, "prior", "diverged"),
        ({"bfloat16": {"body": "much"}}, "prior", "diverged"),
    ],
)
def test_a_replays_measurement_replaces_the_prior(tmp_path, noise, source, verdict):
    compared(tmp_path, *healthy(noise=0.25), {"dtype": "bfloat16"})
    update_manifest(tmp_path / "candidate", replay={"noise": noise})
    comparison = compare(tmp_path / "baseline", tmp_path / "candidate")
    assert (comparison.noise.source, comparison.verdict) == (source, verdict)


@pytest.mark.parametrize(
    ("model", "architecture"),
    [
        ("Qwen/Qwen3-30B-A3B", "experts"),
        ("allenai/OLMoE-1B-7B", "experts"),
        ("Qwen/Qwen3-8B", "unknown"),
        ("gpt2", "gpt2"),
    ],
)
def test_a_models_name_may_choose_the_prior(model, architecture):
    assert architecture_of(Engine(), Engine(model=model)) == architecture


def test_made_up_healthy_pairs_of_every_size_pass(tmp_path):
    sizes = [(count, tokens) for count in (1, 3, 10, 40) for tokens in (1, 5, 50, 400)] * 3
    verdicts = [compared(tmp_path / str(seed), *healthy(*size, seed=seed)).verdict for seed, size in enumerate(sizes)]
    assert set(verdicts) == {"parity"}


@pytest.mark.parametrize(("config", "verdict"), [({"num_local_experts": 8}, "parity"), ({}, "diverged")])
def test_in_float32_a_mixture_may_pick_another_expert_now_and_then(tmp_path, config, verdict):
    baseline, candidate = healthy(2000, noise=3e-5)
    for rollout in candidate[:3]:
        rollout.logprobs[40] *= 1.1
    config = {f"model_config.hf_config.{name}": value for name, value in (config | {"model_type": "any"}).items()}
    assert compared(tmp_path, baseline, candidate, {"dtype": "float32", "config": config}).verdict == verdict
