import itertools
import json
import shutil
import stat
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltape.traces.engine import Engine
from rolltape.traces.errors import DamagedTraceError, RolltapeError
from rolltape.traces.format.frames import ArrowFile, FrameFile, FrameReader
from rolltape.traces.format.journal import Start, Steps
from rolltape.traces.identity import weights_digest
from rolltape.traces.info import summarize
from rolltape.traces.reader import Trace
from rolltape.traces.rollout import Rollout, from_batch, to_batch
from rolltape.traces.storage import layout
from rolltape.traces.storage.manifest import create_trace
from rolltape.traces.storage.output import new_trace
from rolltape.traces.writer import TraceWriter
from tests.support import assert_same_rollouts, cli, cli_json, make_rollout, write_trace

STORED = Path(__file__).parents[1] / "format-1"


@st.composite
def rollouts(draw):
    def array(elements, size, dtype):
        return np.array(draw(st.lists(elements, min_size=size, max_size=size)), dtype)

    ids, floats = st.integers(0, 2**31 - 1), st.floats(width=32)
    tokens, top_k = draw(st.integers(0, 6)), draw(st.integers(0, 3))
    logprobs, unknown = array(floats, tokens, np.float32), array(st.booleans(), tokens, bool)
    return Rollout(
        id=draw(st.text()),
        prompt_token_ids=array(ids, draw(st.integers(0, 4)), np.int32),
        token_ids=array(ids, tokens, np.int32),
        logprobs=np.where(unknown, np.float32("nan"), logprobs),
        unknown=unknown if unknown.any() else None,
        top_ids=array(ids, tokens * top_k, np.int32).reshape(tokens, top_k) if top_k else None,
        top_logprobs=array(floats, tokens * top_k, np.float32).reshape(tokens, top_k) if top_k else None,
        entropies=draw(st.sampled_from([None, logprobs])),
        sampling=draw(st.fixed_dictionaries({}, optional={"seed": ids, "stop": st.lists(st.text())})),
        reward=draw(st.none() | st.floats()),
    )


@given(st.lists(rollouts(), max_size=5), st.integers(0, 3))
def test_rollouts_survive_arrow_even_when_sliced(written, skipped):
    assert_same_rollouts(from_batch(to_batch(written)[skipped:]), written[skipped:])


@pytest.fixture
def trace(tmp_path):
    """Three segments of one batch each."""
    with TraceWriter(tmp_path / "trace", Engine(name="test"), segment_bytes=1) as writer:
        for number in range(3):
            writer.add_batch(to_batch([make_rollout(number)]))
    return tmp_path / "trace"


def segment(trace, number=1):
    return trace / layout.writer_name(0) / layout.segment_name(number)


def test_the_stored_trace_of_format_1_opens_whole():
    summary = cli_json("info", STORED)
    assert (summary["rollouts"], summary["tokens"], summary["finished"]) == (3, 8, False)
    assert summary["finish_reasons"] == {"stop": 1, "length": 1, "partial": 1}
    assert [event["kind"] for event in summary["events"]] == ["weights"]
    full, unknown, partial = Trace(STORED).rollouts()
    assert full.spans() == {0: (0, 2), 1: (2, 3)}
    assert full.logprobs.tolist() == [-0.5, -1.25, -np.inf]
    assert full.top_ids.tolist() == [[7, 1], [8, 2], [3, 4]]
    assert full.sampling == {"temperature": 0.7, "seed": 5}
    assert unknown.unknown.tolist() == [False, True]
    assert (partial.id, partial.token_ids.tolist()) == ("1-0", [11, 12, 13])


@pytest.mark.parametrize("version", [1, 2])
def test_the_stored_journal_of_each_format_opens_whole(version):
    trace = Trace(STORED.with_name(f"format-{version}-live"))
    rollouts = list(trace.rollouts())
    assert trace.manifest["format_version"] == version
    assert [(r.id, r.prompt_token_ids.tolist(), r.token_ids.tolist(), r.finish_reason) for r in rollouts] == [
        ("0-0", [9], [1], "length"),
        ("0-1", [1, 2], [4, 7, 9], "partial"),
        ("0-2", [1, 2], [5, 8], "stop"),
        ("0-3", [3], [6], "partial"),
    ]
    assert rollouts[1].spans() == {0: (0, 2), 1: (2, 3)}
    assert rollouts[1].top_ids.tolist() == [[4, 1], [7, 2], [9, 3]]
    assert rollouts[2].logprobs.tolist() == [-1.25, -2]
    assert (rollouts[2].sampling, rollouts[2].preempted_at.tolist()) == ({"temperature": 0.7, "seed": 5}, [2])


def test_steps_are_written_as_the_stored_journal_has_them():
    path = STORED.with_name("format-2-live") / layout.writer_name(0) / layout.JOURNAL_FILE
    with FrameReader(pa.OSFile(str(path)), path.name) as journal:
        stored = list(journal.contents())
    assert [steps.encode(count) for steps, count in map(Steps.decode, stored)] == stored


START = Start(0, "r")
TOKENS = {"token_ids": np.ones(2, np.int32), "logprobs": np.ones(2, np.float32)}


@pytest.mark.parametrize(
    "frame",
    [
        b"no line",
        b"[]\n",
        Steps([START], [b""], [], np.array([[0, 0, 2]], np.int32), TOKENS).encode(0)[:-4],
        Steps([START], [b""], [], np.array([[0, 0, 3]], np.int32), TOKENS).encode(0),
        Steps([START], [b""], [], np.array([[0, 0, 3], [0, 0, -1]], np.int32), TOKENS).encode(0),
        Steps([START], [b""], []).encode(0).replace(b",0]]", b"]]"),
        Steps([Start("key", "r")], [b""], []).encode(0),
        Steps([Start(key, "r") for key in range(3000)], [bytes(2**20)] * 3000, []).encode(0),
    ],
    ids=itertools.count(),
)
def test_a_journal_that_no_writer_could_have_made_is_damaged(tmp_path, frame):
    FrameFile(TraceWriter(tmp_path, Engine()).path / layout.JOURNAL_FILE).write([(frame, 0, 0)])
    with pytest.raises(DamagedTraceError, match=r"journal\.zst holds"):
        Trace(tmp_path)


def test_stock_pyarrow_reads_a_segment(trace):
    assert pa.ipc.open_stream(pa.input_stream(segment(trace))).read_all()["id"].to_pylist() == ["r1"]


def test_unknown_fields_are_ignored(tmp_path):
    writer = TraceWriter(tmp_path, Engine())
    batch = to_batch([make_rollout(0)]).append_column("from_the_future", pa.array([1]))
    ArrowFile(writer.path / layout.segment_name(0), batch.schema).append([batch])
    assert_same_rollouts(Trace(tmp_path).rollouts(), [make_rollout(0)])


def test_a_journal_keeps_any_reward_and_may_hold_unknown_columns(tmp_path):
    rewards = [None, 0.1, np.inf, np.nan]
    starts = [Start(key, "r", reward=reward) for key, reward in enumerate(rewards)]
    tokens = {"from_the_future": np.zeros((2, 3), np.float32)} | TOKENS
    frame = Steps(starts, [b""] * 4, [], np.array([[0, 0, 2]], np.int32), tokens).encode(0)
    FrameFile(TraceWriter(tmp_path, Engine()).path / layout.JOURNAL_FILE).write([(frame, 0, 0)])
    rollouts = list(Trace(tmp_path).rollouts())
    assert repr([rollout.reward for rollout in rollouts]) == repr(rewards)
    assert (rollouts[0].token_ids.tolist(), rollouts[0].logprobs.tolist()) == ([1, 1], [1, 1])


def test_no_flipped_bit_changes_what_is_read(trace):
    expected = summarize(Trace(trace)), Trace(trace).table()
    noticed = 0
    for file in [path for path in trace.rglob("*") if path.is_file()]:
        intact = file.read_bytes()
        for position in range(0, len(intact.rstrip()), 13):
            file.write_bytes(intact[:position] + bytes([intact[position] ^ 4]) + intact[position + 1 :])
            try:
                assert (summarize(Trace(trace)), Trace(trace).table()) == expected
            except RolltapeError:
                noticed += 1
        file.write_bytes(intact)
    assert noticed > 300


@pytest.mark.parametrize("keep", [0, 10, 0.5, -1])
def test_a_finished_trace_that_is_cut_short_is_damaged_and_can_be_salvaged(trace, keep):
    data = segment(trace).read_bytes()
    segment(trace).write_bytes(data[: int(len(data) * keep) if keep == 0.5 else keep])
    with pytest.raises(DamagedTraceError, match=r"rollouts-000001.*--salvage"):
        Trace(trace)
    salvaged = Trace(trace, salvage=True)
    assert [rollout.id for rollout in salvaged.rollouts()] == ["r0", "r2"]
    assert "salvaged" in salvaged.warnings()[0]


def test_a_torn_tail_is_only_unfinished_while_the_writer_has_not_finished(tmp_path):
    writer = TraceWriter(tmp_path, Engine())
    writer.add_batches([to_batch([make_rollout(0)]), to_batch([make_rollout(1)])])
    segment(tmp_path, 0).write_bytes(segment(tmp_path, 0).read_bytes()[:-5])
    done = cli("info", tmp_path)
    assert "unfinished" in done.stderr
    assert [rollout.id for rollout in Trace(tmp_path).rollouts()] == ["r0"]


def newer_format(trace):
    manifest = trace / layout.MANIFEST_FILE
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))


def emptied(trace):
    shutil.rmtree(trace)
    trace.mkdir()


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (shutil.rmtree, "there is no trace"),
        (emptied, "is not a trace"),
        (lambda trace: shutil.rmtree(trace / layout.writer_name(0)), "writer-0000 is missing"),
        (lambda trace: (emptied(trace), create_trace(trace)), "is empty"),
        (lambda trace: segment(trace).unlink(), "rollouts-000001.arrows.zst is missing"),
        (lambda trace: (trace / layout.MANIFEST_FILE).unlink(), "manifest.json is missing"),
        (lambda trace: (trace / layout.writer_name(0)).rename(trace / layout.writer_name(1)), "writer-0000 is missing"),
        (newer_format, "Upgrade rolltape"),
    ],
)
def test_a_bad_trace_gets_one_line_and_exit_code_2(trace, harm, message):
    harm(trace)
    done = cli("info", trace, code=2)
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


def test_only_the_owner_can_read_a_trace(trace):
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [trace, *trace.rglob("*")]} == {0}


def test_force_replaces_a_trace_only_on_success_and_never_other_files(trace, tmp_path):
    with pytest.raises(RolltapeError, match="--force"), new_trace(trace):
        pass
    with pytest.raises(ZeroDivisionError), new_trace(trace, force=True):
        raise ZeroDivisionError
    assert Trace(trace).rollout_count == 3
    with new_trace(trace, force=True) as draft:
        write_trace(draft, [make_rollout(9)])
    assert Trace(trace).rollout_count == 1
    with pytest.raises(RolltapeError, match="left alone"), new_trace(tmp_path, force=True):
        pass


def test_a_checkpoint_has_one_digest_in_float32_and_bfloat16():
    # bfloat16 has 7 bits of mantissa, and ties go to the even one.
    exact = np.array([[1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20]], np.float32)
    assert weights_digest(exact) == weights_digest(np.array([[1, 1 + 2**-6, 1 + 2**-7]], np.float32))
    assert weights_digest(exact) != weights_digest(np.ones((1, 3), np.float32))
