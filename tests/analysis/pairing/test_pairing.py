"""Pairing, fetching and caching, on traces of many small chunks."""

import stat
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolltape.analysis import cache
from rolltape.analysis.compare import compare
from rolltape.analysis.listing import list_trace
from rolltape.analysis.pairing import join as pairing
from rolltape.traces import writer
from rolltape.traces.engine import Engine
from rolltape.traces.errors import DamagedTraceError
from rolltape.traces.format.schema import ROLLOUTS
from rolltape.traces.reader import Trace
from rolltape.traces.rollout import to_batch
from tests.analysis.made import compared, healthy
from tests.support import assert_same_rollouts, make_rollout, write_trace
from tests.support.pairs import write_pair


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(writer, "BATCH_ROLLOUTS", 4)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLTAPE_COMPARISONS", str(tmp_path / "cache"))
    return tmp_path / "cache"


def refuse(*_):
    raise AssertionError("the traces were read")


@settings(max_examples=15)
@given(order=st.permutations(range(30)), kept=st.integers(8, 30), waiting=st.sampled_from([0, 3000, 2**20]))
def test_any_order_pairs_every_rollout_once(order, kept, waiting):
    baseline = [make_rollout(number, 1 + number % 9) for number in range(3, 33)]
    candidate = [make_rollout(number, 1 + number % 9) for number in order[:kept]]
    candidate = [replace(r, logprobs=r.logprobs - int(r.id[1:])) for r in candidate]
    for rollout in candidate:
        rollout.prompt_token_ids[0] += rollout.id.endswith("7")
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setattr(writer, "BATCH_ROLLOUTS", 4)
        patch.setattr(pairing, "ROUND_BYTES", 6000)
        patch.setattr(pairing, "WAITING_BYTES", waiting)
        rows = compared(Path(folder), baseline, candidate).rollouts.to_pylist()
    assert sorted(int(row["id"][1:]) for row in rows) == sorted({*range(3, 33), *order[:kept]})
    for row in rows:
        number = int(row["id"][1:])
        paired = number >= 3 and number in order[:kept]
        assert row["mean_abs_diff"] == (pytest.approx(number) if paired else None)
        assert row["prompt_differs"] == (number % 10 == 7 if paired else None)


def test_a_fetched_pair_agrees_with_the_table(tmp_path, small_chunks):
    baseline, candidate = healthy()
    candidate[9].logprobs[33:] -= 2
    comparison = compared(tmp_path, baseline, candidate[::-1])
    pair = comparison.pair("r9")
    assert_same_rollouts([pair.baseline, pair.candidate], [baseline[9], candidate[9]])
    np.testing.assert_array_equal(pair.delta, candidate[9].logprobs - baseline[9].logprobs)
    assert pair.first_divergence == pair.divergent.argmax() == 33
    assert (np.abs(pair.delta) > pair.floor)[pair.divergent].all()
    assert [pair.id for pair in comparison.pairs([20, 2, 21])] == comparison.rollouts["id"].take(
        [20, 2, 21]
    ).to_pylist()


def test_rollouts_are_fetched_in_the_order_asked_whichever_side_has_them(tmp_path, small_chunks):
    baseline, candidate = healthy()
    comparison = compared(tmp_path, baseline[2:], candidate[:-2][::-1])
    rows = np.random.default_rng(0).permutation(len(comparison.rollouts)).tolist()
    for row, pair in zip(rows, comparison.pairs(rows), strict=True):
        number = int(pair.id[1:])
        assert pair.id == comparison.rollouts["id"][row].as_py()
        assert (pair.baseline is not None, pair.candidate is not None) == (number >= 2, number < 22)
        expected = candidate[number].logprobs - baseline[number].logprobs if 2 <= number < 22 else []
        np.testing.assert_array_equal(pair.delta, expected)


def test_chunks_that_are_read_together_keep_their_own_engines(tmp_path):
    for side, rollouts in zip(("baseline", "candidate"), healthy(), strict=True):
        write_trace(tmp_path / side, rollouts[:12], dtype="bfloat16", logprobs_mode="processed_logprobs")
        write_trace(tmp_path / side, rollouts[12:], dtype="float32", logprobs_mode="raw_logprobs")
    rollouts = compare(tmp_path / "baseline", tmp_path / "candidate").rollouts
    assert rollouts["first_divergence"].is_valid().to_pylist() == [False] * 12 + [True] * 12


def test_the_generator_plants_what_it_says(tmp_path):
    comparison = compare(*write_pair(tmp_path, 1_200_000, fault="few", order="shuffled", top_k=2))
    assert (comparison.verdict, comparison.summary.diverged_rollouts) == ("diverged", 2400 // 200)


def test_a_comparison_is_reused_until_a_trace_changes(tmp_path, folder, monkeypatch):
    baseline, candidate = healthy()
    first = compared(tmp_path, baseline, candidate[:-1])
    with monkeypatch.context() as patch:
        patch.setattr(Trace, "read_together", refuse)
        again = compare(tmp_path / "baseline", tmp_path / "candidate")
    assert (again.summary, again.rollouts) == (first.summary, first.rollouts)
    write_trace(tmp_path / "candidate", [replace(candidate[-1], logprobs=candidate[-1].logprobs - 3)])
    assert compare(tmp_path / "baseline", tmp_path / "candidate").verdict == "diverged"
    [file] = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, file)] == [0o700, 0o600]


def test_comparing_writes_nothing_into_a_trace(tmp_path):
    write_trace(tmp_path / "trace", healthy()[0])
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert compare(tmp_path / "trace", tmp_path / "trace").verdict == "identical"
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_broken_cache_entry_is_computed_again(tmp_path, folder):
    first = compared(tmp_path, *healthy())
    [file] = folder.iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    again = compare(first.baseline, first.candidate)
    assert (again.summary, again.rollouts) == (first.summary, first.rollouts)


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, folder):
    folder.touch()
    assert compared(tmp_path, *healthy()).verdict == "parity"


def test_old_comparisons_are_evicted(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(cache, "KEPT_FILES", 2)
    for name in "abc":
        compared(tmp_path / name, *healthy(2))
    assert len(list(folder.iterdir())) == 2


def test_progress_reaches_the_total_and_can_cancel(tmp_path, folder, small_chunks):
    with pytest.raises(AssertionError, match="were read"):
        compared(tmp_path, *healthy(), progress=refuse)
    calls = []
    compare(tmp_path / "baseline", tmp_path / "candidate", progress=lambda *counts: calls.append(counts))
    assert calls == sorted(calls)
    assert calls[-1] == (24 * 96, 24 * 96)


def test_damage_is_an_error_and_salvage_says_so_every_time(tmp_path, small_chunks):
    comparison = compared(tmp_path, *healthy())
    chunk = comparison.candidate.chunks[2]
    with (tmp_path / "candidate" / chunk.file).open("r+b") as file:
        file.seek(chunk.frame.offset + 100)
        file.write(b"damage")
    with pytest.raises(DamagedTraceError):
        compare(comparison.baseline, tmp_path / "candidate")
    for _ in range(2):
        salvaged = Trace(tmp_path / "candidate", salvage=True)
        assert compare(comparison.baseline, salvaged).summary.rollouts == 20
        assert "salvaged" in salvaged.warnings()[0]
    assert len(list_trace(salvaged).rollouts) == 20


def test_a_growing_trace_is_listed_by_reading_only_what_is_new(tmp_path, small_chunks, monkeypatch):
    writers = [writer.TraceWriter(tmp_path, Engine()) for _ in range(2)]
    for number in range(16):
        writers[number % 2].add(make_rollout(number))
    previous = list_trace(tmp_path)
    for number in range(16, 20):
        writers[0].add(make_rollout(number))
    expected, reads, read = list_trace(tmp_path).rollouts, [], Trace.read_together
    monkeypatch.setattr(Trace, "read_together", lambda trace, chunks: reads.extend(chunks) or read(trace, chunks))
    assert list_trace(tmp_path, previous=previous).rollouts == expected
    assert (len(expected), len(reads)) == (20, 1)
    for each in writers:
        each.close()


def test_the_table_keeps_no_tokens_in_memory(tmp_path):
    comparison = compared(tmp_path, *healthy(4, 50_000))
    buffers = [buffer for column in comparison.rollouts.columns for buffer in column.chunk(0).buffers() if buffer]
    assert max((buffer.parent or buffer).size for buffer in buffers) < 10_000


def test_of_chunks_that_are_read_together_only_the_inconsistent_one_is_lost(tmp_path):
    batches = [to_batch([make_rollout(number)]) for number in range(3)]
    batches[1] = batches[1].set_column(ROLLOUTS.get_field_index("sampling"), "sampling", ["[]"])
    with writer.TraceWriter(tmp_path, Engine()) as written:
        for batch in batches:
            written.add_batch(batch)
    with pytest.raises(DamagedTraceError, match="is inconsistent"):
        list_trace(tmp_path)
    assert list_trace(Trace(tmp_path, salvage=True)).rollouts["id"].to_pylist() == ["r0", "r2"]
