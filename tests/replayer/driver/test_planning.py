"""What a replay takes over from a trace, and which rollouts and weights it uses."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltape.replayer.backends.vllm.arguments import carried_variables
from rolltape.replayer.checkpoints import checkpoints_of
from rolltape.replayer.driver.arguments import carry_over
from rolltape.replayer.driver.cluster import shard
from rolltape.replayer.driver.plan import plan
from rolltape.replayer.driver.selection import Selected, select
from rolltape.replayer.job import Job, load, save
from rolltape.replayer.options import Options, format_setting, parse_settings
from rolltape.traces.engine import Engine, Event
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.writer import TraceWriter
from tests.support import make_rollout, write_trace
from tests.support.models import write_adapter


def jobs(trace, **options):
    asked = Options(**options)
    return [task.job for task in plan(trace, select(trace, asked), "out", asked)]


def updated_trace(path, changed=True, **engine):
    """r0 is under version 0, r1 spans the update, and r2 is under version 1."""
    with TraceWriter(path, Engine(model="m", **engine)) as writer:
        writer.add_events([Event(0, "weights", 1, {"changed": changed}), Event(0, "label", 1, {"label": "40"})])
        for number, versions in enumerate([[0], [0, 1], [1]]):
            writer.add(make_rollout(number, versions=versions, version_starts=[0, 5][: len(versions)], reward=number))
    return Trace(path)


def test_arguments_that_were_set_carry_over_and_resolved_ones_only_when_pinned():
    arguments = {"dtype": "float32", "tensor_parallel_size": 2, "enable_sleep_mode": True, "load_format": "dummy"}
    arguments["worker_extension_cls"] = "mine.Extension"
    arguments["hf_overrides"] = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
    engine = Engine("vllm", arguments=arguments, logprobs_mode="processed_logprobs", config={"model_config.seed": 3})
    expected = {name: arguments[name] for name in ("dtype", "tensor_parallel_size", "hf_overrides")}
    assert carry_over(engine) == (expected, [])
    resolved = {"logprobs_mode": "processed_logprobs", "enable_prefix_caching": False, "async_scheduling": False}
    assert carry_over(engine, pin=True)[0] == expected | resolved | {"seed": 3}


@pytest.mark.parametrize(
    "arguments",
    [
        {"trust_remote_code": True},
        {"worker_cls": "mine.Worker"},
        {"logits_processors": ["mine:Processor"]},
        {"io_processor_plugin": "mine"},
        {"attention_backend": "mine.Backend"},
        {"compilation_config": {"backend": "mine.compile"}},
        {"compilation_config": {"cache_dir": "elsewhere"}},
        {"hf_overrides": {"auto_map": {"AutoModel": "mine.Model"}}},
        {"hf_overrides": {"_attn_implementation": "mine"}},
        {"speculative_config": {"method": "ngram", "model": "mine"}},
        {"a_future_argument": "mine"},
    ],
)
def test_what_may_name_code_is_withheld_and_named(arguments):
    carried, [withheld] = carry_over(Engine(arguments=arguments))
    assert carried == {} and withheld.startswith(*arguments)


def test_a_withheld_argument_is_used_when_passed_again(tmp_path):
    trace = write_trace(tmp_path, [make_rollout(0)], model="m", arguments={"trust_remote_code": True})
    options = Options(settings={"trust_remote_code": True})
    [task] = plan(trace, select(trace, options), "out", options)
    assert (task.job.arguments, task.withheld) == ({"trust_remote_code": True}, [])


def test_settings_are_read_as_users_type_them():
    typed = ["--max-model-len=512", "enforce_eager=True", 'hf_overrides={"a": 1}', "revision=123", "dtype = float32"]
    settings = {"max_model_len": 512, "enforce_eager": True, "hf_overrides": {"a": 1}, "revision": "123"}
    assert parse_settings(typed) == settings | {"dtype": "float32"}
    assert parse_settings([format_setting(*item) for item in settings.items()]) == settings
    for wrong in ("dtype", "=1", "hf_overrides={a: 1}"):
        with pytest.raises(RolltapeError):
            parse_settings([wrong])


def test_selection(tmp_path):
    trace = updated_trace(tmp_path)
    assert list(select(trace, Options(limit=2))) == ["r0", "r1"]
    assert list(select(trace, Options(weight_versions=[1]))) == ["r2"]
    assert list(select(trace, Options(where="reward >= 1", limit=1))) == ["r1"]
    for where, message in [("reward > 9", "no rollout"), ("nonsense > 1", "--where")]:
        with pytest.raises(RolltapeError, match=message):
            select(trace, Options(where=where))


def test_changed_weights_need_checkpoints(tmp_path):
    trace = updated_trace(tmp_path / "trace")
    (tmp_path / "step-40").mkdir()
    for options in ({}, {"weight_versions": [1]}, {"weights": f"{tmp_path}/step-{{version}}"}):
        with pytest.raises(RolltapeError, match="no checkpoint for weight version 1"):
            jobs(trace, **options)
    assert jobs(trace, weights=f"{tmp_path}/step-{{label}}")[0].weights == {1: f"{tmp_path}/step-40"}
    assert jobs(trace, weight_versions=[0])[0].ids == ["r0"]
    assert jobs(trace, weight_versions=[1], model="later")[0].model == "later"
    assert not jobs(trace, other_weights=True)[0].check_identity
    assert jobs(updated_trace(tmp_path / "reloaded", changed=False))[0].ids == ["r0", "r1", "r2"]
    with pytest.raises(RolltapeError, match="dummy weights"):
        jobs(updated_trace(tmp_path / "dummy", arguments={"load_format": "dummy"}))


def test_lists_of_checkpoints(tmp_path):
    assert checkpoints_of(["org/a,org/b", "5=org/c", "org/d"], []) == {0: "org/a", 1: "org/b", 5: "org/c", 6: "org/d"}
    assert checkpoints_of("org/{label}", [0], [Event(0, "label", 0, {"label": "../other"})]) == {}
    for wrong in (f"{tmp_path}/absent", "a/{step}"):
        with pytest.raises(RolltapeError):
            checkpoints_of(wrong, [0])


def test_writers_share_an_engine_unless_their_models_differ(tmp_path):
    for number, model in enumerate(["a", "b", "a"]):
        trace = write_trace(tmp_path / "trace", [make_rollout(number)], model=model)
    planned = jobs(trace)
    assert {job.model: [rollout.id for rollout in job.rollouts()] for job in planned} == {
        "a": ["r0", "r2"],
        "b": ["r1"],
    }
    job = replace(planned[0], weights={1: "w"}, settings={"limit": float("inf")}, events=[Event(0, "pause", 0)])
    save(job, tmp_path / "job.json")
    assert load(Job, tmp_path / "job.json") == job
    with pytest.raises(RolltapeError, match="--model"):
        jobs(write_trace(tmp_path / "dump", [make_rollout(0)]))


@given(st.lists(st.tuples(st.sampled_from("abcdefg"), st.integers(1, 100)), min_size=1), st.integers(1, 5))
def test_shards_hold_every_rollout_once_and_whole_groups(rollouts, count):
    selected = {str(n): Selected(None, group, tokens, (), None) for n, (group, tokens) in enumerate(rollouts)}
    shards = shard(list(selected), selected, count)
    groups = {group for group, _ in rollouts}
    assert sorted(name for ids in shards for name in ids) == sorted(selected)
    assert sum(len({selected[name].group for name in ids}) for ids in shards) == len(groups)
    assert len(shards) == min(count, len(groups))


def test_what_filled_a_stale_cache_runs_again_as_a_primer(tmp_path):
    prompt = list(range(64))
    # r1 is unrelated. r2 extends r0's prefix, r3 reads both, r4 has recomputed it, and r5 reads that.
    history = [
        (prompt[:32], 0, 0),
        (prompt[1:], 0, 0),
        (prompt, 32, 1),
        (prompt, 48, 2),
        (prompt, 0, 2),
        (prompt, 48, 2),
    ]
    with TraceWriter(tmp_path / "trace", Engine(model="m")) as writer:
        writer.add_events([Event(0, "weights", version, {"prefix_cache_kept": True}) for version in (1, 2)])
        for number, (tokens, cached, version) in enumerate(history):
            fields = {"cached_tokens": cached, "versions": [version], "version_starts": [0], "time": number + 1}
            writer.add(make_rollout(number, prompt_token_ids=tokens, finish_reason="partial", **fields))
    trace, weights = Trace(tmp_path / "trace"), "org/{version}"
    [job] = jobs(trace, ids=["r3", "r5"], weights=weights)
    assert {rollout.id: rollout.finish_reason for rollout in job.rollouts()} == {
        "primer of r0": "partial",
        "primer of r2": "partial",
        "r3": "length",
        "r5": "length",
    }
    for options in ({}, {"ids": ["r5"]}, {"ids": ["r3"], "cold": True}):
        assert jobs(trace, weights=weights, **options)[0].primers == []
    scoring = Options(mode="score", ids=["r3"], weights=weights)
    [task] = plan(trace, select(trace, scoring), "out", scoring)
    assert (task.job.primers, task.scored_cold) == ([], {"r2", "r3"})


def test_the_generation_that_a_user_chose_carries_over_while_it_exists():
    engine = Engine(version="0.8.5", config={"env.VLLM_USE_V1": "0", "env.VLLM_ATTENTION_BACKEND": "some.code"})
    assert carried_variables(engine, "0.10.2") == {"VLLM_USE_V1": "0"}
    assert carried_variables(engine, None) == {}


def test_other_weights_stay_until_the_next_that_are_named(tmp_path):
    [job] = jobs(updated_trace(tmp_path / "trace"), weights="org/mine", other_weights=True)
    assert (job.weights, job.checkpoint_at(1)) == ({0: "org/mine", 1: "org/mine"}, "org/mine")


def test_an_update_of_one_adapter_leaves_the_others(tmp_path):
    first, second = (str(write_adapter(tmp_path / str(seed), seed)) for seed in range(2))
    events = [Event(0, "weights", 1, {"lora": {"id": 2}}), Event(0, "weights", 2, {"lora": {"id": 3}})]
    job = Job("vllm", "source", [], "output", "model", weights={0: first, 1: second}, events=events)
    found = [job.adapter_at(2, {"id": number, "path": "recorded"}) for number in (1, 2, 3)]
    assert (found, job.checkpoint_at(2)) == ([first, second, "recorded"], "model")


@pytest.mark.parametrize(
    ("experts", "heads", "settings", "layout"),
    [
        (128, 64, {}, {"tensor_parallel_size": 8, "enable_expert_parallel": True, "enable_eplb": True}),
        (128, 12, {}, {"tensor_parallel_size": 4, "pipeline_parallel_size": 2, "enable_expert_parallel": True}),
        (128, 64, {"tensor_parallel_size": 1}, {"tensor_parallel_size": 1, "enable_expert_parallel": None}),
        (0, 64, {}, {"tensor_parallel_size": 2}),
    ],
)
def test_experts_that_data_parallelism_divided_get_as_many_workers(tmp_path, experts, heads, settings, layout):
    arguments = {"tensor_parallel_size": 2, "data_parallel_size": 4, "enable_expert_parallel": True}
    arguments |= {"enable_eplb": True, "all2all_backend": "deepep_low_latency", "enable_dbo": True}
    config = {"parallel_config.data_parallel_size": 4, "parallel_config.tensor_parallel_size": 2}
    config |= {"model_config.hf_config.num_experts": experts, "model_config.hf_config.num_attention_heads": heads}
    trace = write_trace(tmp_path, [make_rollout(0)], model="m", arguments=arguments, config=config)
    [job] = jobs(trace, settings=settings)
    assert {name: job.arguments.get(name) for name in layout} == layout
    assert not job.arguments.keys() & {"data_parallel_size", "all2all_backend", "enable_dbo"}


def test_a_recording_that_lost_its_arguments_is_pinned():
    config = {"model_config.model": "m", "model_config.max_model_len": 512}
    engine = Engine("vllm", dtype="float32", logprobs_mode="processed_logprobs", config=config)
    assert carry_over(engine) == carry_over(engine, pin=True)
    assert carry_over(engine)[0].items() >= {"dtype": "float32", "max_model_len": 512}.items()


@pytest.mark.parametrize(
    "name",
    ["VLLM_PLUGINS", "VLLM_ALLOW_INSECURE_SERIALIZATION", "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR", "LD_PRELOAD", "PATH"],
)
def test_a_variable_that_could_run_code_or_name_a_place_never_carries_over(name):
    assert carried_variables(Engine(config={f"env.{name}": "word"}), None) == {}
