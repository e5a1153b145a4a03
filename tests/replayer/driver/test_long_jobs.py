"""Interruptions, crashes and lost Ray workers on real vLLM, with a tiny model."""

import signal

import numpy as np
import pytest

from rolltape.replayer.driver import replay
from rolltape.traces.reader import Trace
from tests.replayer.running import are_gone, started, wait_for, whole_rollouts, workers_of
from tests.support import make_rollout, write_trace
from tests.support.engines import V18, quick_replay
from tests.support.models import write_adapter

pytestmark = pytest.mark.engine

# Few at a time, so that rollouts keep ending for as long as the engine runs.
SETTINGS = {"dtype": "float32", "max_model_len": 256, "max_num_seqs": 2}
STALLING = SETTINGS | {"worker_cls": "planted_workers.Stalling"}
ROLLOUTS, TOKENS = 16, 50


@pytest.fixture(scope="module")
def in_one_go(tmp_path_factory, tiny_model):
    """A baseline with one rollout that no engine takes, its replay in one process, and what the bar was told."""
    folder, seen = tmp_path_factory.mktemp("long"), []
    rollouts = [make_rollout(number, tokens=TOKENS, group=f"g{number // 4}") for number in range(ROLLOUTS)]
    rollouts.insert(0, make_rollout(99, tokens=300))
    baseline = write_trace(folder / "baseline", rollouts, model=str(tiny_model), dtype="float32")
    replayed = replay(baseline, folder / "out", engine=V18, settings=SETTINGS, progress=lambda n, _: seen.append(n))
    return baseline, replayed, seen


@pytest.fixture
def stall(tmp_path, monkeypatch):
    """While this file exists, an engine under STALLING stops once its first rollouts have ended."""
    file = tmp_path / "stall"
    file.touch()
    monkeypatch.setenv("STALL_WHILE", str(file))
    return file


def command(baseline, out):
    settings = (f"--set={name}={value}" for name, value in STALLING.items())
    return ["replay", baseline.location, "-o", out, "--engine", V18, *settings]


def assert_equals(path, expected):
    found = Trace(path)
    assert found.finished and found.replay["skipped"] == expected.replay["skipped"]
    for one, other in zip(*(sorted(trace.rollouts(), key=lambda r: r.id) for trace in (found, expected)), strict=True):
        assert (one.id, one.group, one.token_ids.tolist()) == (other.id, other.group, other.token_ids.tolist())
        np.testing.assert_allclose(one.logprobs, other.logprobs, atol=1e-4)


def test_a_rollout_that_the_engine_refuses_is_counted_and_progress_is_steady(in_one_go):
    _, replayed, seen = in_one_go
    assert replayed.rollout_count == ROLLOUTS
    assert replayed.replay["skipped"] == {"longer than max_model_len=256; raise it with --set": 1}
    assert seen == sorted(seen) and seen[-1] == replayed.token_count
    assert any(tokens % TOKENS for tokens in seen)


def test_the_same_command_resumes_after_each_way_of_being_stopped(in_one_go, stall, tmp_path):
    baseline, expected, _ = in_one_go
    out = tmp_path / "out"
    for victim, sent, code in [("driver", signal.SIGINT, 130), ("driver", 9, -9), ("engine", 9, 2)]:
        before = whole_rollouts(out)
        with started(*command(baseline, out)) as driver:
            wait_for(lambda before=before: whole_rollouts(out) > before)
            children = driver.children(recursive=True)
            (driver if victim == "driver" else workers_of(driver)[0]).send_signal(sent)
            said = driver.communicate()[1]
        assert driver.returncode == code and "Traceback" not in said, said
        assert ("Resuming" in said) == bool(before)
        wait_for(lambda children=children: are_gone(children), seconds=60)
    assert whole_rollouts(out) < ROLLOUTS

    stall.unlink()
    replay(baseline, out, engine=V18, settings=STALLING)
    assert_equals(out, expected)


def test_two_ray_workers_of_which_one_is_lost_give_what_one_process_gives(in_one_go, stall, tmp_path):
    baseline, expected, _ = in_one_go
    out = tmp_path / "out"
    with started(*command(baseline, out), "--workers", 2) as driver:
        wait_for(lambda: whole_rollouts(out) and len(workers_of(driver)) == 2)
        children = driver.children(recursive=True)
        assert not any("dashboard.py" in word for child in children for word in child.cmdline())
        [lost, _] = workers_of(driver)
        lost.parent().kill()
        stall.unlink()
        said = driver.communicate()[1]
    assert driver.returncode == 0 and "a Ray worker was lost" in said, said
    assert_equals(out, expected)
    wait_for(lambda: are_gone(children), seconds=60)


@pytest.mark.crashes
def test_a_rollout_that_crashes_the_engine_does_not_end_the_run(tiny_model, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", seed=0)
    (adapter / "adapter_model.safetensors").write_bytes(b"cut short")
    rollouts = [make_rollout(0, lora={"name": "policy", "path": str(adapter)}), make_rollout(1)]
    baseline = write_trace(tmp_path / "baseline", rollouts, model=str(tiny_model))
    settings = SETTINGS | {"enable_lora": True, "dtype": "bfloat16"}
    replayed = quick_replay(baseline, tmp_path / "out", engine=V18, settings=settings)
    assert [rollout.id for rollout in replayed.rollouts()] == ["r1"]
    assert replayed.replay["skipped"] == {"they crash the engine": 1}
