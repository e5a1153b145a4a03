"""Each cause from the traces alone."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from rolltape.analysis.compare import compare
from rolltape.diagnosis.diagnose import diagnose
from rolltape.traces.engine import Engine, Event
from rolltape.traces.writer import TraceWriter
from tests.diagnosis.toy import FLOAT32, TOYS, Toy, causes, named

BFLOAT16 = {"dtype": "bfloat16"}
POSITIONS = np.arange(64)
exact = Toy.rollout


def noisy(size, seed=1, **fields):
    return lambda toy: toy.rollout(toy.logits + toy.noise(size, seed), **fields)


def edited(change, rows=range(16)):
    def make(toy):
        rollout = toy.rollout()
        return replace(rollout, **change(rollout)) if toy.number in rows else rollout

    return make


@pytest.mark.parametrize("top_k", [0, 5])
def test_a_healthy_pair_names_nothing(tmp_path, top_k):
    assert causes(tmp_path, noisy(0.03, top_k=top_k), noisy(0.03, 2, top_k=top_k), engines=[BFLOAT16] * 2) == []


@pytest.mark.parametrize("top_k", [0, 5])
@pytest.mark.parametrize("temperature", [0.6, 0.9, 1.3])
@pytest.mark.parametrize("side", ["baseline", "candidate"])
def test_raw_logprobs(tmp_path, side, temperature, top_k):
    pair = [lambda toy: toy.rollout(temperature=1, top_k=top_k), lambda toy: toy.rollout(top_k=top_k)]
    toys = [Toy(number, temperature=temperature) for number in range(12)]
    found = causes(tmp_path, *pair[:: 1 if side == "baseline" else -1], toys=toys)
    assert named(found) == [("raw-vs-processed", side)]
    assert "logprobs_mode=processed_logprobs" in found[0].fix
    assert found[0].share == 1


def test_a_trainer_is_told_to_divide_and_not_to_set_a_flag(tmp_path):
    found = causes(tmp_path, exact, lambda toy: toy.rollout(temperature=1), engines=[FLOAT32, {"name": "trainer"}])
    assert "Divide the candidate's logits" in found[0].fix


def test_a_differing_setting_is_no_proof(tmp_path):
    engines = [FLOAT32 | {"logprobs_mode": mode} for mode in ("processed_logprobs", "raw_logprobs")]
    assert named(causes(tmp_path, exact, noisy(0.3), engines=engines)) == [("unexplained", "unknown")]


def test_another_temperature_is_not_raw(tmp_path):
    [cause] = causes(tmp_path, exact, lambda toy: toy.rollout(temperature=0.5))
    assert cause.code == "sampling-params"
    assert cause.figures["gap_ratio"] == pytest.approx(0.7 / 0.5, abs=1e-3)


def test_penalty(tmp_path):
    found = causes(tmp_path, exact, lambda toy: toy.rollout(toy.logits - toy.seen))
    assert named(found) == [("sampling-params", "candidate")]


@pytest.mark.parametrize("top_k", [0, 5])
def test_truncation(tmp_path, top_k):
    def top_3(toy):
        return toy.rollout(np.where(toy.logits >= np.sort(toy.logits)[:, -3:-2], toy.logits, -np.inf), top_k=top_k)

    assert named(causes(tmp_path, lambda toy: toy.rollout(top_k=top_k), top_3)) == [("truncation", "candidate")]


@pytest.mark.parametrize(
    "change",
    [
        lambda r: {"logprobs": np.append(r.logprobs[1:], 0)},
        lambda r: {"logprobs": np.append(0, r.logprobs[:-1])},
        lambda r: {"logprobs": np.append(np.delete(r.logprobs, 20), 0)},
        lambda r: {"logprobs": np.append(r.logprobs[:-1], 0)},
        lambda r: {"token_ids": r.token_ids[:-1], "logprobs": r.logprobs[:-1], "top_ids": None, "top_logprobs": None},
    ],
    ids=["early", "late", "dropped entry", "placeholder", "lost token"],
)
def test_alignment(tmp_path, change):
    assert named(causes(tmp_path, exact, edited(change))) == [("alignment", "candidate")]


def test_doubled_first_token(tmp_path):
    doubled = edited(lambda r: {"prompt_token_ids": np.append(r.prompt_token_ids[0], r.prompt_token_ids)}, rows=[5])
    [cause] = causes(tmp_path, doubled, exact)
    assert (cause.code, cause.side, cause.rollout) == ("prompt-tokens", "baseline", "r5")
    assert "add_special_tokens=False" in cause.fix


def test_retokenised_text(tmp_path):
    [cause] = causes(tmp_path, exact, edited(lambda r: {"token_ids": r.token_ids + (POSITIONS == 30)}, rows=[2]))
    assert (cause.code, cause.rollout, cause.position) == ("prompt-tokens", "r2", 30)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 3.0])
def test_one_value_that_is_no_logprob(tmp_path, value):
    [cause] = causes(tmp_path, exact, edited(lambda r: {"logprobs": np.where(POSITIONS == 9, value, r.logprobs)}, [3]))
    assert (cause.code, cause.side, cause.rollout, cause.position) == ("non-finite", "candidate", "r3", 9)


def versioned(drift=lambda toy: 0, cached=lambda toy: 0, version=lambda toy: toy.number % 4):
    return lambda toy: toy.rollout(toy.logits + toy.noise(drift(toy)), version=version(toy), cached_tokens=cached(toy))


def test_stale_cache_and_wrong_weights_differ_in_the_cold_rollouts(tmp_path):
    def cached(toy):
        return 8 * (toy.number >= 8)

    stale = versioned(lambda toy: 0.3 * (toy.number % 4 > 0 and toy.number >= 8), cached)
    wrong = versioned(lambda toy: 0.3 * (toy.number % 4 > 0), cached)
    assert named(causes(tmp_path / "stale", versioned(), stale)) == [("stale-cache", "candidate")]
    assert named(causes(tmp_path / "wrong", versioned(), wrong)) == [("weights", "unknown")]


def test_a_fault_in_a_few_of_many_rollouts_is_found(tmp_path):
    toys = [Toy(number, length=16) for number in range(600)]
    stale = versioned(lambda toy: 1.5 * (toy.number % 100 == 1), lambda toy: 8 * (toy.number % 100 < 2))
    [cause] = causes(tmp_path, noisy(0.03, 2), stale, toys=toys, engines=[BFLOAT16] * 2)
    assert cause.code == "stale-cache"
    assert int(cause.rollout[1:]) % 100 == 1


def test_rare_faults_are_not_blamed_on_a_cache_that_nearly_all_rollouts_use(tmp_path):
    toys = [Toy(number, length=16) for number in range(600)]
    broken = versioned(lambda toy: 1.5 * (toy.number % 100 == 1), lambda toy: 8 * (toy.number % 50 > 0), lambda toy: 1)
    assert named(causes(tmp_path, exact, broken, toys=toys)) == [("unexplained", "unknown")]


def test_other_weights_by_digest(tmp_path):
    engines = [FLOAT32 | {"weights_digest": digest} for digest in ("aa", "bb")]
    assert named(causes(tmp_path, exact, noisy(0.3), engines=engines)) == [("weights", "unknown")]


def test_an_onset_is_weights_at_any_depth_and_configuration_at_one(tmp_path):
    def from_position(start):
        return lambda toy: toy.rollout(toy.logits + toy.noise(0.5 * (start(toy) <= POSITIONS)))

    anywhere, at_depth_45 = from_position(lambda toy: 10 + 2 * toy.number), from_position(lambda t: 45 - len(t.prompt))
    assert causes(tmp_path / "anywhere", exact, anywhere)[0].code == "weights"
    assert causes(tmp_path / "depth", exact, at_depth_45)[0].code == "model-config"


def test_rounded_head(tmp_path):
    [cause] = causes(tmp_path, exact, lambda toy: toy.rollout(np.round(toy.logits * 8) / 8))
    assert (cause.code, cause.side, cause.figures["step"]) == ("head-precision", "candidate", 0.125)


def test_noise_is_numerics_only_where_something_rounds(tmp_path):
    assert named(causes(tmp_path / "a", noisy(0.2), exact, engines=[BFLOAT16, FLOAT32])) == [("numerics", "baseline")]
    assert named(causes(tmp_path / "b", noisy(0.2), exact)) == [("unexplained", "unknown")]


def test_seed(tmp_path):
    assert named(causes(tmp_path, exact, lambda toy: Toy(toy.number, seed=1).rollout())) == [("seed", "both")]


def test_forks_of_other_distributions_are_not_seed(tmp_path):
    found = causes(tmp_path, exact, lambda toy: noisy(1)(Toy(toy.number, seed=1)))
    assert "seed" not in [cause.code for cause in found] != []


def test_policy_lag(tmp_path):
    trainer = versioned(lambda toy: 0.1 * (3 - toy.number % 4), version=lambda toy: 3)
    [cause] = causes(tmp_path, versioned(), trainer)
    assert (cause.code, cause.side, cause.figures["lag_0"]) == ("policy-lag", "baseline", 0)
    assert cause.figures["lag_1"] < cause.figures["lag_2"] < cause.figures["lag_3"]


def test_causes_stack_and_their_shares_follow_their_sizes(tmp_path):
    found = causes(tmp_path, noisy(0.16), lambda toy: toy.rollout(temperature=1), engines=[BFLOAT16, FLOAT32])
    assert named(found) == [("raw-vs-processed", "candidate"), ("numerics", "baseline")]
    raw = np.mean([np.abs(toy.rollout(temperature=1).logprobs - toy.rollout().logprobs).mean() for toy in TOYS])
    noise = np.mean([np.abs(noisy(0.16)(toy).logprobs - toy.rollout().logprobs).mean() for toy in TOYS])
    assert [cause.share for cause in found] == pytest.approx(np.array([raw, noise]) / (raw + noise), abs=0.03)


def test_what_is_unexplained_is_still_located(tmp_path):
    toys = [Toy(number, length=[30, 90][number % 2]) for number in range(16)]
    [cause] = causes(tmp_path, exact, lambda toy: noisy(0.3 * (toy.number % 2 == 0))(toy), toys=toys)
    assert cause.code == "unexplained"
    assert "confined to rollouts of at most" in cause.evidence


def with_events(path, rollouts, events, **engine):
    with TraceWriter(path, Engine(dtype="bfloat16", **engine)) as writer:
        writer.add_events(events)
        for rollout in rollouts:
            writer.add(rollout)
    return path


def updates(digests, **details):
    """`digests` are those of version 0 and of each later one."""
    return [
        Event(0, "weights", version, {"weights_digest": new, "changed": new != old, **details})
        for version, (old, new) in enumerate(pairwise(digests), 1)
    ]


def rounded(seed, version=lambda toy: toy.number // 4, cached=lambda toy: 0):
    return [noisy(0.02, seed, version=version(toy), cached_tokens=cached(toy))(toy) for toy in TOYS]


def diagnosed(*traces):
    return named(diagnose(compare(*traces), use_model=False).causes)


@pytest.mark.parametrize("other", ["vllm", "trainer"])
@pytest.mark.parametrize("side", ["baseline", "candidate"])
def test_a_dead_weight_sync_is_named_though_no_delta_shows_it(tmp_path, side, other):
    stuck = with_events(tmp_path / "stuck", rounded(1), updates("aaaa"), name="vllm", weights_digest="a")
    moving = with_events(tmp_path / "moving", rounded(2), updates("abcd") if other == "vllm" else [], name=other)
    assert diagnosed(*[stuck, moving][:: 1 if side == "baseline" else -1]) == [("weights", side)]


def test_digests_that_differ_only_by_the_declared_lag_are_policy_lag(tmp_path):
    behind = with_events(tmp_path / "behind", rounded(1), updates("abcd"), weights_digest="a")
    latest = with_events(tmp_path / "latest", rounded(2, lambda toy: 3), updates("abcd"), weights_digest="a")
    assert diagnosed(behind, latest) == [("policy-lag", "baseline")]


def test_a_kept_prefix_cache_is_named_though_no_delta_shows_it(tmp_path):
    def one_prompt(rollouts):
        return [replace(rollout, prompt_token_ids=np.arange(20)) for rollout in rollouts]

    cached = one_prompt(rounded(1, cached=lambda toy: 16 * (toy.number > 0)))
    engine = with_events(tmp_path / "engine", cached, updates("abcd", prefix_cache_kept=True), name="vllm")
    trainer = with_events(tmp_path / "trainer", one_prompt(rounded(2)), [], name="trainer")
    assert diagnosed(engine, trainer) == [("stale-cache", "baseline")]


def test_logits_too_large_for_bfloat16_on_both_sides(tmp_path):
    def coarse(seed):
        return lambda toy: toy.rollout(np.round((toy.logits + toy.noise(0.2, seed)) / 2) * 2)

    [cause] = causes(tmp_path, coarse(1), coarse(2), engines=[BFLOAT16] * 2)
    assert (cause.code, cause.side, cause.figures["step"]) == ("head-precision", "both", 2)


@pytest.fixture(scope="module")
def many():
    return [Toy(number) for number in range(400)]


def lowered(nats, where):
    def make(toy):
        rollout = noisy(0.03, 2, top_k=0)(toy)
        return replace(rollout, logprobs=rollout.logprobs - nats * where(toy))

    return make


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lowered(0.02, lambda toy: POSITIONS >= 56), "lower on average"),
        (lowered(0.3, lambda toy: POSITIONS >= 56), "rounding accounts for at most"),
        (lowered(0.02, lambda toy: 1), "lower on average"),
        (lowered(0.08, lambda toy: toy.number % 16 == 3), "No known cause"),
        (lambda toy: noisy(0.03 + 0.13 * (POSITIONS == 17), 2, top_k=0)(toy), "at position 17"),
        (lambda toy: noisy([0.03, 0.1][toy.number % 2], 2, cached_tokens=toy.number % 2)(toy), "a cached prefix"),
    ],
    ids=[
        "last eighth",
        "last eighth, plainly",
        "everywhere",
        "a few rollouts",
        "one position",
        "cached, with no update",
    ],
)
def test_what_only_a_group_test_finds_is_quoted_and_blamed_on_no_cause(tmp_path, many, fault, words):
    engine = BFLOAT16 | {"weights_digest": "a"}
    [cause] = causes(tmp_path, noisy(0.03, version=0), fault, toys=many, engines=[engine] * 2)
    assert cause.code == "unexplained"
    assert words in cause.evidence


def test_a_faint_fault_in_cached_rollouts_after_an_update_is_a_stale_cache(tmp_path, many):
    def candidate(toy):
        is_cached = toy.number % 2
        return noisy([0.01, 0.045][is_cached], 2, version=1, cached_tokens=8 * is_cached)(toy)

    found = causes(tmp_path, noisy(0.015, version=1), candidate, toys=many, engines=[BFLOAT16] * 2)
    assert named(found) == [("stale-cache", "candidate")]


def test_a_faint_error_in_temperature(tmp_path, many):
    hotter = noisy(0.03, 2, temperature=0.715)
    assert causes(tmp_path, noisy(0.03), hotter, toys=many, engines=[BFLOAT16] * 2)[0].code == "sampling-params"
