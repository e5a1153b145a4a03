"""The searches, and a bisection over made-up engines: no real pair of releases has a planted fault."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltape.diagnosis.bisect import bisect, describe, trials
from rolltape.diagnosis.bisect.sample import telling_ids
from rolltape.diagnosis.bisect.search import first_bad, smallest_fix
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.storage.manifest import update_manifest
from tests.support import make_rollout, write_trace

MEASURED = {"bfloat16": {"body": 0.01, "tail": 5.0, "tokens": 1500}}
SUSPECTS = list("abcdefgh")


@given(st.sets(st.sampled_from(SUSPECTS), min_size=1), st.sets(st.sampled_from(SUSPECTS)))
def test_the_smallest_fix_is_found_among_settings_that_the_engine_rejects(needed, rejected):
    found = smallest_fix(SUSPECTS, lambda names: None if rejected & set(names) else needed <= set(names))
    assert found == (None if needed & rejected else sorted(needed))


@given(st.integers(1, 19), st.sets(st.integers(1, 18)))
def test_the_first_bad_release_is_bracketed_by_releases_that_ran(culprit, broken):
    good, *untested, bad = first_bad(range(20), lambda release: None if release in broken else release < culprit)
    assert good < culprit <= bad and set(untested) <= broken and not {good, bad} & broken


def test_a_row_of_releases_that_cannot_run_is_left_after_one_try():
    tried = []

    def test(release):
        tried.append(release)
        return None if 8 <= release <= 14 else release < 3

    assert first_bad(range(21), test) == [2, 3]
    assert sum(8 <= release <= 14 for release in tried) == 1


def test_the_sample_has_every_kind_and_what_filled_the_cache(tmp_path):
    rare = [make_rollout(50, sampling={"top_p": 0.9}), make_rollout(51, tokens=2, group="g")]
    rare.append(make_rollout(52, group="g", cached_tokens=8))
    trace = write_trace(tmp_path / "trace", [*(make_rollout(n, tokens=n + 1) for n in range(40)), *rare])
    assert telling_ids(trace, 4, None, None) == ["r39", "r50", "r51", "r52"]
    rollouts = [replace(r, logprobs=r.logprobs - 3 * (r.id == "r7")) for r in trace.rollouts()]
    assert telling_ids(trace, 1, None, write_trace(tmp_path / "candidate", rollouts)) == ["r7"]


@pytest.fixture
def baseline(tmp_path):
    return write_trace(tmp_path / "baseline", map(make_rollout, range(16)), name="vllm", dtype="float32")


@pytest.fixture
def engines(monkeypatch):
    """From 0.10 on, the defaults are raw logprobs and prefix caching. From 0.14 on, token 3 is always wrong.

    0.13 cannot start, and 0.12 loses all rollouts but one.
    """
    started = []

    def replay(sample, path, engine, settings, noise, **_):
        started.append(engine)
        minor = int(engine.split(".")[1])
        if minor == 13:
            raise RolltapeError("the engine failed to start")
        defaults = {"logprobs_mode": "raw_logprobs" if minor >= 10 else "processed_logprobs"}
        used = defaults | {"enable_prefix_caching": minor >= 10} | sample.engine.arguments | settings
        rollouts = [replace(rollout, logprobs=rollout.logprobs * 0 - 1) for rollout in sample.rollouts()]
        for rollout in rollouts:
            rollout.logprobs[3] -= (minor >= 14) + (used["logprobs_mode"] == "raw_logprobs")
            rollout.logprobs[5] -= used["enable_prefix_caching"]
        if minor == 12:
            rollouts = rollouts[:1]
        config = {"cache_config.enable_prefix_caching": used["enable_prefix_caching"], "model_config.seed": minor}
        described = {"name": "vllm", "dtype": "float32", "logprobs_mode": used["logprobs_mode"], "config": config}
        write_trace(path, rollouts, **described)
        if noise and "dtype" in settings:
            update_manifest(path, replay={"noise": MEASURED})
        return Trace(path)

    monkeypatch.setattr(trials, "replay", replay)
    monkeypatch.setattr("rolltape.diagnosis.bisect.releases_between", lambda *_: [f"0.{n}" for n in range(10, 20)])
    return started


def test_two_settings_are_found_and_no_trial_runs_twice(engines, baseline, tmp_path):
    found = bisect(baseline, "vllm==0.9", "vllm==0.11", tmp_path / "work")
    assert found.settings == {"logprobs_mode": "processed_logprobs", "enable_prefix_caching": False}
    assert "--set enable_prefix_caching=false" in describe(found)
    assert Trace(found.minimal).rollout_count == 1
    engines.clear()
    assert bisect(baseline, "vllm==0.9", "vllm==0.11", tmp_path / "work") == found and not engines


def test_the_minimal_trace_keeps_the_noise_that_was_measured_on_the_sample(engines, baseline, tmp_path):
    found = bisect(baseline, "vllm==0.9", "vllm==0.11", tmp_path / "work", settings={"dtype": "bfloat16"})
    assert Trace(found.minimal).replay["noise"] == MEASURED
    assert "--no-noise" in found.reproduce


def test_the_first_bad_release_is_not_the_one_that_changed_a_default(engines, baseline, tmp_path):
    found = bisect(baseline, "vllm==0.9", "vllm==0.20", tmp_path / "work")
    assert (found.settings, found.releases) == (None, [f"vllm==0.{minor}" for minor in (11, 12, 13, 14)])
    assert "The first bad release is vllm==0.14" in describe(found) and "vllm==0.14" in found.reproduce
    assert Trace(found.minimal).engine.arguments["logprobs_mode"] == "processed_logprobs"


def test_engines_that_agree_and_a_folder_in_use_are_errors(engines, baseline, tmp_path):
    with pytest.raises(RolltapeError, match="agrees with"):
        bisect(baseline, "vllm==0.10", "vllm==0.11", tmp_path / "work")
    with pytest.raises(RolltapeError, match="holds other files"):
        bisect(baseline, "vllm==0.9", "vllm==0.11", baseline.location, force=True)


def test_an_inconclusive_pair_of_engines_is_neither_good_nor_bad(engines, baseline, tmp_path):
    same_defaults = "vllm==0.11", "vllm==0.12"
    with pytest.raises(RolltapeError, match="inconclusive"):
        bisect(baseline, *same_defaults, tmp_path / "work")
