"""Each sampling feature, recorded from an unmodified program and replayed, on each engine generation."""

import numpy as np
import pytest

from rolltape import compare, replay
from rolltape.replayer.backends.vllm.arguments import carried_variables
from tests.support import MODEL, cli
from tests.support.engines import IN_PROCESS, V0, V18, V32, assert_trace_is_what_was_received, record

pytestmark = pytest.mark.engine

ARGUMENTS = {
    V0: {},
    # This build dies on a grammar in a mixed batch, with or without rolltape.
    V18: {"without": ["grammar"], "logprobs_mode": "processed_logprobs"},
    V32: {"logprobs_mode": "raw_logprobs"},
}


@pytest.fixture(scope="module", params=list(ARGUMENTS))
def recorded(request, tmp_path_factory):
    engine = request.param
    env = ({} if engine == V18 else IN_PROCESS) | {"SERVICE_API_KEY": "hunter2-in-the-environment"}
    arguments = ARGUMENTS[engine] | {"served_model_name": "hunter2-in-the-environment"}
    return engine, *record(tmp_path_factory.mktemp("offline"), engine, "offline", "--top-k", 3, env=env, **arguments)


def test_the_trace_equals_what_the_client_received(recorded):
    _, trace, received = recorded
    assert_trace_is_what_was_received(trace, received)
    assert sorted({rollout.top_k for rollout in trace.rollouts()}) == [3, 6]


def test_clients_get_only_the_logprobs_that_they_asked_for(recorded):
    received = {reply["name"]: reply["logprobs"] for reply in recorded[2]}
    assert received["no logprobs"] is None
    assert {len(step) for step in received["group"]} == {1}
    assert {len(step) for step in received["top-1"]} <= {1, 2}


def test_parameters_and_configuration_are_recorded_as_resolved(recorded):
    engine, trace, _ = recorded
    rollouts = list(trace.rollouts())
    group = [rollout for rollout in rollouts if rollout.group == rollouts[0].group]
    assert sorted(rollout.sampling["seed"] for rollout in group) == [7, 8, 9]
    assert {"2": 30.0} in [rollout.sampling.get("logit_bias") for rollout in rollouts]
    assert [100, 200, 300] in [rollout.sampling.get("allowed_token_ids") for rollout in rollouts]
    assert any("structured_outputs" in rollout.sampling for rollout in rollouts) == (engine != V18)
    assert (trace.engine.model, trace.engine.dtype) == (MODEL, "float32")
    assert trace.engine.logprobs_mode == ("raw_logprobs" if engine == V32 else "processed_logprobs")
    assert trace.engine.config["model_config.max_model_len"] == trace.engine.arguments["max_model_len"] == 512
    # Written by the user, even where it is the default; and not written, though it was resolved.
    assert trace.engine.arguments.get("logprobs_mode") == ARGUMENTS[engine].get("logprobs_mode")
    assert "enable_prefix_caching" not in trace.engine.arguments
    # 0.8.5 fell back to V0 by itself, which must not hold a later release back.
    assert carried_variables(trace.engine, "0.10.2") == {}
    same_release = carried_variables(trace.engine, "0.8.5.post2+cpu")
    assert same_release.get("VLLM_USE_V1") == ("0" if engine == V0 else None)
    assert "hunter2" not in cli("info", trace.location, "--json").stdout


def test_a_forced_replay_repeats_every_feature(recorded, tmp_path):
    engine, trace, _ = recorded
    replayed = replay(trace, tmp_path / "forced", engine=engine)
    comparison = compare(trace, replayed)
    assert not replayed.replay["not_reproduced"]
    assert carried_variables(replayed.engine, "0.10.2") == {}
    assert comparison.summary.tokens == trace.token_count
    # Not always 0: the tokens sampled past a stop string changed the recording's batches.
    assert comparison.metrics["max_abs_diff"] < 1e-4
    for rollout in replayed.rollouts():
        # 0.18's CPU build ignores every seed in a batch that has a greedy request.
        if engine != V18 or rollout.sampling["temperature"] == 0:
            assert rollout.picked_ids.tolist() == rollout.token_ids.tolist()
        top = np.exp(rollout.top_logprobs[np.isfinite(rollout.top_logprobs).all(1)])
        assert (rollout.entropies >= 0).all()
        assert rollout.entropies.sum() >= -(top * np.log(top + 1e-30)).sum() - 1e-4


def test_scoring_gives_what_decoding_gave(recorded, tmp_path):
    engine, trace, _ = recorded
    scored = replay(trace, tmp_path / "scored", engine=engine, mode="score")
    comparison = compare(trace, scored)
    assert comparison.summary.tokens == trace.token_count
    assert not scored.replay["not_reproduced"]
    assert comparison.metrics["max_abs_diff"] < 1e-3
