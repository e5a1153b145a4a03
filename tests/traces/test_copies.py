"""Traces that were copied in part, mixed up, or written by a later release."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from rolltape.traces.engine import Engine
from rolltape.traces.errors import DamagedTraceError
from rolltape.traces.format import schema
from rolltape.traces.format.frames import ArrowFile, FrameFile
from rolltape.traces.format.journal import Steps
from rolltape.traces.reader import Trace
from rolltape.traces.recovery import seal
from rolltape.traces.rollout import to_batch
from rolltape.traces.storage import layout, manifest
from rolltape.traces.writer import TraceWriter
from tests.support import make_rollout, write_trace

SEGMENT = layout.segment_name(0)


def ids(trace):
    return [rollout.id for rollout in trace.rollouts()]


@pytest.fixture
def trace(tmp_path):
    for number in range(3):
        write_trace(tmp_path / "trace", [make_rollout(number)])
    write_trace(tmp_path / "other", [make_rollout(9)])
    return tmp_path / "trace"


def test_a_lost_last_writer_is_damage_that_a_new_writer_does_not_hide(trace):
    shutil.rmtree(trace / "writer-0002")
    with pytest.raises(DamagedTraceError, match="writer-0002 is missing"):
        Trace(trace)
    with pytest.raises(DamagedTraceError, match="writer-0002 is missing"):
        write_trace(trace, [make_rollout(3)])
    assert ids(Trace(trace, salvage=True)) == ["r0", "r1", "r3"]


@pytest.mark.parametrize(
    ("source", "target", "problem"),
    [
        ("other/writer-0000", "writer-0003", "belongs to another trace"),
        ("trace/writer-0001", "writer-0003", "was written as writer-0001"),
        (f"other/writer-0000/{SEGMENT}", f"writer-0000/{layout.segment_name(1)}", "is not one of the files"),
    ],
)
def test_a_part_from_elsewhere_is_damage_and_salvage_leaves_it_out(trace, source, target, problem):
    source = trace.parent / source
    (shutil.copytree if source.is_dir() else shutil.copy)(source, trace / target)
    with pytest.raises(DamagedTraceError, match=f"{target} {problem}"):
        Trace(trace)
    assert ids(Trace(trace, salvage=True)) == ["r0", "r1", "r2"]


def test_backups_are_ignored(trace):
    shutil.copy(trace / "writer-0000" / SEGMENT, trace / "writer-0000" / f"{SEGMENT}.bak")
    shutil.copytree(trace / "writer-0001", trace / "writer-0001.bak")
    assert (ids(Trace(trace)), Trace(trace).warnings()) == (["r0", "r1", "r2"], [])


def test_a_manifest_that_claims_endless_writers_is_refused(trace):
    manifest.update_manifest(trace, writers=10**15)
    assert len(Trace(trace, salvage=True).damage) == 16


@pytest.mark.parametrize("stored", ["format-1", "format-2-live"])
def test_a_trace_of_an_earlier_release_can_be_added_to_and_sealed(tmp_path, stored):
    path = shutil.copytree(Path(__file__).with_name(stored), tmp_path / "trace")
    whole = [rollout.id for rollout in Trace(path).rollouts() if rollout.finish_reason != "partial"]
    events = [source.events for source in Trace(path).sources]
    write_trace(path, [make_rollout(7)])
    seal(path)
    assert (ids(Trace(path)), Trace(path).finished) == ([*whole, "r7"], True)
    assert [source.events for source in Trace(path).sources] == [*events, []]


def test_writers_that_begin_a_trace_at_once_agree_on_it(tmp_path):
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda number: write_trace(tmp_path / "trace", [make_rollout(number)]), range(16)))
    trace = Trace(tmp_path / "trace")
    assert (trace.rollout_count, trace.manifest["writers"]) == (16, 16)
    assert not list((tmp_path / "trace").rglob(".*"))


@pytest.fixture
def from_a_later_release(tmp_path):
    folder = TraceWriter(tmp_path, Engine()).path
    batch = to_batch([make_rollout(0), make_rollout(1, finish_reason="partial")]).append_column("new", pa.array([5, 6]))
    ArrowFile(folder / SEGMENT, batch.schema).append([batch])
    events = pa.record_batch([[1.0], ["label"], pa.array([0], pa.int32()), ["{}"], [7]], [*schema.EVENTS.names, "new"])
    ArrowFile(folder / layout.EVENTS_FILE, events.schema).append([events])
    steps = Steps([], [], [], np.zeros((0, 3), np.int32), {"new": np.zeros(0, np.int32)})
    FrameFile(folder / layout.JOURNAL_FILE).write([(steps.encode(2), 0, 0)])
    manifest.write_json(folder / "writer.json", manifest.read_json(folder / "writer.json") | {"new": 8})
    (folder / "routing.bin").write_bytes(b"experts")
    return folder


def assert_sealed_and_kept(folder):
    def stored(name):
        return pa.ipc.open_stream(pa.input_stream(folder / name)).read_all()["new"].to_pylist()

    assert (ids(Trace(folder.parent)), Trace(folder.parent).finished) == (["r0"], True)
    assert (stored(SEGMENT), stored(layout.EVENTS_FILE)) == ([5], [7])
    assert manifest.read_json(folder / "writer.json")["new"] == 8
    assert (folder / "routing.bin").read_bytes() == b"experts"
    assert (folder / layout.JOURNAL_FILE).exists()
    assert sorted(entry.name for entry in folder.parent.iterdir()) == ["manifest.json", "writer-0000"]


def test_sealing_keeps_what_it_does_not_know(from_a_later_release):
    seal(from_a_later_release.parent)
    assert_sealed_and_kept(from_a_later_release)


@pytest.mark.parametrize("renames", range(5))
def test_sealing_that_is_interrupted_can_be_repeated(from_a_later_release, monkeypatch, renames):
    left, rename = iter(range(renames)), Path.rename

    def rename_or_stop(*paths):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return rename(*paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename_or_stop)
        seal(from_a_later_release.parent)
    seal(from_a_later_release.parent)
    assert_sealed_and_kept(from_a_later_release)
