"""The life and death of the writing process, fed by a stand-in."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from rolltape.recorder.vllm.settings import plain
from rolltape.recorder.writing import process as writing_process
from rolltape.recorder.writing import queue as queue_module
from rolltape.traces.format.journal import End
from rolltape.traces.reader import Trace
from tests.recorder.stand_in import advance, assert_true_to_the_feed, feed, open_queue, start, stored_tokens, wait_until
from tests.support import cli

OPENING = """
import os, signal, sys, time
from tests.recorder.stand_in import *
queue = open_queue(sys.argv[1])
steps = feed(queue)
print(queue.writer.pid, flush=True)
"""


@pytest.fixture(autouse=True)
def quick_flushes(monkeypatch):
    monkeypatch.setattr(queue_module, "FLUSH_SECONDS", 0.01)


@contextmanager
def engine_running(code, trace):
    command = [sys.executable, "-c", OPENING + code, trace]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], start_new_session=True, **pipes) as engine:
        try:
            yield engine, psutil.Process(int(engine.stdout.readline()))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(engine.pid, signal.SIGKILL)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def kill(process):
    process.kill()
    wait_until(lambda: has_ended(process))


def test_it_ends_with_a_killed_engine_though_it_is_stuck_and_a_fork_lives_on(tmp_path):
    code = """
if not os.fork():
    time.sleep(600)
print(flush=True)
time.sleep(600)
"""
    # Reading this manifest blocks for ever, as on a stalled disk.
    os.mkfifo(tmp_path / "manifest.json")
    with engine_running(code, tmp_path) as (engine, writer):
        engine.stdout.readline()
        assert not has_ended(writer)
        engine.kill()
        wait_until(lambda: has_ended(writer))


def test_it_is_no_child_of_the_engine_and_outlasts_signals_to_the_whole_job(tmp_path):
    with engine_running("input(); print(advance(steps, 50)); queue.close(None)", tmp_path) as (engine, writer):
        assert not psutil.Process(engine.pid).children(recursive=True)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            writer.send_signal(number)
        total = int(engine.communicate(b"\n")[0])
        wait_until(lambda: has_ended(writer))
    assert (Trace(tmp_path).finished, Trace(tmp_path).token_count) == (True, total)


def test_its_death_spares_an_engine_that_dies_of_broken_pipes(tmp_path):
    code = "signal.signal(signal.SIGPIPE, signal.SIG_DFL); print(flush=True); input(); queue.close(None)"
    with engine_running(code, tmp_path) as (engine, writer):
        engine.stdout.readline()
        kill(writer)
        engine.communicate(b"\n")
        assert engine.returncode == 0


def test_its_death_keeps_what_was_stored_and_counts_each_lost_rollout_once(tmp_path, capsys):
    queue = open_queue(tmp_path)
    total = advance(feed(queue), 50)
    wait_until(lambda: stored_tokens(tmp_path) == total)
    (writer := psutil.Process(queue.writer.pid)).suspend()
    ended, in_flight = start(1000), start(1001)
    in_flight.started = True
    for item in (ended, in_flight, End(ended.key, 0, "abort", None)):
        queue.put(item)
    kill(writer)
    wait_until(lambda: queue.refusal)
    queue.cut_short(in_flight, queue.refusal)
    queue.close(None)
    assert "NOT being recorded any more: its writing process has ended" in capsys.readouterr().err
    trace = Trace(tmp_path)
    assert (trace.finished, trace.token_count, trace.dropped) == (False, total, {queue.failure: 2})
    assert_true_to_the_feed(trace)


def test_the_next_recording_reuses_it_unless_it_has_died(tmp_path, monkeypatch):
    def record(folder):
        folder.mkdir()
        monkeypatch.chdir(folder)
        total = advance(feed(queue := open_queue("trace")), 5)
        queue.close(None)
        assert (Trace(folder / "trace").finished, stored_tokens(folder / "trace")) == (True, total)
        return psutil.Process(queue.writer.pid)

    first = record(tmp_path / "first")
    assert record(tmp_path / "second") == first
    kill(first)
    assert record(tmp_path / "third") != first


def test_it_is_not_pinned_to_the_engines_core(tmp_path, monkeypatch, request):
    cores = os.sched_getaffinity(0)
    request.addfinalizer(lambda: os.sched_setaffinity(0, cores))
    monkeypatch.setattr(writing_process, "_idle", [])
    os.sched_setaffinity(0, {min(cores)})
    (queue := open_queue(tmp_path)).close(None)
    assert (os.sched_getaffinity(queue.writer.pid), os.sched_getaffinity(0)) == (cores, {min(cores)})


@pytest.mark.parametrize("python", ["/no/such/python", "/bin/false"])
def test_a_process_that_cannot_start_is_reported(tmp_path, monkeypatch, capsys, python):
    monkeypatch.setattr(writing_process, "_idle", [])
    monkeypatch.setattr(sys, "executable", python)
    queue = open_queue(tmp_path)
    queue.close(None)
    assert queue.refusal
    assert "NOT being recorded any more: its writing process" in capsys.readouterr().err


def test_it_needs_none_of_the_engines_classes(tmp_path):
    class Version(str):
        pass

    queue, rollout = open_queue(tmp_path), start(0)
    rollout.params, rollout.cache_salt = Version("unpicklable"), plain(Version("1.0"))
    queue.put(rollout)
    queue.close(None)
    assert [rollout.cache_salt for rollout in Trace(tmp_path).rollouts()] == ["1.0"]


def test_it_finishes_the_trace_of_an_engine_that_could_not_wait_for_the_disk(tmp_path):
    # It loads in the writing process too. Each sync then takes as long as vLLM waits for an engine core to stop.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\nif 'rolltape.recorder.writing.process' in sys.orig_argv:\n"
        f"    os.fsync = lambda _: time.sleep(5 * os.path.exists({str(tmp_path / 'trace/writer-0000/.finishing')!r}))"
    )
    code = """
print(advance(steps, 50), flush=True)
queue.close(timeout=0)
wait_until(Path(sys.argv[1], "writer-0000", ".finishing").exists)
"""
    command = ["record", "-o", tmp_path / "trace", "--", sys.executable, "-c", OPENING + code, tmp_path / "trace"]
    done = cli(*command, cwd=Path(__file__).parents[3], env={"PYTHONPATH": str(tmp_path)})
    trace = Trace(tmp_path / "trace")
    assert (trace.finished, trace.token_count) == (True, int(done.stdout.split()[1]))
    assert "unfinished" not in done.stderr


@pytest.mark.parametrize(("then", "finished"), [("pass", True), ("next(steps)", False), ("queue.drop('full')", False)])
def test_an_engine_that_is_killed_while_idle_leaves_a_finished_trace(tmp_path, then, finished):
    code = f"""
advance(steps, 50)
queue.mark_idle()
wait_until(lambda: queue._saved_bytes == queue._put_bytes)
{then}
os.kill(os.getpid(), signal.SIGKILL)
"""
    with engine_running("input()" + code, tmp_path) as (engine, writer):
        engine.communicate(b"\n")
        wait_until(lambda: has_ended(writer))
    assert Trace(tmp_path).finished == finished
    assert_true_to_the_feed(Trace(tmp_path))
