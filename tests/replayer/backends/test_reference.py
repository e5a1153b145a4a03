"""The transformers back end on tiny random models, against scoring each sequence plainly."""

import json
import subprocess
from pathlib import Path

import pytest

from rolltape.replayer.backends.reference import settings_of
from rolltape.replayer.driver import replay
from rolltape.replayer.environments import prepare
from rolltape.replayer.environments.installer import uv
from rolltape.replayer.job import Job
from rolltape.replayer.reports import Reporter
from rolltape.traces.errors import RolltapeError
from tests.support import make_rollout, write_trace


def run_in_reference(function, folder):
    """Packages in the folder can be imported."""
    environment = prepare("transformers")
    command = [environment.python, "-m", "tests.replayer.backends.reference_cases", folder, function]
    variables = environment.variables() | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "-1"}
    variables["PYTHONPATH"] += f":{folder}"
    done = subprocess.run(command, env=variables, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return run_in_reference("cases", tmp_path_factory.mktemp("checkpoints"))


@pytest.mark.engine
def test_sharing_and_slicing_change_no_number_in_any_architecture(found):
    errors = dict(found["architectures"])
    bfloat16_head, float32_head = errors.pop("on_grid")
    assert bfloat16_head > 0.9 and float32_head < 0.2
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.engine
def test_one_load_rounds_as_a_model_that_was_loaded_in_each_dtype_does(found):
    for name, errors in found["noise"].items():
        assert errors["exact"] < 1e-4, (name, errors)
        assert errors["bfloat16"] == pytest.approx(errors["loaded in bfloat16"], rel=0.25), (name, errors)
        assert 0 < errors["float16"] < errors["bfloat16"] / 2, (name, errors)


@pytest.mark.engine
def test_passes_windows_and_lone_sequences_change_no_number(found):
    assert max(found["cut_up"]) < 1e-4


@pytest.mark.engine
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "mistral3", "ministral3"])
def test_a_model_that_also_reads_images_scores_text(found, name):
    model = found["with_images"][name]
    assert model["error"] < 1e-4
    assert "down_proj:0-1/2" in model["parts"]
    assert model["config"]["rms_norm_eps"] == 0.25


@pytest.mark.engine
def test_a_quantized_checkpoint_that_cannot_be_read_names_the_remedy(found):
    said = found["quantized"]
    for method, packages in {"awq": "gptqmodel", "gptq": "optimum", "compressed-tensors": "compressed-tensors"}.items():
        assert "--model" in said[method] and said[method].endswith(packages)
    assert "'unheard-of', which transformers cannot read" in said["unheard-of"]
    assert found["quantized_in_a_diagnosis"] == said["awq"]


@pytest.mark.engine
def test_a_compressed_checkpoint_is_scored_once_its_package_is_there(tmp_path):
    options = ["--python", prepare("transformers").python, "--target", tmp_path, "--no-deps"]
    uv("pip", "install", *options, "compressed-tensors", "loguru", doing="install compressed-tensors")
    assert run_in_reference("compressed_error", tmp_path) < 1e-4


@pytest.mark.engine
def test_a_missing_tensor_is_not_made_up(found):
    assert "lacks 1 of the model's tensors, such as model.layers.1.mlp.up_proj.weight" in found["incomplete"]


@pytest.mark.engine
def test_the_user_chooses_the_attention_and_the_model_cannot(found):
    used, errors = zip(*found["attention"], strict=True)
    assert used == ("sdpa", "eager", "without_masks") and max(errors) < 1e-4
    assert found["named_by_the_model"][0] == "sdpa" and found["named_in_a_diagnosis"] is None
    assert "sdap" in found["misspelled"]


@pytest.mark.engine
def test_weights_are_checked_when_only_one_side_is_in_float16(found):
    dtypes, recorded, others = zip(*found["weights"], strict=True)
    assert dtypes == ("torch.float32", "torch.bfloat16", "torch.float16")
    assert recorded == (None, None, None)
    assert all("does not hold the weights" in said for said in others)


@pytest.mark.engine
def test_a_gpu_that_torch_cannot_use_is_not_passed_over_in_silence(found):
    assert "cannot use the NVIDIA H100" in found["old_driver"] and "CUDA_VISIBLE_DEVICES" in found["old_driver"]


@pytest.mark.engine
def test_a_replay_on_a_cpu_is_in_float32_whatever_was_recorded(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    arguments = {"dtype": "bfloat16", "logprobs_mode": "processed_logprobs"}
    baseline = write_trace(tmp_path / "baseline", [make_rollout(0)], model=str(tiny_model), arguments=arguments)
    settings = {"attn_implementation": "eager"}
    replayed = replay(baseline, tmp_path / "out", engine="transformers", settings=settings)
    assert (replayed.engine.dtype, replayed.engine.config["worker.attention_backend"]) == ("float32", "eager")
    assert not replayed.replay["not_reproduced"]
    assert list(replayed.replay["noise"]) == ["bfloat16"]


@pytest.mark.engine
@pytest.mark.parametrize("digest", ["weights", "tokenizer"])
def test_other_weights_or_another_tokenizer_stop_a_replay(tiny_model, tmp_path, digest):
    engine = {"model": str(tiny_model), f"{digest}_digest": "0" * 16}
    source = write_trace(tmp_path / "source", [make_rollout(0)], **engine)
    with pytest.raises(RolltapeError, match=f"{digest} .* recorded"):
        replay(source, tmp_path / "replayed", engine="transformers")


def resolved(folder, **fields):
    return settings_of(Job("reference", "source", [], "output", "model", **fields), Reporter(folder / "report"))


def test_only_the_user_sets_the_dtype_and_the_attention(tmp_path):
    values = {"dtype": "bfloat16", "attn_implementation": "someone/kernel"}
    from_trace, from_user = resolved(tmp_path, carried=values), resolved(tmp_path, settings=values)
    assert (from_trace.dtype, from_trace.attn_implementation) == ("auto", None)
    assert (from_user.dtype, from_user.attn_implementation) == ("bfloat16", "someone/kernel")


def test_only_arguments_that_change_the_model_count_as_not_reproduced(tmp_path):
    idle = {"logprobs_mode": "raw_logprobs", "enable_prefix_caching": True, "enable_lora": True, "VLLM_USE_V1": "0"}
    settings = resolved(tmp_path, carried=idle | {"kv_cache_dtype": "auto", "rope_theta": 5e5})
    assert settings.hf_overrides == {"rope_theta": 5e5}
    assert not (tmp_path / "report").exists()
    resolved(tmp_path, carried=idle | {"kv_cache_dtype": "fp8", "quantization": "fp8", "disable_sliding_window": True})
    assert "(disable_sliding_window, kv_cache_dtype, quantization)" in (tmp_path / "report").read_text()
