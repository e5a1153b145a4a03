import json
from operator import attrgetter

import duckdb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltape.traces.engine import Engine, Event
from rolltape.traces.errors import RolltapeError
from rolltape.traces.export import export
from rolltape.traces.importers.dumps import import_dumps
from rolltape.traces.reader import Trace
from rolltape.traces.rollout import Rollout
from rolltape.traces.storage.manifest import update_manifest
from rolltape.traces.writer import TraceWriter
from tests.support import assert_same_rollouts, cli, make_rollout, write_trace
from tests.traces.importers.dumps import PLAIN, write_lines

NOISE = {"bfloat16": {"body": 0.05, "tail": 9.5, "tokens": 4000}}
SUFFIXES = [".jsonl", ".jsonl.zst", ".jsonl.gz", ".parquet"]
INTEGERS = st.integers(0, 2**31 - 1)
FLOATS = st.floats(width=32) | st.sampled_from([-9999.0, -np.inf, np.nan, -1.0])


@st.composite
def rollouts(draw):
    tokens = draw(st.integers(0, 5))

    def array(elements, dtype, size=tokens):
        return np.array(draw(st.lists(elements, min_size=size, max_size=size)), dtype)

    rollout = Rollout("", array(INTEGERS, np.int32, 2), array(INTEGERS, np.int32), array(FLOATS, np.float32))
    unknown = array(st.booleans(), bool)
    starts = np.array(sorted(draw(st.sets(st.integers(0, tokens))) | {0}), np.int32)
    width = draw(st.integers(1, 3))
    present = np.arange(width) < array(st.integers(0, width), int)[:, None]
    top = -np.sort(array(st.floats(width=32, allow_nan=False), np.float32, tokens * width).reshape(tokens, width))
    top_ids = array(INTEGERS, np.int32, tokens * width).reshape(tokens, width)
    optional = [
        {"unknown": unknown},
        {"ranks": array(INTEGERS, np.int32), "picked_ids": array(INTEGERS, np.int32)},
        {"entropies": array(FLOATS, np.float32), "preempted_at": array(INTEGERS, np.int32, 1)},
        {"top_ids": np.where(present, top_ids, -1), "top_logprobs": np.where(present, top, -np.inf)},
        {"version_starts": starts, "versions": array(INTEGERS, np.int32, len(starts))},
        {"sampling": {"temperature": 0.7, "seed": draw(st.integers(-(2**63), 2**63 - 1)), "stop": [draw(st.text())]}},
        {"lora": {"name": "adapter"}, "reward": draw(st.floats()), "time": 1.5, "cached_tokens": draw(INTEGERS)},
        {name: draw(st.text()) for name in ("request_id", "group", "cache_salt", "unreplayable", "finish_reason")},
    ]
    for fields in optional:
        vars(rollout).update(fields if draw(st.booleans()) else {})
    return rollout


@given(st.lists(rollouts(), min_size=1, max_size=3), st.sampled_from([".jsonl", ".parquet"]))
def test_every_field_of_a_rollout_survives(tmp_path_factory, drawn, suffix):
    folder = tmp_path_factory.mktemp("round")
    for number, rollout in enumerate(drawn):
        rollout.id = f"é{number}"
    trace = write_trace(folder / "before", drawn)
    export(trace, folder / f"file{suffix}")
    assert_same_rollouts(import_dumps(folder / f"file{suffix}", folder / "after").rollouts(), trace.rollouts())


def described(trace):
    return list(map(attrgetter("name", "engine", "finished", "dropped", "events"), trace.sources))


@pytest.fixture
def shared_trace(tmp_path):
    for number in range(3):
        engine = Engine("vllm", f"0.{number}", "m", runner="V0", config={"a.b": [float("inf")]}, packages={"x": "1"})
        writer = TraceWriter(tmp_path / "before", engine)
        for rollout in range(3 if number < 2 else 0):
            writer.add(make_rollout(10 * number + rollout))
        writer.add_events([Event(1.5, "weights", number, {"exact": True})])
        writer.write_dropped({"disk full": number + 1})
        writer.close(finished=number != 1)
    update_manifest(
        tmp_path / "before", replay={"mode": "free", "selected": 8, "skipped": {"too long": 2}, "noise": NOISE}
    )
    return Trace(tmp_path / "before")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_engines_events_and_notes_survive(tmp_path, shared_trace, suffix):
    export(shared_trace, tmp_path / f"file{suffix}")
    after = import_dumps(tmp_path / f"file{suffix}", tmp_path / "after")
    assert described(after) == described(shared_trace)
    assert after.replay == shared_trace.replay
    assert after.replay["noise"] == NOISE
    assert [chunk.source.name for chunk in after.chunks] == ["writer-0000", "writer-0001"]
    assert_same_rollouts(after.rollouts(), shared_trace.rollouts())


def test_shuffled_and_edited_lines_keep_their_engines(tmp_path, shared_trace):
    export(shared_trace, tmp_path / "file.jsonl")
    lines = [json.loads(line) | {"model": "other"} for line in (tmp_path / "file.jsonl").read_text().splitlines()]
    after = import_dumps(write_lines(tmp_path / "edited.jsonl", *reversed(lines)), tmp_path / "after")
    assert (after.engine.version, after.engine.model, after.engine.runner) == ("0.1", "other", "V0")
    assert after.dropped == shared_trace.dropped


def test_a_plain_file_comes_back_as_it_was(tmp_path):
    line = PLAIN | {"model": "m", "engine": {"dtype": "float32"}, "weight_version": 3, "sampling": {"top_p": 0.5}}
    line |= {"logprobs": [None, -np.inf], "top_logprobs": [[[3, -0.5]], [[9, -0.25]]], "reward": 1.0, "group": "g"}
    cli("import", write_lines(tmp_path / "in.jsonl", line), "-o", tmp_path / "trace")
    cli("export", tmp_path / "trace", "-o", tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text()) == line
    assert (tmp_path / "out.jsonl").stat().st_mode & 0o077 == 0


def test_parquet_that_duckdb_filtered_or_converted_imports(tmp_path, shared_trace):
    for suffix in (".parquet", ".jsonl"):
        export(shared_trace, tmp_path / f"all{suffix}")
        duckdb.sql(f"COPY (FROM '{tmp_path}/all{suffix}' WHERE id = 'r11') TO '{tmp_path}/one.parquet'")
        after = import_dumps(tmp_path / "one.parquet", tmp_path / "after", force=True)
        assert_same_rollouts(after.rollouts(), [make_rollout(11)])
        assert after.engine.version == "0.1"


def test_export_overwrites_nothing_unasked(tmp_path, shared_trace):
    (tmp_path / "taken.jsonl").write_text("mine")
    with pytest.raises(RolltapeError, match="--force"):
        export(shared_trace, tmp_path / "taken.jsonl")
    with pytest.raises(RolltapeError, match=r"End it in \.jsonl"):
        export(shared_trace, tmp_path / "file.csv")
    segment = next((tmp_path / "before" / "writer-0001").glob("rollouts-*"))
    segment.write_bytes(segment.read_bytes()[:-9] + bytes(9))
    with pytest.raises(RolltapeError, match="damaged"):
        export(tmp_path / "before", tmp_path / "taken.jsonl", force=True)
    assert (tmp_path / "taken.jsonl").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["before", "taken.jsonl"]


@pytest.fixture
def busy_trace(tmp_path, monkeypatch):
    """More engines than import keeps open, and limits so low that their events do not fit in one line."""
    monkeypatch.setattr("rolltape.traces.export.MAX_INLINE_EVENT_BYTES", 2**12)
    monkeypatch.setattr("rolltape.traces.export._EVENT_ROW_BYTES", 2**9)
    monkeypatch.setattr("rolltape.traces.importers.jsonl.MAX_LINE_BYTES", 2**13)
    monkeypatch.setattr("rolltape.traces.importers.destination._MAX_OPEN_WRITERS", 2)

    for number in range(5):
        with TraceWriter(tmp_path / "before", Engine("vllm", f"0.{number}", "m", runner="V0")) as writer:
            if number < 4:
                writer.add(make_rollout(number))
            details = {"engine": number, "text": 'é"\n', "lora": None, "limit": -np.inf}
            writer.add_events([Event(9.5 - version, "weights", version, details) for version in range(20 * number)])
    return Trace(tmp_path / "before")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_events_too_many_for_one_line_survive(tmp_path, busy_trace, suffix):
    export(busy_trace, tmp_path / f"file{suffix}")
    after = import_dumps(tmp_path / f"file{suffix}", tmp_path / "after")
    assert described(after) == described(busy_trace)
    assert_same_rollouts(after.rollouts(), busy_trace.rollouts())


def test_lines_of_events_can_be_shuffled_and_are_missed_if_left_out(tmp_path, busy_trace):
    export(busy_trace, tmp_path / "file.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "file.jsonl").read_text().splitlines()]
    said = []

    after = import_dumps(write_lines(tmp_path / "a.jsonl", *reversed(lines)), tmp_path / "a", say=said.append)
    events = [{source.engine.version: source.events for source in trace.sources} for trace in (after, busy_trace)]
    assert events[0] == events[1]
    assert not any("events" in warning for warning in said)

    import_dumps(write_lines(tmp_path / "b.jsonl", *lines[:4]), tmp_path / "b", say=said.append)
    assert "lacks 200 events" in said[-1]


def test_an_ordinary_trace_has_a_rollout_on_every_line_and_its_events_on_the_first(tmp_path, shared_trace):
    export(shared_trace, tmp_path / "file.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "file.jsonl").read_text().splitlines()]
    assert [("token_ids" in line, "trace" in line) for line in lines] == [(True, True)] + [(True, False)] * 5
    event = {"time": 1.5, "kind": "weights", "weight_version": 2, "details": {"exact": True}}
    assert lines[0]["trace"]["writers"][2]["events"] == [event]


def test_lines_of_events_are_checked_and_lose_their_credentials(tmp_path):
    event = {"time": 1, "kind": "label", "weight_version": 0, "details": {"hf_token": "hunter2"}}
    file = write_lines(tmp_path / "a.jsonl", PLAIN, {"trace": {"first_event": 0, "events": [event]}})
    assert import_dumps(file, tmp_path / "a").sources[0].events[0].details == {"hf_token": "<redacted>"}

    file = write_lines(tmp_path / "b.jsonl", PLAIN, {"trace": {"first_event": 0, "events": [event | {"kind": 3}]}})
    with pytest.raises(RolltapeError, match=r"line 2: `trace.events\[0\].kind` must be text"):
        import_dumps(file, tmp_path / "b")
