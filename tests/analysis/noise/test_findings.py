import math
from dataclasses import replace

import numpy as np
import pytest

from rolltape.analysis.compare import compare
from rolltape.traces.errors import RolltapeError
from rolltape.traces.storage.manifest import update_manifest
from tests.analysis.made import codes, compared, cut, first_divergences, healthy
from tests.support import make_rollout

TOP_P = {"temperature": 1.0, "top_p": 0.9}


def test_another_prompt_diverges_at_once(tmp_path):
    baseline, candidate = healthy()
    candidate[3].prompt_token_ids = np.r_[1, candidate[3].prompt_token_ids]
    comparison = compared(tmp_path, baseline, candidate)
    assert comparison.verdict == "diverged"
    assert (codes(comparison)["prompt-differs"].rollout, first_divergences(comparison)) == ("r3", {"r3": 0})


def test_tokens_are_compared_up_to_the_first_other_id(tmp_path):
    baseline, candidate = healthy()
    candidate[5].token_ids[40] += 1
    candidate[5].logprobs[40:] = -30
    comparison = compared(tmp_path, baseline, candidate)
    assert (comparison.verdict, first_divergences(comparison)) == ("diverged", {"r5": 40})
    assert comparison.summary.tokens == 23 * 96 + 40
    assert comparison.metrics["max_abs_diff"] < 1


@pytest.mark.parametrize(
    ("reason", "verdict", "code"), [("partial", "parity", "cut-off"), ("stop", "diverged", "length-differs")]
)
def test_only_an_interrupted_rollout_may_be_shorter(tmp_path, reason, verdict, code):
    baseline, _ = healthy()
    comparison = compared(tmp_path, baseline, [*baseline[:-1], cut(baseline[-1], 50, finish_reason=reason)])
    assert (comparison.verdict, list(codes(comparison))) == (verdict, [code])


def test_rollouts_on_one_side_are_reported_and_never_identical(tmp_path):
    baseline, _ = healthy()
    comparison = compared(tmp_path, baseline[:-2], baseline[3:])
    assert (comparison.verdict, comparison.summary.rollouts, len(comparison.rollouts)) == ("parity", 19, 24)
    assert {code: found.rollouts for code, found in codes(comparison).items()} == {
        "baseline-only": 3,
        "candidate-only": 2,
    }
    assert comparison.pair("r0").candidate is None
    assert comparison.pair("r23").baseline is None
    update_manifest(tmp_path / "candidate", replay={"subset": True})
    again = codes(compare(tmp_path / "baseline", tmp_path / "candidate"))
    assert "subset" in again["baseline-only"].message
    assert "subset" not in again["candidate-only"].message


@pytest.mark.parametrize("value", [math.nan, -math.inf, math.inf, 0.5])
@pytest.mark.parametrize("side", [0, 1])
def test_an_impossible_logprob_diverges_and_poisons_no_mean(tmp_path, value, side):
    sides = healthy()
    sides[side][2].logprobs[17] = value
    comparison = compared(tmp_path, *sides)
    assert (comparison.verdict, first_divergences(comparison)) == ("diverged", {"r2": 17})
    assert codes(comparison)["non-finite"].tokens == 1
    assert all(map(math.isfinite, comparison.metrics.values()))


@pytest.mark.parametrize(("value", "verdict"), [(-math.inf, "identical"), (math.nan, "diverged")])
def test_minus_infinity_can_agree_and_nan_cannot(tmp_path, value, verdict):
    baseline, _ = healthy()
    baseline[0].logprobs[3] = value
    comparison = compared(tmp_path, baseline, baseline)
    assert comparison.verdict == verdict
    assert [finding.tokens for finding in comparison.summary.findings] == [1]


@pytest.mark.parametrize(
    ("logprob", "flips", "engine", "verdict", "code"),
    [
        (-3.0, 1, {}, "parity", "edge-flip"),
        (-3.0, 20, {}, "diverged", "edge-flip"),
        (-3.0, 1, {"dtype": "float32"}, "diverged", "edge-flip"),
        (-0.2, 1, {}, "diverged", "non-finite"),
        (-3.0, 1, {"logprobs_mode": "raw_logprobs"}, "diverged", "non-finite"),
    ],
)
def test_flips_at_the_edge_of_the_nucleus_are_reported_noise(tmp_path, logprob, flips, engine, verdict, code):
    baseline, candidate = healthy(noise=0, sampling=TOP_P)
    for one, other in zip(baseline, candidate, strict=True):
        one.logprobs[:flips], other.logprobs[:flips] = logprob, -math.inf
    comparison = compared(tmp_path, baseline, candidate, engine)
    assert (comparison.verdict, codes(comparison)[code].tokens) == (verdict, 24 * flips)


@pytest.mark.parametrize(
    ("rollouts", "positions", "verdict", "first"),
    [(1, [9], "parity", {}), (1, [9, 30, 70], "diverged", {"r0": 9}), (24, [9], "diverged", {})],
)
def test_another_token_may_cross_the_edge_in_float32_but_rarely(tmp_path, rollouts, positions, verdict, first):
    baseline, candidate = healthy(noise=1e-5, sampling=TOP_P)
    for one, other in zip(baseline[:rollouts], candidate, strict=False):
        one.logprobs[positions], other.logprobs[positions] = 0, math.log(0.9 / 0.97)
    comparison = compared(tmp_path, baseline, candidate, {"dtype": "float32"})
    assert (comparison.verdict, first_divergences(comparison)) == (verdict, first)
    assert ("edge-shift" in codes(comparison)) == (not first)


def test_unknown_logprobs_are_counted_and_are_not_nan(tmp_path):
    baseline, _ = healthy()
    candidate = [replace(baseline[0], unknown=np.arange(96) < 5), *baseline[1:]]
    comparison = compared(tmp_path, baseline, candidate)
    assert (comparison.verdict, codes(comparison)["unknown-logprobs"].tokens) == ("parity", 5)


@pytest.mark.parametrize("side", ["baseline", "candidate"])
def test_a_duplicate_id_is_refused(tmp_path, side):
    sides = dict(zip(["baseline", "candidate"], healthy(), strict=True))
    sides[side].append(sides[side][4])
    with pytest.raises(RolltapeError, match=f"{side} has several rollouts with the id 'r4'"):
        compared(tmp_path, **sides)


@pytest.mark.parametrize(
    ("baseline", "candidate", "message"),
    [
        ([make_rollout(0)], [make_rollout(1)], "no rollout id in common"),
        ([make_rollout(0)], [], "no rollout id in common"),
        ([make_rollout(0, 0)], [make_rollout(0, 0)], "no tokens"),
        ([make_rollout(0)], [make_rollout(0, unknown=np.ones(20, bool))], "unknown"),
        ([make_rollout(0)], [make_rollout(1, id="r0")], "token ids differ"),
    ],
)
def test_comparing_nothing_is_an_error(tmp_path, baseline, candidate, message):
    with pytest.raises(RolltapeError, match=message):
        compared(tmp_path, baseline, candidate)


def test_nan_on_every_token_is_a_divergence_not_an_empty_comparison(tmp_path):
    comparison = compared(tmp_path, [make_rollout(0)], [make_rollout(0, logprobs=np.full(20, np.nan))])
    assert (comparison.verdict, first_divergences(comparison)) == ("diverged", {"r0": 0})
    assert math.isnan(comparison.metrics["mean_abs_diff"])


def forked(probabilities, taken, temperature=1.0, top_k=True):
    """Rollouts that agree for ten tokens, and then take `taken` from these probabilities of the ids 0, 1 and 2."""
    rollouts = [make_rollout(number, sampling={"temperature": temperature}) for number in range(8)]
    logprobs = np.log(probabilities)
    for rollout in rollouts:
        rollout.token_ids[10:], rollout.logprobs[10:] = taken, logprobs[taken]
        if top_k:
            order = np.argsort(-logprobs)
            rollout.top_ids, rollout.top_logprobs = np.tile(order, (20, 1)), np.tile(logprobs[order], (20, 1))
    return rollouts


@pytest.mark.parametrize(
    ("one", "other", "options", "code"),
    [
        ([0.6, 0.3, 0.1], [0.59, 0.31, 0.1], {}, "fork"),
        ([0.9, 0.05, 0.05], [0.1, 0.85, 0.05], {}, "fork-shifted"),
        ([0.6, 0.3, 0.1], [0.6, 0.3, 0.1], {"top_k": False}, "fork"),
        ([0.95, 0.03, 0.02], [0.03, 0.95, 0.02], {"top_k": False}, "fork-shifted"),
        ([0.46, 0.44, 0.1], [0.44, 0.46, 0.1], {"top_k": False, "temperature": 0}, "fork"),
        ([0.9, 0.05, 0.05], [0.2, 0.21, 0.2], {"top_k": False, "temperature": 0}, "fork-shifted"),
    ],
)
def test_a_free_replay_tells_chance_from_another_distribution(tmp_path, one, other, options, code):
    assert compared(tmp_path, forked(one, 0, **options), forked(other, 1, **options)).verdict == "diverged"
    update_manifest(tmp_path / "candidate", replay={"mode": "free"})
    comparison = compare(tmp_path / "baseline", tmp_path / "candidate")
    assert (list(codes(comparison)), comparison.summary.tokens) == ([code], 80)
    assert comparison.verdict == ("parity" if code == "fork" else "diverged")
    assert set(first_divergences(comparison).values()) == (set() if code == "fork" else {10})


def test_a_list_that_holds_an_id_twice_equals_itself(tmp_path):
    rollouts = forked([0.6, 0.3, 0.1], 0)
    for rollout in rollouts:
        rollout.top_ids[:, 1] = rollout.top_ids[:, 0]
    assert compared(tmp_path, rollouts, rollouts).verdict == "identical"
