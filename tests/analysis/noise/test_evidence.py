"""Verdicts that do not come from deltas: digests, events, crashes, and how much was compared."""

from dataclasses import replace

import numpy as np
import pytest

from rolltape import assert_parity, compare
from rolltape.analysis.noise.evidence import CRASHED
from rolltape.traces.engine import Engine, Event
from rolltape.traces.storage.manifest import update_manifest
from rolltape.traces.writer import TraceWriter
from tests.analysis.made import codes, compared, cut, healthy
from tests.support import cli, cli_json, make_rollout


def write(path, rollouts, updates=(), **engine):
    with TraceWriter(path, Engine(**engine)) as writer:
        writer.add_events([Event(0.0, "weights", version, details) for version, details in enumerate(updates, 1)])
        for rollout in rollouts:
            writer.add(rollout)
    return path


def steps(count=3):
    """Four rollouts under each weight version."""
    return [make_rollout(number, versions=[number // 4], version_starts=[0]) for number in range(4 * count)]


@pytest.mark.parametrize(
    ("theirs", "dtype", "words"),
    [
        ({"weights_digest": "b", "part_digests": "norm=n o_proj:0-3/4=o"}, "float32", None),
        ({"weights_digest": "a", "part_digests": "norm=n o_proj:0-3/4=o"}, "float32", "differ in embedding."),
        ({"weights_digest": "b", "part_digests": "norm=n o_proj:0-3/4=x"}, "float32", "differ in o_proj."),
        ({"weights_digest": "b", "part_digests": "o_proj:0-1/4=x"}, "float32", None),
        ({"weights_digest": "x"}, "float16", None),
        ({}, "float32", None),
        ({"weights_digest": {}, "part_digests": [1]}, "float32", None),
    ],
)
def test_other_digests_at_one_step_diverge_with_equal_logprobs(tmp_path, theirs, dtype, words):
    ours = {"weights_digest": "b", "part_digests": "norm=n o_proj:0-3/4=o"}
    unused = {"weights_digest": "no rollout has this version"}
    baseline = write(tmp_path / "baseline", steps(2), [ours, ours], weights_digest="a", dtype="bfloat16")
    candidate = write(tmp_path / "candidate", steps(2), [theirs, unused], weights_digest="a", dtype=dtype)

    comparison = compare(baseline, candidate)
    assert comparison.verdict == ("diverged" if words else "identical")
    if words:
        found = codes(comparison)["weights-differ"]
        assert (found.tokens, found.message.endswith(words), "version 1" in found.message) == (80, True, True)


@pytest.mark.parametrize(
    ("changed", "other", "verdict"),
    [
        ([True, False, False], "trainer", "diverged"),
        ([False, False, True], "trainer", "identical"),
        ([True, True, False], "trainer", "identical"),
        ([False, False, False], "vllm", "identical"),
    ],
)
def test_a_sync_that_stays_dead_diverges_from_the_trainer(tmp_path, changed, other, verdict):
    baseline = write(tmp_path / "baseline", steps(4), [{"changed": each} for each in changed])
    comparison = compare(baseline, write(tmp_path / "candidate", steps(4), name=other))
    assert comparison.verdict == verdict
    assert [found.side for found in comparison.summary.findings] == ["baseline"] * (verdict == "diverged")


KEPT, CLEARED = {"changed": True, "prefix_cache_kept": True}, {"changed": True, "prefix_cache_kept": False}


def sharing(cold, prompt_of=lambda number: 0):
    """Rollouts that read their prompt from the cache, but for the `cold` ones."""
    return [
        replace(rollout, prompt_token_ids=np.full(20, prompt_of(number)), cached_tokens=0 if number in cold else 16)
        for number, rollout in enumerate(steps())
    ]


@pytest.mark.parametrize(
    ("rollouts", "updates", "stale"),
    [
        (sharing({0}), [KEPT, KEPT], 8),
        (sharing({0, 4}), [CLEARED, KEPT], 4),
        (sharing({0, 4, 8}), [KEPT, KEPT], 0),
        ([replace(rollout, time=float(n)) for n, rollout in enumerate(sharing({0, 7}))], [KEPT, CLEARED], 3),
        (sharing({0, 4, 8}, lambda number: number // 4), [KEPT, KEPT], 0),
        (sharing({0}), [CLEARED, CLEARED], 0),
        (sharing({0}), [KEPT | {"changed": False}] * 2, 0),
        (sharing({0}), [KEPT | {"lora": {"name": "unused"}}] * 2, 0),
    ],
)
def test_a_prefix_from_older_weights_diverges_from_a_trainer(tmp_path, rollouts, updates, stale):
    # The trainer's log comes first, since either side may be the stale one.
    comparison = compare(
        write(tmp_path / "log", rollouts, name="trainer"), write(tmp_path / "engine", rollouts, updates)
    )
    found = [(each.rollouts, each.side) for each in comparison.summary.findings if each.code == "stale-cache"]
    assert found == [(stale, "candidate")] * bool(stale)


@pytest.mark.parametrize(
    ("rollouts", "updates", "verdict"),
    [
        (sharing({0}), [KEPT, KEPT], "identical"),
        (sharing({0})[8:], [KEPT, KEPT], "parity"),  # the rollout that filled its cache was not stored
        (sharing({0, 4, 8}), [CLEARED, CLEARED], "diverged"),
        (sharing(range(12)), [], "diverged"),
        ([replace(rollout, cached_tokens=None) for rollout in sharing({})], [], "identical"),
    ],
)
def test_a_stale_prefix_counts_only_if_the_other_side_is_known_to_be_fresh(tmp_path, rollouts, updates, verdict):
    baseline = write(tmp_path / "baseline", sharing({0}), [KEPT, KEPT])
    update_manifest(write(tmp_path / "candidate", rollouts, updates), replay={"subset": True})
    assert compare(baseline, tmp_path / "candidate").verdict == verdict


def test_a_rollout_that_crashes_the_candidate_diverges(tmp_path):
    baseline, candidate = healthy()
    assert compared(tmp_path, baseline, candidate[1:]).verdict == "parity"
    update_manifest(tmp_path / "candidate", replay={"skipped": {CRASHED: 1}})
    comparison = compare(tmp_path / "baseline", tmp_path / "candidate")
    assert (comparison.verdict, codes(comparison)["crash"].side) == ("diverged", "candidate")
    assert codes(compare(comparison.candidate, comparison.baseline))["crash"].side == "baseline"


@pytest.mark.parametrize(
    ("kept", "tokens"),
    [
        (lambda rollouts: rollouts[:1], 96),
        (lambda rollouts: [replace(r, unknown=np.arange(96) >= (r.id == "r0")) for r in rollouts], 1),
        (lambda rollouts: [cut(rollout, 10, finish_reason="abort") for rollout in rollouts], 240),
    ],
)
def test_a_pair_of_which_little_was_compared_is_inconclusive(tmp_path, kept, tokens):
    baseline, candidate = healthy()
    comparison = compared(tmp_path, baseline, kept(candidate))
    assert (comparison.verdict, comparison.summary.tokens) == ("inconclusive", tokens)
    assert comparison.summary.coverage == pytest.approx(tokens / (24 * 96))
    with pytest.raises(AssertionError, match="the verdict is inconclusive"):
        assert_parity(comparison.baseline, comparison.candidate)


def test_tokens_that_both_sides_rule_out_make_no_parity(tmp_path):
    sides = healthy()
    for rollout in sides[0] + sides[1]:
        rollout.logprobs[1:] = -np.inf
    assert compared(tmp_path, *sides).verdict == "inconclusive"


def test_inconclusive_exits_with_2_and_the_usual_output(tmp_path):
    baseline, candidate = healthy()
    compared(tmp_path, baseline, candidate[:1])
    assert "mean_abs_diff" in cli("diff", "baseline", "candidate", cwd=tmp_path, code=2).stdout
    assert cli_json("diff", "baseline", "candidate", cwd=tmp_path, code=2)["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("replay", "fault", "verdict"),
    [
        ({"subset": True, "selected": 2}, 0, "parity"),
        ({"subset": True, "selected": 20}, 0, "inconclusive"),
        ({}, 3, "diverged"),
    ],
)
def test_a_selection_accounts_for_what_it_left_out_and_a_fault_counts_anyway(tmp_path, replay, fault, verdict):
    baseline, candidate = healthy()
    candidate[0].logprobs -= fault
    compared(tmp_path, baseline, candidate[:2])
    update_manifest(tmp_path / "candidate", replay=replay)
    assert compare(tmp_path / "baseline", tmp_path / "candidate").verdict == verdict
