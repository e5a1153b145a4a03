import math

import pyarrow as pa
import pytest

from rolltape.traces.engine import Engine, Event
from rolltape.traces.errors import DamagedTraceError
from rolltape.traces.format.schema import EVENTS
from rolltape.traces.info import summarize
from rolltape.traces.reader import Trace
from rolltape.traces.writer import TraceWriter
from tests.support import make_rollout

FILE = "writer-0000/events.arrows.zst"
THREE = [
    Event(1.0, "weights", 1, {"changed": False, "prefix_cache_kept": True}),
    Event(2.0, "label", 1, {"changed": True, "prefix_cache_kept": True, "label": math.inf}),
    Event(3.0, "weights", 2, {"changed": True, "prefix_cache_kept": False}),
]


@pytest.fixture
def writer(tmp_path):
    """Unfinished, with a frame for each event, as a recorder writes them."""
    writer = TraceWriter(tmp_path, Engine())
    writer.add(make_rollout(0))
    writer.flush()
    for event in THREE:
        writer.add_events([event])
    yield writer
    writer.close()


def test_a_snapshot_answers_for_the_events_that_it_began_with(tmp_path, writer):
    (before,) = Trace(tmp_path).sources
    stale = Event(4.0, "weights", 2, {"changed": True, "prefix_cache_kept": True})
    writer.add_events([stale])
    (after,) = Trace(tmp_path).sources

    assert (before.events, after.events) == (THREE, [*THREE, stale])
    assert (before.updates, after.updates) == ({1: THREE[0], 2: THREE[2]}, {1: THREE[0], 2: stale})
    assert (before.kept_stale_cache, after.kept_stale_cache) == (False, True)
    assert before.event_counts == {"weights": 2, "label": 1}
    assert before.updates.get(3) is None


def test_a_source_without_events(tmp_path):
    TraceWriter(tmp_path, Engine()).close()
    (source,) = Trace(tmp_path).sources
    assert (source.events, source.updates, source.event_counts, source.kept_stale_cache) == ([], {}, {}, False)


def test_an_event_that_was_half_written_is_never_seen(tmp_path, writer):
    whole = (tmp_path / FILE).read_bytes()
    (tmp_path / FILE).write_bytes(whole[:-5])
    trace = Trace(tmp_path)
    (tmp_path / FILE).write_bytes(whole)
    assert trace.sources[0].events == THREE[:2]


def assert_damaged_after_three_events(path):
    assert Trace(path).rollout_count == 1
    for member in ("events", "updates", "event_counts", "event_table", "kept_stale_cache"):
        with pytest.raises(DamagedTraceError, match=FILE):
            getattr(Trace(path).sources[0], member)
    with pytest.raises(DamagedTraceError, match=FILE):
        summarize(Trace(path), list_events=False)

    salvaged = Trace(path, salvage=True)
    assert [FILE in damage for damage in salvaged.damage] == [True]
    assert salvaged.sources[0].events == THREE


@pytest.mark.parametrize("where", ["marker", "rows", "content", "checksum"])
def test_damage_is_an_error_on_first_use_and_salvage_lists_it_at_once(tmp_path, writer, where):
    start = (tmp_path / FILE).stat().st_size
    writer.add_events([Event(4.0, "pause", 2)])
    data = bytearray((tmp_path / FILE).read_bytes())
    data[{"marker": start, "rows": start + 12, "content": start + 60, "checksum": -1}[where]] ^= 1
    (tmp_path / FILE).write_bytes(data)
    assert_damaged_after_three_events(tmp_path)


@pytest.mark.parametrize("details", [None, "[]", "{", "{}{}", '{"a":%s}' % ("1" * 5000)], ids=range(5))
def test_an_invalid_event_is_damage(tmp_path, writer, details):
    row = {"time": 4.0, "kind": "pause", "weight_version": 2, "details": details}
    writer.add_event_batches([pa.RecordBatch.from_pylist([row], EVENTS)])
    assert_damaged_after_three_events(tmp_path)
