"""Engines of two ranks: pipeline stages, and torchrun."""

import pytest

from tests.support.engines import (
    IN_PROCESS,
    SHARED_CORES,
    V18,
    V32,
    assert_replays,
    assert_trace_is_what_was_received,
    record,
    torchrun,
)

pytestmark = pytest.mark.engine


def assert_recorded_once_and_replays(trace, received, into, engine, **settings):
    assert len(trace.sources) == 1
    assert_trace_is_what_was_received(trace, received)
    assert_replays(trace, into, engine=engine, settings=settings)


def test_pipeline_stages(tiny, tmp_path):
    arguments = {"model": tiny[0], "dtype": "float32", "pipeline_parallel_size": 2}
    trace, received = record(tmp_path, V18, "crowded", env=SHARED_CORES, **arguments)
    assert trace.engine.config["parallel_config.pipeline_parallel_size"] == 2
    assert_recorded_once_and_replays(trace, received, tmp_path / "forced", V18, pipeline_parallel_size=1)


def test_an_update_of_a_later_stage_alone_is_a_version(tiny, tmp_path):
    trace, digests = record(tmp_path, V18, "stages", env=IN_PROCESS | SHARED_CORES, model=tiny[0], dtype="float32")
    rollouts = list(trace.rollouts())
    assert rollouts[1].logprobs[0] != rollouts[2].logprobs[0]
    assert [list(rollout.spans()) for rollout in rollouts] == [[0], [0], [1], [1]]
    # Only the worker whose weights changed computes its digests again.
    assert digests == [0, 1]
    (update,) = (event.details for event in trace.sources[0].events if event.kind == "weights")
    assert update["changed"] and update["part_digests"] == trace.engine.part_digests


def test_torchrun_where_every_rank_has_a_scheduler(tiny, tmp_path):
    """On 0.32, since 0.18's CPU build puts its own workers in the launcher's place."""
    arguments = {"model": tiny[0], "dtype": "float32", "seed": 0, "tensor_parallel_size": 2}
    arguments["distributed_executor_backend"] = "external_launcher"
    trace, received = record(tmp_path, V32, "crowded", env=IN_PROCESS | SHARED_CORES, launcher=torchrun(2), **arguments)
    assert trace.engine.config["parallel_config.distributed_executor_backend"] == "external_launcher"
    assert_recorded_once_and_replays(trace, received, tmp_path / "forced", V32, tensor_parallel_size=1)
