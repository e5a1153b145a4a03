"""Weight updates under rollouts in flight: recorded at the exact token, and repeated by a replay."""

from functools import cache

import numpy as np
import pytest

from rolltape import RolltapeError, Trace, compare, replay
from tests.support.engines import (
    SHARED_CORES,
    V0,
    V18,
    V32,
    assert_trace_is_what_was_received,
    details,
    quick_replay,
    record,
)
from tests.support.models import write_adapter

pytestmark = pytest.mark.engine


def by_request(trace):
    return {rollout.request_id.split("-")[0]: rollout for rollout in trace.rollouts()}


@pytest.fixture(scope="module")
def updated_on(tmp_path_factory, tiny):
    """From an engine to the folder of its recording, the trace, and what the client received."""

    @cache
    def recording(engine):
        folder = tmp_path_factory.mktemp("updates")
        return folder, *record(folder, engine, "updates", model=tiny[0], updated=tiny[1], dtype="float32")

    return recording


@pytest.fixture(params=[V0, V18])
def updated(request, updated_on):
    return request.param, *updated_on(request.param)


def test_each_way_of_updating_makes_one_version_at_the_exact_token(updated):
    engine, _, trace, received = updated
    assert_trace_is_what_was_received(trace, received)
    rollouts = by_request(trace)
    starts = [start for start, _ in rollouts["spanning"].spans().values()]
    assert starts == next(reply["lengths_at_updates"] for reply in received if "lengths_at_updates" in reply)
    assert [update["via"] for update in details(trace, "weights")] == [
        "receive_weight_update",
        "fingerprint",
        "load_weights",
    ]
    assert all(update["exact"] and update["cached_kv_outlived"] for update in details(trace, "weights"))
    loaded, restored, again = (update["part_digests"] for update in details(trace, "weights"))
    assert loaded == again != restored == trace.engine.part_digests
    assert details(trace, "label") == [{"label": "40"}, {"label": "final"}]
    assert len(details(trace, "cache_reset")) == 2
    if engine != V0:  # whose CPU build has no prefix cache
        assert details(trace, "cache_reset") == [{"succeeded": False}, {"succeeded": True}]
        assert (rollouts["cached"].cached_tokens, rollouts["early"].cached_tokens) == (128, 0)
    assert (rollouts["aborted"].finish_reason, len(rollouts["aborted"].token_ids)) == ("abort", 3)


def test_recording_stops_and_starts_from_python(updated):
    _, folder, trace, _ = updated
    assert (trace.rollout_count, Trace(folder / "second").rollout_count) == (5, 1)


def test_a_replay_repeats_the_updates_and_a_cold_one_shows_the_stale_cache(updated, tiny, tmp_path):
    engine, _, trace, _ = updated
    weights = [str(checkpoint) for checkpoint in tiny * 2]
    faithful = replay(trace, tmp_path / "faithful", engine=engine, weights=weights)
    assert compare(trace, faithful).metrics["max_abs_diff"] < 1e-4
    assert {r.id: r.spans() for r in faithful.rollouts()} == {r.id: r.spans() for r in trace.rollouts()}

    cold = compare(trace, replay(trace, tmp_path / "cold", engine=engine, weights=weights, cold=True))
    rollouts = by_request(trace)
    first = {name: cold.pair(rollout.id).first_divergence for name, rollout in rollouts.items()}
    stale = {"cached": None if engine == V0 else 0, "spanning": rollouts["spanning"].spans()[1][0]}
    assert first == {"early": None, "after the reset": None, "aborted": None} | stale


def test_a_selected_rollout_still_meets_the_stale_cache_that_it_read(updated_on, tiny, tmp_path):
    _, trace, _ = updated_on(V18)
    replayed = replay(trace, tmp_path / "out", engine=V18, where="cached_tokens > 0", weights=tiny)
    assert replayed.rollout_count == 1
    assert compare(trace, replayed).metrics["max_abs_diff"] < 1e-3


def test_a_trainer_that_never_had_to_clear_the_cache_meets_a_stale_one_after_upgrading(updated_on, tiny, tmp_path):
    _, trace, _ = updated_on(V0)
    ids = [by_request(trace)[name].id for name in ("early", "cached")]
    options = {"weights": list(map(str, tiny * 2)), "settings": {"logprobs_mode": "processed_logprobs"}, "ids": ids}
    comparison = compare(trace, replay(trace, tmp_path / "upgraded", engine=V18, **options))
    assert [comparison.pair(name).first_divergence for name in ids] == [None, 0]


@pytest.fixture(scope="module")
def pipelined(tmp_path_factory, tiny):
    spawn = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    return record(
        tmp_path_factory.mktemp("pipeline"), V18, "pipeline", env=spawn, model=tiny[0], updated=tiny[1], dtype="float32"
    )


def test_an_async_engine_updated_as_pipelinerl_does_it(pipelined):
    trace, received = pipelined
    assert_trace_is_what_was_received(trace, received)
    assert [event.kind for event in trace.sources[0].events] == ["pause", "resume", "weights", "label"]
    assert details(trace, "pause") == [{"mode": "keep", "clear_cache": False}]
    assert details(trace, "label") == [{"label": "17"}]


def test_scoring_each_span_under_each_checkpoint_proves_the_boundary(pipelined, tiny, tmp_path):
    trace, _ = pipelined
    rollout = by_request(trace)["r0"]
    boundary = rollout.spans()[1][0]

    def first_divergence(name, **options):
        return compare(trace, replay(trace, tmp_path / name, **options)).pair(rollout.id).first_divergence

    old, new = map(str, tiny)
    assert first_divergence("old", engine="transformers", weights=[old, old], other_weights=True) == boundary
    assert first_divergence("new", engine="transformers", weights=[new, new], other_weights=True) == 0
    assert first_divergence("both", engine=V18, weights=[old, new]) is None


def test_other_weights_are_refused_rather_than_reported_as_a_divergence(pipelined, tiny, tmp_path):
    with pytest.raises(RolltapeError, match="does not hold the weights that were recorded as version 1"):
        replay(pipelined[0], tmp_path / "wrong", engine=V18, weights=[str(tiny[0])] * 2)


def test_native_transfer_into_data_parallel_engines_that_start_from_dummy_weights(tiny, tmp_path):
    env = SHARED_CORES | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    trace, received = record(tmp_path, V32, "native", env=env, model=tiny[0], updated=tiny[1], dtype="float32")
    assert_trace_is_what_was_received(trace, received)
    assert [reply["finish_reason"] for reply in received] == ["length", "length", "stop", "stop"]
    assert len(trace.sources) == 2
    for source in trace.sources:
        events = [(event.kind, event.details.get("label")) for event in source.events]
        wanted = [("label", "first"), ("sleep", None), ("wake", None), ("weights", None), ("label", "second")]
        assert [event for event in events if event[0] in ("label", "sleep", "wake", "weights")] == wanted
    assert not any(update["cached_kv_outlived"] for update in details(trace, "weights"))
    scored = replay(trace, tmp_path / "scored", engine="transformers", weights=list(map(str, tiny)))
    assert compare(trace, scored).metrics["max_abs_diff"] < 1e-3


def test_each_way_of_updating_a_lora_adapter_is_a_new_version(tiny, tmp_path):
    adapters = [write_adapter(tmp_path / f"adapter-{seed}", seed) for seed in range(3)]
    trace, received = record(tmp_path, V18, "adapters", model=tiny[0], dtype="bfloat16", adapters=adapters)
    assert_trace_is_what_was_received(trace, received)
    assert received[0]["logprobs"] != received[1]["logprobs"] != received[2]["logprobs"]
    # In place; a new id; the first of another name; from memory; and the same from memory again.
    assert [list(rollout.spans()) for rollout in trace.rollouts()] == [[0], [1], [2], [2], [3], [3]]
    assert all(update["exact"] for update in details(trace, "weights"))

    # The adapters of versions 1 and 2 are still where the engine found them.
    options = {"weights": {0: adapters[0], 3: adapters[1]}}
    assert compare(trace, replay(trace, tmp_path / "replayed", engine=V18, **options)).verdict == "identical"
    for engine, mode in [(V18, "score"), ("transformers", "forced")]:
        scored = compare(trace, replay(trace, tmp_path / mode, engine=engine, mode=mode, **options))
        assert (scored.verdict, scored.summary.tokens) == ("parity", trace.token_count)
    with pytest.raises(RolltapeError, match="overwritten after weight version 0"):
        replay(trace, tmp_path / "overwritten", engine=V18, weights={3: adapters[1]})
    with pytest.raises(RolltapeError, match="does not hold the LoRA adapter that was recorded at weight version 3"):
        replay(trace, tmp_path / "other", engine=V18, weights={0: adapters[0], 3: adapters[2]})


def test_a_float32_head_on_a_release_that_lacks_the_setting(pipelined, tiny, tmp_path):
    def share_of_gaps_on_the_bfloat16_grid(name, **settings):
        options = {"weights": list(map(str, tiny)), "settings": {"dtype": "bfloat16"} | settings, "limit": 1}
        (rollout,) = quick_replay(pipelined[0], tmp_path / name, engine=V18, **options).rollouts()
        gaps = 64 * np.diff(rollout.top_logprobs)
        return np.mean(np.abs(gaps - gaps.round()) < 1e-3)

    assert share_of_gaps_on_the_bfloat16_grid("plain") > 0.9
    assert share_of_gaps_on_the_bfloat16_grid("float32", head_dtype="float32") < 0.1
