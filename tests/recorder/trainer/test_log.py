"""Pairing, on made-up recordings. test_grpo.py does the same with torch, TRL and vLLM."""

import errno
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from rolltape.analysis.compare import compare
from rolltape.recorder.trainer import log as trainer_log
from rolltape.recorder.trainer.index import choose
from rolltape.recorder.trainer.log import TrainerLog
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.writer import TraceWriter
from tests.support import make_rollout, write_trace


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(trainer_log, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(trainer_log, "SETTLE_SECONDS", 0.02)


def padded(rollouts):
    """As TRL and verl pad: prompts on the left, completions on the right, logprobs for the completions alone."""
    prompt = max(len(r.prompt_token_ids) for r in rollouts) + 1
    width = max(len(r.token_ids) for r in rollouts) + 1
    ids = np.full((len(rollouts), prompt + width), -1)
    logprobs = np.full((len(rollouts), width), -77.0)
    for row, r in enumerate(rollouts):
        ids[row, prompt - len(r.prompt_token_ids) : prompt + len(r.token_ids)] = [*r.prompt_token_ids, *r.token_ids]
        logprobs[row, : len(r.token_ids)] = r.logprobs
    return np.maximum(ids, 0), ids >= 0, ids[:, prompt:] >= 0, logprobs


def paired(recording):
    return [rollout.id for rollout in Trace(recording / "trainer").rollouts()]


def test_a_shuffled_subset_pairs_and_its_rewards_reach_the_metrics(tmp_path):
    rollouts = [make_rollout(n, tokens=3 + n, prompt_token_ids=np.arange(1 + n)) for n in range(6)]
    write_trace(tmp_path, rollouts, model="m")
    with TrainerLog(tmp_path, dtype="torch.float32") as log:
        log.add(*padded([rollouts[4], rollouts[0], rollouts[2]]), rewards=[1, 0, 0.5], weight_version=7)
    comparison = compare(tmp_path, log.path)
    assert paired(tmp_path) == ["r4", "r0", "r2"]
    assert comparison.verdict != "diverged"
    assert (comparison.metrics["max_abs_diff"], comparison.metrics["candidate_reward"]) == (0, 0.5)
    trainer = Trace(log.path)
    assert (trainer.engine.dtype, trainer.engine.model, trainer.finished) == ("float32", "m", True)
    assert next(trainer.rollouts()).versions.tolist() == [7]


def test_equal_completions_go_to_one_rank_each(tmp_path):
    twins = [make_rollout(0, id=f"twin{n}") for n in range(12)]
    write_trace(tmp_path, twins)

    def rank(_):
        with TrainerLog(tmp_path) as log:
            log.add(*padded(twins[:3]))

    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(rank, range(4)))
    assert sorted(paired(tmp_path)) == sorted(twin.id for twin in twins)


def test_an_equal_completion_of_another_step_is_not_taken(tmp_path):
    now = time.time()
    steps = [make_rollout(0, id=f"step{n}", time=now + age) for n, age in enumerate([-900, -600, -300, 3600])]
    steps[0].logprobs = steps[0].logprobs * 2
    write_trace(tmp_path, steps)
    with TrainerLog(tmp_path) as log:
        log.add(*padded(steps[2:3]), engine_logprobs=padded(steps[:1])[3])
        log.add(*padded(steps[2:3]))
    assert paired(tmp_path) == ["step0", "step2"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_logging_before_the_recorder_has_written(tmp_path, monkeypatch):
    def noting_misses(*arguments):
        if (found := choose(*arguments)) is None:
            missed.set()
        return found

    missed = threading.Event()
    monkeypatch.setattr(trainer_log, "choose", noting_misses)
    monkeypatch.setenv("ROLLTAPE_RECORD", str(tmp_path / "run"))
    with TrainerLog() as log, TraceWriter(tmp_path / "run", Engine()) as recorder:
        for step in range(2):
            missed.clear()
            log.add(*padded([make_rollout(step)]))
            wait_until(missed.is_set)

            recorder.add(make_rollout(step))
            recorder.flush()
            wait_until(lambda step=step: len(paired(tmp_path / "run")) > step)
        assert paired(tmp_path / "run") == ["r0", "r1"]


def test_each_turn_of_an_episode_is_one_rollout(tmp_path):
    first = make_rollout(0, 2, prompt_token_ids=[1, 2], token_ids=[3, 4])
    write_trace(tmp_path, [first, make_rollout(1, 1, prompt_token_ids=[1, 2, 3, 4, 5], token_ids=[6])])
    with TrainerLog(tmp_path) as log:
        shifted = [[-9, -1, -2, -9, -3, -9]]
        log.add([[1, 2, 3, 4, 5, 6, 0]], [[1] * 6 + [0]], [[0, 0, 1, 1, 0, 1, 0]], shifted)
    assert [(r.id, r.logprobs.tolist()) for r in Trace(log.path).rollouts()] == [("r0", [-1, -2]), ("r1", [-3])]


def test_packed_sequences(tmp_path):
    write_trace(tmp_path, [make_rollout(n, 2, prompt_token_ids=[n], token_ids=[5, 6]) for n in range(2)])
    with TrainerLog(tmp_path) as log:
        packing = {"position_ids": [[0, 1, 2, 0, 1, 2]], "rewards": [[1, 1, 1, 0, 0, 0]]}
        log.add([[1, 5, 6, 0, 5, 6]], [[1] * 6], [[0, 1, 1, 0, 1, 1]], [[-1, -2, -9, -3, -4]], **packing)
    found = [(r.id, r.logprobs.tolist(), r.reward) for r in Trace(log.path).rollouts()]
    assert found == [("r1", [-1, -2], 1), ("r0", [-3, -4], 0)]


def test_changed_tokens_are_shown_or_counted(tmp_path, caplog):
    rollouts = [make_rollout(n) for n in range(3)]
    write_trace(tmp_path, rollouts)
    doubled_bos = replace(rollouts[0], prompt_token_ids=[1, *rollouts[0].prompt_token_ids])
    no_eos = replace(rollouts[1], token_ids=rollouts[1].token_ids[:-1], logprobs=rollouts[1].logprobs[:-1])
    with TrainerLog(tmp_path) as log:
        log.add(*padded([doubled_bos, no_eos, rollouts[2], rollouts[2], make_rollout(9)]))
    assert {"prompt-differs", "length-differs"} <= {f.code for f in compare(tmp_path, log.path).summary.findings}
    assert Trace(log.path).dropped == {trainer_log.REPEATED: 1, trainer_log.UNRECORDED: 1}
    assert trainer_log.UNRECORDED in caplog.text


def test_a_warning_comes_once_and_says_what_to_do(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    write_trace(tmp_path, [make_rollout(step) for step in range(3)])
    monkeypatch.setattr("os.pwrite", full)
    with TrainerLog(tmp_path) as log:
        for step in range(3):
            log.add(*padded([make_rollout(step)]))
            # With salvage, since the counts are overwritten in place and may be read half-written.
            wait_until(lambda step=step: sum(Trace(log.path, salvage=True).dropped.values()) > step)
    assert Trace(log.path).dropped == {trainer_log.FAILED: 3}
    [warning] = caplog.messages
    assert "No space left on device. Make room" in warning


def test_ranks_pair_on_a_mount_without_flock(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    twins = [make_rollout(0, id=f"twin{n}") for n in range(2)]
    write_trace(tmp_path, twins)
    monkeypatch.setattr("fcntl.flock", unsupported)
    with TrainerLog(tmp_path) as one, TrainerLog(tmp_path) as other:
        one.add(*padded(twins[:1]))
        other.add(*padded(twins[:1]))
    assert sorted(paired(tmp_path)) == ["twin0", "twin1"]


def test_a_failed_read_of_the_recording_is_tried_again(tmp_path, monkeypatch):
    def stale(_):
        monkeypatch.setattr(Trace, "_open", real)
        raise OSError(116, "Stale file handle")

    write_trace(tmp_path, [make_rollout(0)])
    real = Trace._open
    monkeypatch.setattr(Trace, "_open", stale)
    with TrainerLog(tmp_path) as log:
        log.add(*padded([make_rollout(0)]))
    assert paired(tmp_path) == ["r0"]


def test_a_full_disk_does_not_stop_training(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    write_trace(tmp_path, [make_rollout(0)])
    monkeypatch.setattr("os.pwrite", full)
    with TrainerLog(tmp_path) as log:
        log.add(*padded([make_rollout(0)]))
    assert Trace(log.path).dropped == {trainer_log.FAILED: 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logprobs": [[-1.0]]}, "logprobs has 1 columns, too few"),
        ({"logprobs": [[[-1.0]] * 3]}, r"logprobs must be numbers of shape \[batch, tokens\]"),
        ({"attention_mask": [[1, 1]]}, "attention_mask has shape"),
        ({"completion_mask": [[-0.5, -1.0]]}, "order of the arguments"),
        ({"input_ids": [[1, 2, 3], [1]]}, r"does not fit input_ids' \[2, 1 to 3\]"),
        ({"logprobs": [[-1.0] * 4]}, "logprobs has 4 columns in row 0"),
        ({"completion_mask": [[1, 0, 0]]}, "leaves row 0 no prompt"),
        ({"cu_seqlens": [0, 4]}, "cu_seqlens must rise"),
        ({"rewards": [1, 2]}, "rewards has shape"),
    ],
)
def test_wrong_shapes_are_named(tmp_path, change, message):
    write_trace(tmp_path, [])
    batch = {"input_ids": [[1, 2, 3]], "attention_mask": [[1] * 3], "completion_mask": [[1, 1]], "logprobs": [[-1, -2]]}
    with TrainerLog(tmp_path) as log, pytest.raises(RolltapeError, match=message):
        log.add(**batch | change)


def test_without_a_recording(tmp_path, monkeypatch):
    monkeypatch.delenv("ROLLTAPE_RECORD", raising=False)
    with pytest.raises(RolltapeError, match="rolltape record"):
        TrainerLog()
    with pytest.raises(RolltapeError, match="no trace at"):
        TrainerLog(tmp_path / "typo")


def test_it_closes_at_exit_and_imports_little(tmp_path):
    write_trace(tmp_path, [make_rollout(0, 1, prompt_token_ids=[1], token_ids=[2])])
    program = f"""
import sys, rolltape
rolltape.TrainerLog({str(tmp_path)!r}).add([[1, 2]], [[1, 1]], [[1]], [[-1.0]])
assert not {{"torch", "duckdb", "textual", "typer", "orjson"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert paired(tmp_path) == ["r0"]
    assert Trace(tmp_path / "trainer").finished


def test_the_plugin_does_not_import_it():
    program = """
import sys, rolltape.recorder.plugin, rolltape.recorder.vllm.recording, rolltape.recorder.writing.writer
assert "rolltape.recorder.trainer" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
