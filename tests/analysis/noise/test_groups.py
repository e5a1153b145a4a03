"""The tests that gain from data, on real engines' logprobs with planted faults."""

from dataclasses import replace

import numpy as np
import pytest

from rolltape.analysis.compare import compare
from rolltape.analysis.wording import describe
from rolltape.traces.errors import RolltapeError
from tests.analysis.made import codes, compared, healthy, logprobs_of
from tests.support import corpus, write_trace
from tests.support.corpus import DENSE, LARGE_LOGITS, MOE

AGAINST_REFERENCE = ("engine", "float32")


@pytest.fixture
def random():
    return np.random.default_rng(0)


def drawn(model, tokens, random, runs=AGAINST_REFERENCE):
    return corpus.drawn(corpus.paired(model, *runs), tokens, random)


def judged(folder, model, pairs, runs=AGAINST_REFERENCE, engines=1, random=None, **options):
    return compare(*corpus.write_pair(folder, model, runs, pairs, random, engines), **options)


@pytest.mark.parametrize("model", [model for model in corpus.models() if model != LARGE_LOGITS])
@pytest.mark.parametrize("run", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_measured", [False, True])
def test_healthy_engines_are_at_parity(tmp_path, random, model, run, is_measured):
    runs = ("engine", run)
    pairs = drawn(model, corpus.size_of(corpus.paired(model, *runs)), random, runs)
    comparison = judged(tmp_path, model, pairs, runs, engines=4, random=random if is_measured else None)
    assert comparison.verdict == "parity", comparison.summary.reasons
    assert comparison.noise.source == ("measured" if is_measured else "prior")


@pytest.mark.parametrize("runs", [AGAINST_REFERENCE, AGAINST_REFERENCE[::-1]])
def test_more_data_does_not_fail_a_healthy_mixture_of_experts(tmp_path, random, runs):
    assert judged(tmp_path, MOE, drawn(MOE, 700_000, random, runs), runs, engines=16).verdict == "parity"


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("plant", "grouping", "words"),
    [
        (lambda pairs, sign: corpus.wrong_temperature(pairs, 0.01 * sign), None, "temperature roughly"),
        (lambda pairs, sign: corpus.bias(pairs[5::16], 0.01 * sign), "engine", "engine writer-0005"),
        (lambda pairs, sign: corpus.bias(pairs, 0.01 * sign, start=7 / 8), "position", "in the last eighth"),
    ],
)
def test_a_bias_far_below_rounding_is_found_and_placed(tmp_path, random, plant, grouping, words, sign):
    pairs = drawn(MOE, 400_000, random)
    plant(pairs, sign)
    findings = judged(tmp_path, MOE, pairs, engines=16).summary.findings
    assert [found.grouping for found in findings if found.code == "bias" and words in found.message] == [grouping]


def test_a_little_more_noise_in_cached_rollouts_is_found(tmp_path, random):
    pairs = drawn(MOE, 400_000, random)
    corpus.noisy_cache(pairs, 1.3, random)
    found = codes(judged(tmp_path, MOE, pairs))["spread"]
    assert found.grouping == "cached"
    assert "with a cached prefix" in found.message


def test_cached_rollouts_of_other_prompts_may_be_noisier_if_siblings_are_not(tmp_path):
    baseline, candidate = healthy(800)
    later_turns = healthy(1600, noise=0.08, cached_tokens=16)
    for number, pair in enumerate(zip(baseline, candidate, strict=True)):
        for rollout in pair:
            rollout.prompt_token_ids, rollout.cached_tokens = np.full(8, number // 2), 16 * (number % 2)
    assert compared(tmp_path, baseline + later_turns[0][800:], candidate + later_turns[1][800:]).verdict == "parity"


@pytest.mark.parametrize(
    ("grouping", "affected", "words"),
    [
        ("page", lambda rollout, at: (len(rollout.prompt_token_ids) + at) % 16 == 0, "exactly a multiple of 16"),
        ("chunk", lambda rollout, at: (len(rollout.prompt_token_ids) + at) % 50 == 1, "one past a multiple of 50"),
        ("position", lambda _, at: at == 33, "at position 33"),
        ("token", lambda rollout, _: rollout.token_ids == 7, "token id 7"),
        ("preemption", lambda rollout, at: at >= (rollout.preempted_at or [96])[0], "after a preemption"),
    ],
)
def test_noise_that_has_an_address_is_found(tmp_path, random, grouping, affected, words):
    baseline, candidate = healthy(600, noise=0.03)
    for one, other, noisy in zip(baseline, candidate, healthy(600, noise=0.13)[1], strict=True):
        one.prompt_token_ids = other.prompt_token_ids = random.integers(40_000, size=random.integers(5, 90))
        one.token_ids[random.integers(96)] = 7
        other.token_ids = one.token_ids
        one.preempted_at = [int(random.integers(96))] if random.random() < 0.1 else None
        other.logprobs = np.where(affected(one, np.arange(96)), noisy.logprobs, other.logprobs)

    chunked = {"scheduler_config.enable_chunked_prefill": True, "scheduler_config.max_num_batched_tokens": 50}
    found = codes(compared(tmp_path, baseline, candidate, {"config": chunked}))["spread"]
    assert found.grouping == grouping
    assert words in found.message


def test_an_engine_may_be_bit_identical_to_itself_except_in_one_group(tmp_path):
    baseline, candidate = healthy(400)
    for number in range(0, 400, 4):
        baseline[number].cached_tokens = 16
    candidate = [other if one.cached_tokens else one for one, other in zip(baseline, candidate, strict=True)]
    assert compared(tmp_path, baseline, candidate).verdict == "parity"


@pytest.mark.parametrize(("onset_noise", "verdict"), [(0.05, "parity"), (0.15, "diverged")])
def test_copies_may_part_at_one_position_only_by_rounding(tmp_path, onset_noise, verdict):
    (baseline, candidate), at_onset = healthy(32, noise=0.05), healthy(32, noise=onset_noise)[1]
    for one, other, onset in zip(baseline, candidate, at_onset, strict=True):
        other.logprobs[:20], other.logprobs[20] = one.logprobs[:20], onset.logprobs[20]
    comparison = compared(tmp_path, baseline, candidate)
    assert comparison.verdict == verdict
    assert ("equal up to position 20" in comparison.summary.reasons[0]) == (verdict == "diverged")


def test_another_decode_kernel_is_no_fault(tmp_path, random):
    runs = ("engine", "bfloat16")
    for trial in range(8):
        pairs = drawn(DENSE, 3000, random, runs)
        for baseline, candidate in pairs:
            candidate.logprobs = np.r_[baseline.logprobs[0], candidate.logprobs[1:]]
        assert judged(tmp_path / str(trial), DENSE, pairs, runs).verdict == "parity"


@pytest.mark.parametrize("decimals", [4, 5])
def test_logprobs_that_a_dump_has_rounded_are_no_fault(tmp_path, random, decimals):
    runs = ("engine-float32", "float32")
    pairs = drawn(MOE, 20_000, random, runs)
    for baseline, _ in pairs:
        baseline.logprobs = baseline.logprobs.round(decimals)
    assert judged(tmp_path, MOE, pairs, runs).verdict == "parity"


def test_a_control_that_is_tiny_is_not_used_and_a_broken_one_is_refused(tmp_path):
    baseline, candidate = healthy()
    tiny = write_trace(tmp_path / "tiny", healthy(1, noise=0.002)[1])
    comparison = compared(tmp_path, baseline, candidate, control=tiny)
    assert (comparison.verdict, comparison.noise.source) == ("parity", "prior")

    candidate[0].logprobs[5] = -9999
    with pytest.raises(RolltapeError, match="which no rounding gives"):
        compare(comparison.baseline, comparison.candidate, control=write_trace(tmp_path / "broken", candidate))


@pytest.mark.parametrize(("model", "nats", "has_control"), [(MOE, 20, False), (DENSE, 6, True)])
def test_one_gross_token_shows_among_any_number(tmp_path, random, model, nats, has_control):
    pairs = drawn(model, 100_000, random)
    control = write_trace(tmp_path / "control", [pair[1] for pair in pairs], dtype="float32") if has_control else None
    pairs[7][1].logprobs = pairs[7][1].logprobs - nats * (np.arange(len(pairs[7][1].logprobs)) == 3)
    summary = judged(tmp_path, model, pairs, control=control).summary
    assert (summary.verdict, summary.worst) == ("diverged", {"rollout": "r7", "position": 3})


def test_the_prompt_is_the_unit(tmp_path):
    """One prompt that is somewhat noisy proves little, however often it is sampled. Many such prompts do."""
    for name, prompts, verdict in [("one", 1, "parity"), ("many", 100, "diverged")]:
        quiet, noisy = healthy(400, noise=0.04), healthy(500, noise=0.08, cached_tokens=16)
        sides = [one + other[400:] for one, other in zip(quiet, noisy, strict=True)]
        for side in sides:
            for number, rollout in enumerate(side[400:]):
                rollout.prompt_token_ids = np.full(8, number % prompts)
        assert compared(tmp_path / name, *sides).verdict == verdict


@pytest.mark.parametrize("model", [DENSE, MOE])
def test_an_undeclared_fp8_cache_shows_in_2000_tokens(tmp_path, random, model):
    runs = ("engine", "fp8")
    assert "spread" in codes(judged(tmp_path, model, drawn(model, 1800, random, runs), runs, random=random))


def test_harmful_rounding_diverges_unless_the_control_shows_as_much(tmp_path, random):
    runs = ("engine", "bfloat16")
    comparison = judged(tmp_path, LARGE_LOGITS, drawn(LARGE_LOGITS, 2000, random, runs), runs, random=random)
    assert (comparison.noise.source, comparison.verdict) == ("measured", "diverged")
    assert "harmful" in codes(comparison)
    assert "harmful" not in codes(compare(comparison.baseline, comparison.candidate, control=comparison.candidate))


def test_a_noisy_control_does_not_excuse_a_wrong_temperature(tmp_path, random):
    pairs = drawn(DENSE, 12_000, random)
    noisy = [
        replace(other, logprobs=one.logprobs * np.exp(random.normal(0, 0.3, len(one.logprobs)))) for one, other in pairs
    ]
    corpus.wrong_temperature(pairs, 0.1)
    comparison = judged(tmp_path, DENSE, pairs, control=write_trace(tmp_path / "control", noisy))
    assert comparison.noise.source == "control"
    assert "flatter" in codes(comparison)["bias"].message


@pytest.mark.parametrize(("error", "verdict"), [(0, "parity"), (0.1, "diverged"), (-0.1, "diverged")])
def test_nor_does_a_control_of_a_model_that_is_very_noisy(tmp_path, random, error, verdict):
    pairs = drawn(LARGE_LOGITS, 50_000, random)
    control = write_trace(tmp_path / "control", [pair[1] for pair in pairs], dtype="float32")
    corpus.wrong_temperature(pairs, error)
    assert judged(tmp_path, LARGE_LOGITS, pairs, control=control).verdict == verdict


@pytest.mark.parametrize(("rate", "size"), [(0.02, 1.5), (3e-4, 4.0)])
def test_a_candidate_with_a_heavy_tail_passes_as_its_own_control(tmp_path, random, rate, size):
    baseline, candidate = healthy(1000)
    for rollout in candidate:
        odds = rollout.logprobs - np.log(-np.expm1(rollout.logprobs.astype(float)))
        rollout.logprobs = logprobs_of(odds + size * random.standard_normal(96) * (random.random(96) < rate))
    comparison = compared(tmp_path, baseline, candidate)
    assert comparison.verdict == "diverged"
    summary = compare(comparison.baseline, comparison.candidate, control=comparison.candidate).summary
    assert summary.verdict == "parity", summary.reasons


def test_a_control_that_is_mostly_identical_does_not_lower_the_floor(tmp_path):
    baseline, candidate = healthy()
    control = write_trace(tmp_path / "control", healthy(noise=0.005)[1][:6] + baseline[6:])
    assert compared(tmp_path, baseline, candidate, control=control).verdict == "parity"


def test_sensitivity_grows_with_the_data_and_is_kept(tmp_path, random):
    small, large = (judged(tmp_path / str(n), DENSE, drawn(DENSE, n, random)).summary for n in (1000, 100_000))
    assert large.sensitivity.bias < small.sensitivity.bias / 2
    assert large.sensitivity.temperature < small.sensitivity.temperature / 2
    assert f"a bias of {small.sensitivity.bias:.2g} nats" in describe(small)

    faults = {"bias": lambda pairs, nats: corpus.bias(pairs, -nats), "temperature": corpus.wrong_temperature}
    for name, plant in faults.items():
        verdicts = []
        for trial in range(10):
            pairs = drawn(DENSE, 1000, random)
            plant(pairs, getattr(small.sensitivity, name))
            verdicts.append(judged(tmp_path / f"{name}{trial}", DENSE, pairs).verdict)
        assert verdicts.count("diverged") >= 8, name


@pytest.mark.parametrize(
    ("damage", "verdict"),
    [
        (lambda rollout: rollout.top_logprobs[:, 1:].fill(-np.inf), "diverged"),
        (lambda rollout: np.add(rollout.top_ids, 1, out=rollout.top_ids), "diverged"),
        (lambda rollout: None, "parity"),
    ],
)
def test_top_k_lists_are_compared(tmp_path, random, damage, verdict):
    runs = ("engine", "bfloat16")
    pairs = [pair for pair in drawn(DENSE, 7000, random, runs) if pair[0].top_k]
    damaged = pairs[3][1] = replace(
        pairs[3][1], top_ids=pairs[3][1].top_ids + 0, top_logprobs=pairs[3][1].top_logprobs + 0
    )
    damage(damaged)
    comparison = judged(tmp_path, DENSE, pairs, runs)
    assert comparison.verdict == verdict
    assert [found.rollout for found in comparison.summary.findings] == [damaged.id] * (verdict == "diverged")
