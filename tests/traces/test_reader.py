import pytest

from rolltape.traces.engine import Engine
from rolltape.traces.errors import DamagedTraceError
from rolltape.traces.format.journal import Start, Steps
from rolltape.traces.reader import Trace
from rolltape.traces.rollout import to_batch
from rolltape.traces.storage.manifest import read_json, write_json
from rolltape.traces.writer import LiveWriter, TraceWriter
from tests.support import make_rollout, write_trace


def test_chunks_that_are_new_since_an_earlier_snapshot(tmp_path):
    first, second = TraceWriter(tmp_path, Engine()), TraceWriter(tmp_path, Engine())
    for number, writer in enumerate([first, second]):
        writer.add_batch(to_batch([make_rollout(number)]))
    LiveWriter(tmp_path, Engine()).append(Steps([Start(0, "in flight")], [b""], []))
    earlier = Trace(tmp_path)

    first.add_batch(to_batch([make_rollout(2)]))
    assert Trace(tmp_path).chunk_numbers_in(earlier) == [0, None, 1, None]
    assert earlier.chunk_numbers_in(None) == [None] * 3


def test_every_chunk_of_another_trace_is_new(tmp_path):
    for name in ("one", "other"):
        write_trace(tmp_path / name, [make_rollout(0)])
    assert Trace(tmp_path / "one").chunk_numbers_in(Trace(tmp_path / "other")) == [None]


@pytest.mark.parametrize(
    ("file", "change", "field"),
    [
        ("manifest.json", {"replay": {"complete": "yes"}}, "replay.complete"),
        ("writer-0000/writer.json", {"engine": {"dtype": 16}}, "engine.dtype"),
        ("writer-0000/dropped.json", {"rollouts": {"why": None}}, "rollouts"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(tmp_path, file, change, field):
    write_trace(tmp_path, [make_rollout(0)])
    write_json(tmp_path / file, read_json(tmp_path / file) | change)
    with pytest.raises(DamagedTraceError, match=f"{file} holds a value of the wrong type.*{field}.*--salvage"):
        Trace(tmp_path)
    assert Trace(tmp_path, salvage=True).rollout_count == 1
