"""The writing side of the recorder, fed by a stand-in; tests/recorder/vllm has the real engines."""

import resource
from contextlib import contextmanager
from functools import partialmethod

import msgspec
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltape.recorder.writing import queue as queue_module
from rolltape.recorder.writing.writer import StepBatch, StepWriter
from rolltape.traces import writer as live
from rolltape.traces.engine import Engine
from rolltape.traces.format.frames import FrameFile
from rolltape.traces.format.journal import Assembly, End, Steps
from rolltape.traces.reader import Trace
from rolltape.traces.recovery import seal
from rolltape.traces.rollout import from_batch
from tests.recorder.stand_in import (
    advance,
    assert_true_to_the_feed,
    feed,
    open_queue,
    start,
    step_of,
    stored_tokens,
    wait_until,
)
from tests.support import cli, cli_json


@pytest.fixture(autouse=True)
def quick_flushes(monkeypatch):
    monkeypatch.setattr(queue_module, "FLUSH_SECONDS", 0.01)
    monkeypatch.setattr(StepWriter, "__init__", partialmethod(StepWriter.__init__, batch_tokens=500))


@given(st.data())
def test_steps_in_any_interleaving_assemble_into_their_rollouts(data):
    top_ks = data.draw(st.lists(st.integers(0, 3), min_size=1, max_size=5))
    expected = [[] for _ in top_ks]
    first, spacing = data.draw(st.sampled_from([(0, 1), (2**16 - 2, 1), (5, 2**16)]))
    batch, parts = StepBatch(), []

    def flush():
        parts.append(Steps.decode(batch.to_steps(0, forced=False).encode(0))[0])
        batch.clear()

    for number, top_k in enumerate(top_ks):
        batch.add(msgspec.structs.replace(start(first + number * spacing, top_k), handle=number))
    for step in range(data.draw(st.integers(0, 8))):
        keys = data.draw(st.lists(st.integers(0, len(top_ks) - 1), min_size=1, max_size=4))
        dtype = data.draw(st.sampled_from([np.int32, np.int64]))
        values = 1000 * step + np.arange(len(keys) * 4, dtype=dtype).reshape(-1, 4)
        values = values[:, : 1 + max(top_ks[key] for key in keys)]
        if data.draw(st.booleans()):
            flush()
        batch.add(step_of(keys, step // 3, values, values))
        for key, row in zip(keys, values.tolist(), strict=True):
            expected[key].append((row[0], step // 3, row[1 : 1 + top_ks[key]]))
    limits = [data.draw(st.integers(0, 20)) for _ in top_ks]
    batch.add(End(first, 0, "abort", None))
    for number, limit in enumerate(limits):
        batch.add(End(first + number * spacing, limit, "stop", None))
    batch.add(step_of([0], 9, np.ones(1), np.ones(1)))  # after its end
    flush()

    keys = sorted((assembly := Assembly(parts)).started)
    # As if carried over to the next journal.
    carried = Assembly([Steps.decode(assembly.steps(keys).encode(0))[0]])
    assert carried.batch(keys) == assembly.batch(keys)
    for rollout, rows, limit in zip(from_batch(assembly.batch(keys)), expected, limits, strict=True):
        tops = [[]] * len(rollout.token_ids) if rollout.top_ids is None else rollout.top_ids.tolist()
        assert list(zip(rollout.token_ids, rollout.token_versions(), tops, strict=True)) == rows[:limit]
        assert rollout.finish_reason == "stop"


def test_a_trace_can_be_read_while_it_grows(tmp_path):
    queue, seen = open_queue(tmp_path), []
    steps = feed(queue)
    wait_until(lambda: (tmp_path / "manifest.json").exists())
    for _ in range(30):
        total = advance(steps, 40)
        seen.append(sum(len(rollout.token_ids) for rollout in assert_true_to_the_feed(Trace(tmp_path))))
    queue.close(None)
    assert seen == sorted(seen)
    assert Trace(tmp_path).finished
    assert Trace(tmp_path).token_count == total
    assert len(Trace(tmp_path).chunks) > 3
    assert_true_to_the_feed(Trace(tmp_path))


def test_a_writer_that_dies_between_any_two_writes_doubles_and_loses_nothing(tmp_path, monkeypatch):
    """Reads the trace after every write, which is what a kill at that moment would leave."""
    write, counts = FrameFile._write_at, []

    def write_and_read(*arguments):
        offset = write(*arguments)
        counts.append(sum(len(rollout.token_ids) for rollout in assert_true_to_the_feed(Trace(tmp_path))))
        return offset

    monkeypatch.setattr(FrameFile, "_write_at", write_and_read)
    writer, batch = live.LiveWriter(tmp_path, Engine(), batch_tokens=500), StepBatch()
    batch.put = lambda item, size=0: batch.add(item)
    steps = feed(batch, batch=8)
    for _ in range(12):
        total = advance(steps, 100)
        writer.append(batch.to_steps(0, forced=False))
        batch.clear()
        if writer.journal_is_full:
            writer.store_ended()
    assert counts == sorted(counts)
    assert counts[-1] == total
    assert writer.writer.stored

    monkeypatch.undo()
    whole = [rollout.id for rollout in Trace(tmp_path).rollouts() if rollout.finish_reason == "length"]
    seal(tmp_path)
    assert Trace(tmp_path).finished
    assert [rollout.id for rollout in Trace(tmp_path).rollouts()] == whole


@contextmanager
def files_limited_to(size, queue):
    """The kernel then refuses writes as it does on a full disk."""
    before = resource.prlimit(queue.writer.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(queue.writer.pid, resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.prlimit(queue.writer.pid, resource.RLIMIT_FSIZE, before)


def test_a_disk_that_is_full_for_a_while_loses_nothing(tmp_path, capsys):
    queue = open_queue(tmp_path)
    steps = feed(queue)
    wait_until(lambda: advance(steps, 1) and stored_tokens(tmp_path))
    with files_limited_to(3000, queue):
        total = advance(steps, 500)
        wait_until(lambda: queue._disk_error)
    queue.close(None)
    assert "cannot write" in capsys.readouterr().err
    assert (Trace(tmp_path).token_count, Trace(tmp_path).dropped) == (total, {})
    assert_true_to_the_feed(Trace(tmp_path))


def test_what_a_full_disk_cost_is_counted_and_shown(tmp_path, capsys):
    queue = open_queue(tmp_path)
    steps = feed(queue)
    total = advance(steps, 50)
    wait_until(lambda: stored_tokens(tmp_path) == total)
    with files_limited_to(3000, queue):
        advance(steps, 500)
        queue.close(None)
    ((reason, count),) = cli_json("info", tmp_path)["dropped"].items()
    assert "File too large" in reason
    assert count > 100
    assert f"lacks {count} rollouts" in cli("diff", tmp_path, tmp_path).stderr


def test_a_stalled_disk_blocks_nobody_and_fills_only_a_bounded_buffer(tmp_path, monkeypatch, request):
    monkeypatch.setattr(queue_module, "MAX_UNSAVED_BYTES", 100_000)
    queue = open_queue(tmp_path)
    (writer := psutil.Process(queue.writer.pid)).suspend()
    request.addfinalizer(writer.resume)
    steps = feed(queue)
    assert next(total for total in steps if queue.refusal) < 100_000 / 16
    assert queue.refusal == "the disk was too slow"
    writer.resume()
    wait_until(lambda: not queue.refusal)
    queue.close(None)


def test_the_size_cap_counts_every_writer(tmp_path):
    first = open_queue(tmp_path)
    advance(feed(first), 1000)
    first.close(None)
    second = open_queue(tmp_path, max_bytes=10_000)
    advance(feed(second), 1)
    wait_until(lambda: second.capped)
    second.close(None)
    assert len({rollout.id for rollout in Trace(tmp_path).rollouts()}) == Trace(tmp_path).rollout_count
