"""Each kind of model: recorded across an update, replayed with a checkpoint switch, and scored on a fresh engine."""

import os
import shutil

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from rolltape import RolltapeError, compare, replay
from tests.support import make_rollout, write_trace
from tests.support.engines import (
    NEWEST,
    OFFICIAL,
    ON_DEVICE,
    V0,
    V32,
    assert_trace_is_what_was_received,
    details,
    quick_replay,
    record,
    write_plugin,
)
from tests.support.models import change_tensors

pytestmark = pytest.mark.engine

TRAINED_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def record_update(folder, engine, weights, **arguments):
    trace, received = record(folder, engine, "reloading", model=weights[0], updated=weights[1], **arguments)
    assert_trace_is_what_was_received(trace, received)
    assert [(update["changed"], update["exact"]) for update in details(trace, "weights")] == [(True, True)]
    assert sorted(len(rollout.spans()) for rollout in trace.rollouts()) == [1] * 8 + [2]
    return trace


def assert_switches_and_scores(trace, folder, engine, weights, within):
    """`within` bounds the mean delta. The other checkpoint would give over ten times as much."""
    # With room for two, one rollout waits at the update while the queue is full.
    forced = quick_replay(trace, folder / "forced", engine=engine, weights=weights, settings={"max_num_seqs": 2})
    # An engine that starts on the second checkpoint proves that the switches loaded it properly.
    scored = quick_replay(trace, folder / "scored", engine=engine, weights=weights, mode="score", weight_versions=[1])
    assert (forced.token_count, scored.rollout_count) == (trace.token_count, 3)
    for candidate in (forced, scored):
        assert not candidate.replay["not_reproduced"]
        assert compare(trace, candidate).metrics["mean_abs_diff"] < within
    return forced


def compared_parts(replayed):
    (sentence,) = [line for line in replayed.replay["conditions"] if line.startswith("The weights match")]
    return sentence.partition("Not comparable")[0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype", "within"),
    [("sliding-window", "float32", 2e-3), ("hybrid-window", "bfloat16", 0.03), ("hybrid-linear", "bfloat16", 0.05)],
)
def test_windows_and_linear_attention(families, tmp_path, family, dtype, within):
    weights = [str(families / f"{family}-{seed}") for seed in (0, 1)]
    trace = record_update(tmp_path, NEWEST, weights, dtype=dtype, skip_tokenizer_init=True, **ON_DEVICE)
    assert_switches_and_scores(trace, tmp_path, NEWEST, weights, within)


def test_a_quantized_model(families, tmp_path):
    weights = [str(families / f"int8-{seed}") for seed in (0, 1)]
    trace = record_update(tmp_path, V32, weights, skip_tokenizer_init=True, enforce_eager=True)
    assert "CPUInt8ScaledMMLinearKernel" in trace.engine.config["worker.layers"]
    assert "quantized" in compared_parts(assert_switches_and_scores(trace, tmp_path, V32, weights, within=0.05))

    other = change_tensors(weights[0], tmp_path / "other", "layers.1.mlp.up_proj.weight_scale")
    with pytest.raises(RolltapeError, match=r"they differ in quantized\."):
        replay(trace, tmp_path / "refused", engine=V32, model=other, weight_versions=[0])


# Its kernel wants the columns in reverse, which a bare `load_weights` would not give it.
PERMUTING = """
from vllm.model_executor.layers import linear, quantization


class Reversed(linear.UnquantizedLinearMethod):
    def process_weights_after_loading(self, layer):
        if not (ONLY_ONCE and hasattr(layer, "is_reversed")):
            layer.weight.data, layer.is_reversed = layer.weight.data.flip(1), True

    def apply(self, layer, x, bias=None):
        return x.flip(-1) @ layer.weight.T


class Config(quantization.QuantizationConfig):
    get_name = lambda self: "reversed"
    get_supported_act_dtypes = lambda self: [__import__("torch").float32]
    get_min_capability = classmethod(lambda cls: 0)
    get_config_filenames = staticmethod(list)
    from_config = classmethod(lambda cls, config: cls())

    def get_quant_method(self, layer, prefix):
        return Reversed() if isinstance(layer, linear.LinearBase) else None


def register():
    quantization.register_quantization_config("reversed")(Config)
"""


@pytest.mark.parametrize(
    ("engine", "only_once", "refusal"),
    [(V32, False, None), (V32, True, "the same checkpoint again changed the weights"), (V0, False, "does not redo")],
)
def test_a_switch_permutes_as_the_first_load_did(families, tmp_path, monkeypatch, engine, only_once, refusal):
    write_plugin(tmp_path, "permuting", f"ONLY_ONCE = {only_once}" + PERMUTING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    weights = [str(families / f"dense-{seed}") for seed in (0, 1)]
    ids = {"prompt_token_ids": np.arange(8), "token_ids": np.arange(20)}
    rollouts = [make_rollout(version, versions=[version], version_starts=[0], **ids) for version in (0, 1)]
    trace = write_trace(tmp_path / "trace", rollouts, model=weights[0], dtype="float32")
    options = {
        "engine": engine,
        "weights": weights,
        "settings": {"quantization": "reversed", "skip_tokenizer_init": True},
    }
    if refusal:
        with pytest.raises(RolltapeError, match=f"cannot switch checkpoints.*{refusal}.*--weight-version"):
            replay(trace, tmp_path / "switched", **options)
    else:
        expected = replay(trace, tmp_path / "reference", engine="transformers", weights=weights)
        assert compare(expected, replay(trace, tmp_path / "switched", **options)).metrics["max_abs_diff"] < 1e-3


def test_the_newest_official_release_with_masked_tokens(families, interpreted, tmp_path):
    engine, weights = interpreted(OFFICIAL), [str(families / f"dense-{seed}") for seed in (0, 1)]
    arguments = {"dtype": "float32", "skip_tokenizer_init": True, "enforce_eager": True, "tokens": 3}
    trace = record_update(tmp_path, engine, weights, masked_token_ids=list(range(420, 512)), **arguments)
    assert_switches_and_scores(trace, tmp_path, engine, weights, within=1e-4)


@pytest.mark.gpu
def test_a_trained_mixture_of_experts(tmp_path):
    base = snapshot_download(TRAINED_MOE, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    # Only the experts differ, as when a trainer freezes the rest.
    weights = [base, str(change_tensors(base, tmp_path / "trained", "output_linear", step=250))]
    trace = record_update(tmp_path, NEWEST, weights, tokens=32, logprobs_mode="processed_logprobs", **ON_DEVICE)
    forced = assert_switches_and_scores(trace, tmp_path, NEWEST, weights, within=0.06)
    assert "experts" in compared_parts(forced)

    # transformers holds the experts in another order, and has the same digest of them.
    options = {"engine": "transformers", "weight_versions": [1], "noise": False}
    with pytest.raises(RolltapeError, match=r"version 1: they differ in experts\."):
        replay(trace, tmp_path / "refused", weights=[base, base], settings={"dtype": "bfloat16"}, **options)
    scored = replay(trace, tmp_path / "reference", weights=weights, **options)
    assert compare(trace, scored).metrics["mean_abs_diff"] < 0.08
    shutil.rmtree(tmp_path / "trained")
