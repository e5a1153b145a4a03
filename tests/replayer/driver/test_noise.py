"""The noise measurement. The quick tests replay on the toy server, and stand in for the reference's process."""

from importlib.resources import files

import msgspec
import numpy as np
import pytest
from huggingface_hub import snapshot_download

from rolltape.analysis.noise.model import measure
from rolltape.replayer.backends.reference import ModelSettings
from rolltape.replayer.driver import noise, replay
from rolltape.replayer.driver.noise import Placement, draw_sample, measure_noise, noise_of_replay
from rolltape.replayer.driver.plan import plan
from rolltape.replayer.driver.selection import select
from rolltape.replayer.environments import Environment
from rolltape.replayer.options import Options
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from tests.replayer.toy_server import toy_trace
from tests.support import MODEL, cli, make_rollout, write_trace
from tests.support.engines import V0


def made_up(job):
    random = np.random.default_rng(0)
    exact = [-random.exponential(1, len(excerpt.ids) - excerpt.first) for excerpt in job.excerpts]
    scales = {"float32": 0, "float16": 0.004, "bfloat16": 0.03}
    return {
        name: [(values * random.normal(1, scales[name], len(values))).tolist() for values in exact]
        for name in job.dtypes
    }


@pytest.fixture
def jobs(own_cache, monkeypatch):
    """What the reference was asked."""
    asked = []
    monkeypatch.setattr(noise, "_engine_at_hand", lambda model: None)
    monkeypatch.setattr(noise, "_score", lambda job, placement: asked.append(job) or made_up(job))
    return asked


def measured(folder, source, dtype, said=None, **options):
    """As at the end of a replay on an engine with this dtype."""
    asked = Options(**options)
    tasks = plan(source, select(source, asked), folder / "out", asked)
    replayed = write_trace(folder / "out", source.rollouts(), dtype=dtype)
    return noise_of_replay(source, replayed, tasks, False, 0, [].append if said is None else said.append)


def test_a_replay_stores_the_measurement_and_a_second_one_does_not_pay_again(jobs, server, baseline, tmp_path):
    first = replay(baseline, tmp_path / "first", engine=server.url)
    second = replay(baseline, tmp_path / "second", engine=server.url, limit=2)
    [job] = jobs
    exact, rounded = ([np.array(values) for values in logprobs] for logprobs in made_up(job).values())
    expected = msgspec.json.decode(msgspec.json.encode({"bfloat16": measure(exact, rounded, [1.0] * 12)}))
    assert first.replay["noise"] == second.replay["noise"] == expected
    assert "noise" not in replay(baseline, tmp_path / "third", engine=server.url, noise=False).replay


def test_a_replay_that_is_stopped_while_it_measures_resumes_there(jobs, server, baseline, tmp_path):
    def interrupt(text):
        if text.startswith("Measuring"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replay(baseline, tmp_path / "out", engine=server.url, say=interrupt)
    assert not Trace(tmp_path / "out").finished
    server.asked.clear()
    resumed = replay(baseline, tmp_path / "out", engine=server.url)
    assert resumed.finished and "noise" in resumed.replay and not server.asked


def test_a_model_that_is_not_at_hand_is_said_once_with_the_remedy(own_cache, server, baseline, tmp_path):
    command = ["replay", baseline.location, "-o", tmp_path / "out", "--engine", server.url]
    [warning] = [line for line in cli(*command).stderr.splitlines() if "noise" in line]
    assert "toy is not on this machine" in warning and "--control" in warning
    assert Trace(tmp_path / "out").finished and "noise" not in Trace(tmp_path / "out").replay
    assert "noise" not in cli(*command, "--force", "--no-noise").stderr.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("recorded", "replayed", "dtypes"),
    [
        ({"dtype": "float32"}, "float32", []),
        ({"dtype": "float32"}, "bfloat16", ["bfloat16"]),
        ({"dtype": "float16"}, "bfloat16", ["bfloat16", "float16"]),
        ({"dtype": "float32", "config": {"worker.float32_matmul": "tf32"}}, "float32", ["float16"]),
        ({}, "float32", ["bfloat16"]),
    ],
)
def test_each_16_bit_dtype_of_either_side_is_measured_in_one_process(jobs, tmp_path, recorded, replayed, dtypes):
    assert sorted(measured(tmp_path, toy_trace(tmp_path / "source", **recorded), replayed)) == dtypes
    assert [job.dtypes for job in jobs] == ([["float32", *dtypes]] if dtypes else [])


def test_the_model_is_the_recorded_one_and_not_what_the_user_tries(jobs, tmp_path):
    source = toy_trace(tmp_path / "source", arguments={"hf_overrides": {"rope_theta": 5}, "trust_remote_code": True})
    measured(tmp_path, source, "bfloat16", settings={"hf_overrides": {"rope_theta": 7}}, weights="org/first")
    assert jobs[0].model == ModelSettings("toy", hf_overrides={"rope_theta": 5}, checkpoint="org/first")


@pytest.mark.parametrize(
    ("program", "why"),
    [
        ("echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1", "CUDA out of memory. `rolltape diff`"),
        ("kill -9 $$", "memory runs out"),
        ("exit 0", "FileNotFoundError"),
        ("sleep 200", "stopped after"),
    ],
)
def test_a_reference_that_fails_stores_nothing(own_cache, baseline, tmp_path, monkeypatch, program, why):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\n{program}\n")
    python.chmod(0o755)
    monkeypatch.setattr(noise, "prepare", lambda spec: Environment(python, tmp_path, False))
    if "sleep" in program:
        monkeypatch.setattr(noise, "_LEAST_SECONDS", 0.1)
    assert measured(tmp_path, baseline, "bfloat16", said := []) == {}
    assert why in said[-1] and not (own_cache / "noise").exists()


def test_a_dtype_that_overflows_is_no_measurement(own_cache, baseline, monkeypatch):
    monkeypatch.setattr(noise, "_score", lambda job, placement: made_up(job) | {"float16": [[np.nan] * 6] * 12})
    with pytest.raises(RolltapeError, match="not all finite"):
        measure_noise(baseline, ["float16"])


def test_a_cached_measurement_serves_unless_it_is_damaged_or_from_a_far_smaller_sample(jobs, baseline, own_cache):
    for tokens, count in [(1000, 1), (200_000, 1), (5_000_000, 2), (1000, 2)]:
        measure_noise(baseline, replayed_tokens=tokens)
        assert len(jobs) == count
    [file] = (own_cache / "noise").iterdir()
    file.write_text('{"budget": ')
    measure_noise(baseline)
    measure_noise(baseline, model=ModelSettings("another"))
    assert len(jobs) == 4


def grouped(path, prompts, members, prompt_tokens, tokens):
    rollouts = [
        make_rollout(number, tokens, prompt_token_ids=np.arange(prompt_tokens) + number // members)
        for number in range(prompts * members)
    ]
    return write_trace(path, rollouts, model="m")


@pytest.mark.parametrize(
    ("shape", "budget", "prompts", "generated"),
    [
        ((200, 4, 3000, 500), 6000, 24, 1500),
        ((200, 4, 3000, 500), 128_000, 129, 8000),
        ((3, 16, 20, 500), 6000, 3, 1500),
        ((1, 1, 9000, 9000), 6000, 1, 1500),
        ((400, 1, 20, 10), 6000, 150, 1500),
        ((400, 1, 3000, 10), 6000, 31, 310),
    ],
)
def test_a_sample_spreads_over_prompts_and_keeps_to_its_budget(tmp_path, shape, budget, prompts, generated):
    trace = grouped(tmp_path, *shape)
    sample = draw_sample(trace, budget, "m")
    assert sample == draw_sample(trace, budget, "m")
    assert len({excerpt.ids[0] for excerpt in sample}) == pytest.approx(prompts, rel=0.03)
    assert sum(len(excerpt.ids) - excerpt.first for excerpt in sample) == pytest.approx(generated, rel=0.05)
    assert sum(len(excerpt.ids) for excerpt in sample) <= 1.04 * budget
    # A prompt loses its middle.
    assert all(excerpt.ids[excerpt.first - 1] - excerpt.ids[0] == shape[2] - 1 for excerpt in sample)


def test_a_sample_has_each_rollouts_temperature_and_only_what_can_be_replayed(tmp_path):
    rollouts = [
        make_rollout(n, sampling=sampling) for n, sampling in enumerate([{"temperature": 0.5}, {"temperature": 0}, {}])
    ]
    write_trace(tmp_path, [*rollouts, make_rollout(3, unreplayable="an image"), make_rollout(4, 0)], model="m")
    trace = write_trace(tmp_path, [make_rollout(5)], model="another")
    assert sorted(excerpt.temperature for excerpt in draw_sample(trace, 6000, "m")) == [0.5, 1, 1]


@pytest.mark.engine
def test_a_real_models_noise_is_measured_in_the_oldest_engines_environment(tmp_path, monkeypatch):
    """That has transformers 4.51, and no accelerate. Real engines give this model about 0.03 nats in bfloat16."""
    snapshot_download(MODEL, allow_patterns=["config.json", "*.safetensors"])
    rollouts = list(Trace(files("rolltape.demo") / "recorded" / "baseline").rollouts())[::4]
    trace, seen = write_trace(tmp_path / "trace", rollouts, model=MODEL), []
    monkeypatch.setattr(noise, "measure", lambda *given: seen.append(given) or measure(*given))
    measure_noise(trace, ["bfloat16", "float16"], placement=Placement(V0))

    (exact, bfloat16, _), (_, float16, _) = ([np.hstack(parts) for parts in given] for given in seen)
    recorded = np.hstack([rollout.logprobs for rollout in rollouts])
    np.testing.assert_allclose(np.sort(exact), np.sort(recorded), atol=1e-3)
    assert 0.015 < np.abs(bfloat16 - exact).mean() < 0.07
    assert 0.001 < np.abs(float16 - exact).mean() < 0.01
