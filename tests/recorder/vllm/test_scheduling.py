"""Chunked prefill, preemption, speculation, tensor parallelism, asynchronous scheduling and Model Runner V2."""

import json
from collections import defaultdict

import pytest

from rolltape import Trace, compare, replay
from tests.support.engines import (
    IN_PROCESS,
    OFFICIAL,
    V0,
    V18,
    V32,
    assert_replays,
    assert_trace_is_what_was_received,
    record,
)
from tests.support.models import write_model

pytestmark = pytest.mark.engine

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}


def was_preempted(trace):
    return any(rollout.preempted_at is not None for rollout in trace.rollouts())


# 0.8.5's CPU build cannot chunk a prefill.
WHOLE_PREFILLS = {"enable_chunked_prefill": False, "max_num_batched_tokens": 512}


@pytest.mark.parametrize(("engine", "blocks", "arguments"), [(V0, 26, WHOLE_PREFILLS), (V18, 5, {})])
def test_chunked_prefill_and_preemption(engine, blocks, arguments, tiny, tmp_path):
    crowded = {"num_gpu_blocks_override": blocks}
    trace, received = record(tmp_path, engine, "crowded", model=tiny[0], dtype="float32", **crowded, **arguments)
    assert_trace_is_what_was_received(trace, received)
    assert was_preempted(trace)
    assert was_preempted(assert_replays(trace, tmp_path / "forced", engine=engine, settings=crowded))


def test_speculative_steps_of_several_tokens(tiny, tmp_path):
    trace, received = record(tmp_path, V32, "crowded", env={}, model=tiny[0], dtype="float32", speculative_config=NGRAM)
    assert_trace_is_what_was_received(trace, received)
    assert json.loads((tmp_path / "steps.json").read_text())["most_tokens"] > 1
    replayed = assert_replays(trace, tmp_path / "forced", engine=V32)
    assert "speculative_config" in str(replayed.replay["not_reproduced"])


@pytest.mark.parametrize(("official", "release"), [(None, "0.32.0"), (OFFICIAL, OFFICIAL)])
def test_model_runner_v2(official, release, interpreted, tmp_path):
    engine = interpreted(official)
    weights = [write_model(tmp_path / f"model-{seed}", seed, vocabulary=512) for seed in (0, 1)]
    arguments = {"skip_tokenizer_init": True, "logprobs_mode": "processed_logprobs", "num_gpu_blocks_override": 4}
    arguments |= {"model": weights[0], "updated": weights[1], "dtype": "float32"}
    trace, received = record(tmp_path, engine, "crowded", tokens=8, **arguments)
    assert (trace.engine.version, trace.engine.runner) == (release, "MR2")
    assert trace.engine.config["scheduler_config.async_scheduling"]
    assert_trace_is_what_was_received(trace, received)
    assert was_preempted(trace)
    spanning, cached = sorted(trace.rollouts(), key=lambda rollout: rollout.time)[-2:]
    assert (list(spanning.spans()), cached.cached_tokens) == ([0, 1], 128)
    assert_replays(trace, tmp_path / "forced", engine=engine, weights=weights)
    # Both leave out the stale KV.
    options = {"mode": "score"} if official else {"cold": True, "ids": [spanning.id, cached.id]}
    fresh = compare(trace, replay(trace, tmp_path / "fresh", engine=engine, weights=weights, **options))
    assert [fresh.pair(rollout.id).first_divergence for rollout in (spanning, cached)] == [spanning.spans()[1][0], 0]
    if official:
        assert list(fresh.candidate.replay["not_reproduced"].values()) == [1, 1]
        for rollout in trace.rollouts():
            if list(rollout.spans()) == [0]:
                assert fresh.pair(rollout.id).first_divergence is None


@pytest.fixture(scope="module")
def driven(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("asynchronous")
    return folder, *record(folder, V18, "asynchronous", model=tiny[0])


def tokens_of(rollout):
    return [list(pair) for pair in zip(rollout.token_ids.tolist(), rollout.logprobs.tolist(), strict=True)]


def test_asynchronous_scheduling_stamps_each_token_with_the_weights_that_it_was_scheduled_under(driven):
    _, trace, received = driven
    for rollout in trace.rollouts():
        assert tokens_of(rollout) == received["delivered"].get(rollout.request_id, [])
        old_tokens = rollout.spans().get(0, (0, 0))[1]
        assert old_tokens == received["before_update"].get(rollout.request_id, 0)
    assert any(len(rollout.spans()) == 2 for rollout in trace.rollouts())
    assert was_preempted(trace)


@pytest.mark.parametrize(("name", "reason"), [("overflowing", "the disk was too slow"), ("faulty", "recorder failed")])
def test_a_recorder_in_trouble_counts_its_losses_and_keeps_nothing_wrong(driven, name, reason):
    trace, delivered = Trace(driven[0] / name), json.loads((driven[0] / "finally_received.json").read_text())
    ((why, count),) = trace.dropped.items()
    assert reason in why
    assert count >= 16
    for rollout in trace.rollouts():
        whole = delivered.get(rollout.request_id, [])
        assert tokens_of(rollout) == (whole[: len(rollout.token_ids)] if rollout.finish_reason == "partial" else whole)


def test_requests_that_the_recorder_fails_to_take_in_are_counted(driven):
    assert Trace(driven[0] / "unadmitted").dropped == {"the recorder failed (TypeError)": 16}


def test_an_abort_before_the_first_step_and_arrays_as_parameters_are_recorded(driven):
    aborted, swept, again = Trace(driven[0] / "arriving").rollouts()
    assert (aborted.finish_reason, len(aborted.token_ids)) == ("abort", 0)
    assert (swept.finish_reason, len(swept.token_ids)) == ("length", 2)
    assert swept.sampling == again.sampling
    assert swept.sampling.items() >= {"temperature": 0.7, "top_p": 0.5, "seed": 3, "max_tokens": 2}.items()


def test_the_writing_process_loads_no_torch(driven):
    libraries = (driven[0] / "writers_libraries.json").read_text()
    assert "libarrow" in libraries
    assert "libtorch" not in libraries


def test_sigkill_at_random_moments_leaves_what_was_delivered(driven):
    runs, reasons = list((driven[0] / "killed").iterdir()), set()
    assert len(runs) == 24
    for run in runs:
        trace, delivered = Trace(run / "trace"), defaultdict(list)
        for line in (run / "steps.jsonl").read_text().splitlines():
            for name, tokens in json.loads(line)["delivered"].items():
                delivered[name] += tokens
        assert not trace.finished
        assert len({rollout.id for rollout in trace.rollouts()}) == trace.rollout_count
        for rollout in trace.rollouts():
            kept, whole = rollout.token_ids.tolist(), delivered[rollout.request_id]
            reasons.add(rollout.finish_reason)
            # The kill can fall between a step and its line in the log.
            assert kept[: len(whole)] == whole[: len(kept)]
            assert len(kept) <= len(whole) + 1
            assert rollout.finish_reason == "partial" or len(kept) >= len(whole)
    assert {"partial", "length"} <= reasons
    assert any(any(run.glob("trace/*/rollouts-*")) for run in runs)


def test_a_sampling_rate_keeps_groups_whole(driven):
    groups = Trace(driven[0] / "sampled").table().group_by("group").aggregate([("id", "count")])["id_count"].to_pylist()
    last = max(int(rollout.id.split("-")[1]) for rollout in Trace(driven[0] / "sampled").rollouts())
    assert set(groups[:-1]) == {8}
    assert 0.2 < sum(groups) / last < 0.8


def test_the_v1_engine_of_the_oldest_release(tiny, tmp_path):
    trace, received = record(tmp_path, V0, "first_v1", env={}, model=tiny[0])
    assert_trace_is_what_was_received(trace, received)
    assert sorted(reply["finish_reason"] for reply in received) == ["length", "length", "stop"]
    assert trace.engine.runner == "MR1"
    assert "does not speculate for a request with logprobs" in str(trace.engine.config["recorder.effects"])


def test_a_request_with_an_image_is_recorded_and_marked(tiny, tmp_path):
    trace, received = record(tmp_path, V18, "images", model=tiny[0])
    assert_trace_is_what_was_received(trace, received)
    assert [rollout.unreplayable for rollout in trace.rollouts()] == [None, "multimodal input"]


def test_ray_actors_share_one_trace(tiny, with_ray, tmp_path):
    trace, received = record(tmp_path, V18, "actors", env=IN_PROCESS | with_ray(V18), model=tiny[0])
    assert_trace_is_what_was_received(trace, received)
    assert sorted(rollout.id for rollout in trace.rollouts()) == ["0-0", "0-1", "1-0", "1-1"]
    assert [rollout.unreplayable for rollout in trace.rollouts()].count("prompt embeddings") == 2
