"""The recorder is a guest: however an engine runs, its program sees the same with and without recording."""

import json

import pytest

from rolltape import compare
from rolltape.replayer.environments import prepare
from tests.support.clusters import ray_cluster
from tests.support.engines import (
    IN_PROCESS,
    NEWEST,
    OLDER,
    ON_DEVICE,
    ON_GPU,
    SHARED_CORES,
    assert_trace_is_what_was_received,
    details,
    quick_replay,
    record,
    run_unrecorded,
    torchrun,
)

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

TWO_WORKERS = IN_PROCESS | SHARED_CORES
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}


def saved(folder, kind):
    return {file.stem: json.loads(file.read_text()) for file in sorted(folder.glob(f"{kind}-*.json"))}


def assert_guest(folder, engine, model, workers, options=(), **arguments):
    """Returns the trace, and what each worker of the recorded run reported."""
    # Where FlashInfer's sampler is at stake.
    defaults = ON_DEVICE | {"logprobs_mode": "processed_logprobs", "skip_tokenizer_init": True, "model": model}
    run_unrecorded(folder / "plain", engine, "guest", **defaults | arguments)
    trace, received = record(folder, engine, "guest", *options, **defaults | arguments)

    assert saved(folder, "client") == saved(folder / "plain", "client")
    recorded, plain = saved(folder, "worker"), saved(folder / "plain", "worker")
    assert len(recorded) == len(plain) == workers
    for name, report in recorded.items():
        assert report["weights"] == plain[name]["weights"]
        assert [asked | {"logprobs": None} for asked in report["sampling"]] == plain[name]["sampling"]
        assert report["sampling"] == recorded[name[:-1] + "0"]["sampling"] != []

    if not options:
        assert_trace_is_what_was_received(trace, received)
        updates = details(trace, "weights")
        assert [(update["via"], update["exact"]) for update in updates] == [("train", True)] * len(trace.sources)
    return trace, recorded


def assert_logprobs_are_the_engines(trace, folder, engine, within, **settings):
    replayed = quick_replay(trace, folder / "forced", engine=engine, weight_versions=[0], settings=settings)
    assert compare(trace, replayed).metrics["mean_abs_diff"] < within
    return replayed


@pytest.mark.two_gpus
def test_tensor_parallel_workers_that_cannot_import_rolltape(families, tmp_path):
    env = TWO_WORKERS | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    model = families / "experts-0"
    trace, workers = assert_guest(tmp_path, NEWEST, model, 2, env=env, tensor_parallel_size=2, hide_rolltape=True)
    assert not any(report["has_rolltape"] for report in workers.values())
    replayed = assert_logprobs_are_the_engines(trace, tmp_path, NEWEST, 0.1, tensor_parallel_size=1)
    # Each worker held half of every expert.
    assert "experts" in trace.engine.part_digests == replayed.engine.part_digests


@pytest.mark.two_gpus
def test_pipeline_stages(families, tmp_path):
    stages = {"pipeline_parallel_size": 2, "async_scheduling": False}
    assert_guest(tmp_path, OLDER, families / "dense-0", 2, env=TWO_WORKERS, **stages)


@pytest.mark.two_gpus
def test_torchrun_ranks_ask_alike_whatever_the_first_one_keeps(families, tmp_path):
    ranks = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher", "launcher": torchrun(2)}
    options = ["--rate", 0.5, "--top-k", 2]
    trace, workers = assert_guest(tmp_path, NEWEST, families / "dense-0", 2, options, env=TWO_WORKERS, **ranks)
    assert 0 < trace.rollout_count < 7
    assert {asked["logprobs"] for report in workers.values() for asked in report["sampling"]} == {2}
    first, second = saved(tmp_path, "client").values()
    assert first["received"] == second["received"]


@pytest.mark.two_gpus
def test_data_parallel_engines_that_divide_the_experts(families, tmp_path):
    # Without expert parallelism, on which the CPU build's kernel crashes, each engine holds half of every expert.
    experts = {"data_parallel_size": 2, "enable_expert_parallel": ON_GPU}
    trace, _ = assert_guest(tmp_path, NEWEST, families / "experts-0", 2, env=SHARED_CORES, **experts)
    assert len(trace.sources) == 2

    with pytest.MonkeyPatch.context() as patch:
        for name, value in SHARED_CORES.items():
            patch.setenv(name, value)
        replayed = assert_logprobs_are_the_engines(trace, tmp_path, NEWEST, 0.1)
    layout = [replayed.engine.config[f"parallel_config.{name}"] for name in ("tensor_parallel_size", *experts)]
    assert layout == [2, 1, ON_GPU]
    assert "tensor_parallel_size=2" in str(replayed.replay["conditions"])


def test_speculation(families, tmp_path):
    assert_guest(tmp_path, NEWEST, families / "dense-0", 1, speculative_config=NGRAM, async_scheduling=False)


def test_an_actor_on_a_ray_cluster_that_is_already_up(families, with_ray, tmp_path):
    lent = with_ray(NEWEST)
    with ray_cluster(prepare(NEWEST).python, prepare(NEWEST).variables() | lent) as address:
        assert_guest(tmp_path, NEWEST, families / "dense-0", 1, env=lent, ray=address)


def test_model_runner_v2_keeps_its_fused_sampler(families, interpreted, tmp_path):
    engine = NEWEST if ON_GPU else interpreted(None)
    arguments = {"dtype": "float32", "tokens": 4, "stand_in_sampler": not ON_GPU}
    trace, _ = assert_guest(tmp_path, engine, families / "dense-0", 1, **arguments)
    assert trace.engine.runner == "MR2"
    # They are still those of the truncated distribution.
    assert_logprobs_are_the_engines(trace, tmp_path, engine, 5e-3)
