"""Run in the reference's environment: saves tiny random checkpoints, loads them as a replay does, and prints JSON."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file, save_file

from rolltape.replayer.backends.reference import ModelSettings, forward, replay
from rolltape.replayer.backends.reference.model import load_model, model_digests
from rolltape.replayer.backends.reference.service import SketchService
from rolltape.replayer.gpus import Gpus
from rolltape.replayer.job import Job
from rolltape.replayer.reports import Reporter
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from tests.replayer.backends.tiny_models import DECODER, architecture_errors, build, largest_error, noise_errors

FOLDER = Path(sys.argv[1])
MROPE = {"head_dim": 8, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
PIXTRAL = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
PIXTRAL |= {"num_attention_heads": 2}
# Past this many positions Ministral scales its queries, which must follow a token's depth and not its place in a pass.
MINISTRAL = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 8}
MINISTRAL = {"model_type": "ministral3", "head_dim": 8, "rope_parameters": MINISTRAL | {"llama_4_scaling_beta": 0.1}}
# The image tokens are among those that are scored, as text.
WITH_IMAGES = {
    "qwen2_5_vl": ("qwen2_5_vl", MROPE, QWEN_VISION, {"image_token_id": 1}),
    "qwen3_vl": ("qwen3_vl", MROPE, QWEN_VISION | {"deepstack_visual_indexes": [0]}, {"image_token_id": 1}),
    "mistral3": ("mistral3", {"model_type": "mistral", "head_dim": 8}, PIXTRAL, {"image_token_index": 1}),
    "ministral3": ("mistral3", MINISTRAL, PIXTRAL, {"image_token_index": 1}),
}
QUANTIZED = {
    "awq": {"bits": 4, "group_size": 32, "version": "gemm"},
    "gptq": {"bits": 4, "group_size": 32},
    "compressed-tensors": {"format": "pack-quantized", "quantization_status": "compressed"},
    "unheard-of": {},
}


def saved(name, model, **config):
    model.save_pretrained(FOLDER / name)
    file = FOLDER / name / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return str(FOLDER / name)


def refusal(action, *arguments):
    try:
        action(*arguments)
    except RolltapeError as error:
        return str(error)
    return None


def with_images(name):
    kind, text, vision, rest = WITH_IMAGES[name]
    config = transformers.AutoConfig.for_model(kind, text_config=DECODER | text, vision_config=dict(vision), **rest)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    path = saved(name, model)
    loaded = load_model(ModelSettings(path))
    settings = {"model": path, "hf_overrides": {"text_config": {"rms_norm_eps": 0.25}}}
    facts = SketchService().answer({"settings": settings, "spans": []})
    return {"error": largest_error(loaded, model), "parts": model_digests(loaded)[1], "config": facts["config"]}


def attention(path, asked):
    model = load_model(ModelSettings(path, attn_implementation=asked))
    return [model.config._attn_implementation, largest_error(model)]


def without_masks(module, query, key, value, attention_mask, **rest):
    """Stands in for flash attention, which needs a GPU: it is causal, whatever the mask."""
    return transformers.AttentionInterface()["sdpa"](module, query, key, value, None, **rest | {"is_causal": True})


def incomplete():
    file = Path(saved("incomplete", build("llama")), "model.safetensors")
    save_file({name: tensor for name, tensor in load_file(file).items() if "1.mlp.up_proj" not in name}, file)
    return str(file.parent)


def weights_check(stored, recorded, device):
    """What a replay says of the recorded checkpoint and of another. Only the choice of dtype follows `device`."""
    models = [build("llama").to(stored) for _ in range(2)]
    paths = [saved(f"weights-{number}", model) for number, model in enumerate(models)]
    embedding, parts = model_digests(models[0].to(getattr(torch, recorded)))
    engine = Engine(dtype=recorded, weights_digest=embedding, part_digests=parts)
    job, found = Job("reference", "source", [], "output", paths[0], recorded=engine), []
    load = transformers.AutoModelForCausalLM.from_pretrained
    for path in paths:
        with (
            patch("rolltape.replayer.backends.reference.model.DEVICE", device),
            patch.object(
                transformers.AutoModelForCausalLM,
                "from_pretrained",
                lambda *arguments, device_map, **options: load(*arguments, **options),
            ),
        ):
            model = load_model(ModelSettings(path))
        found.append(refusal(replay._check_weights, job, model, ModelSettings(path), path, [0]))
    return [str(model.dtype), *found]


def compressed_error():
    """With the package that the error names, a 4-bit checkpoint against plain weights of the same values."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model, judge = (build("llama", hidden_size=128, intermediate_size=128) for _ in range(2))
    apply_quantization_config(model, QuantizationConfig(config_groups={"W4A16": ["Linear"]}, ignore=["lm_head"]))
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        layer.weight_scale.fill_(1 / 32)
        layer.weight.copy_((layer.weight * 8).round().clamp(-8, 7) / 32)
    judge.load_state_dict(model.state_dict(), strict=False)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    compressor.update_config(path := saved("compressed", model))
    return largest_error(load_model(ModelSettings(path)), judge)


def under_an_old_driver(path):
    gpus = Gpus({"NVIDIA H100": replay.Version("9.0")}, replay.Version("11.8"))
    job = Job("reference", "source", [], "output", path)
    with patch.object(replay, "find_gpus", lambda: gpus):
        return refusal(replay.replay, job, ModelSettings(path), Reporter(FOLDER / "report"))


def cases():
    architectures = architecture_errors()
    noise = {name: noise_errors(name, torch.bfloat16) for name in ("llama", "gemma2", "qwen3_moe", "mamba")}
    noise |= {name: noise_errors(name, torch.float32) for name in ("gpt2", "mistral")}

    # Several passes of several windows, and one sequence that runs alone.
    forward.WINDOW["cpu"], forward.PASS["cpu"], forward.ALONE = 7, 20, range(2, 100)
    transformers.AttentionInterface.register("without_masks", without_masks)
    plain = saved("plain", build("llama"))
    quantized = {
        method: saved(method, build("llama"), quantization_config={"quant_method": method} | config)
        for method, config in QUANTIZED.items()
    }
    naming_a_kernel = saved("kernel", build("llama"), attn_implementation="kernels-community/flash-attn3")
    return {
        "architectures": architectures,
        "noise": noise,
        "cut_up": [largest_error(build(name)) for name in ("llama", "qwen3_moe", "gemma2")],
        "with_images": {name: with_images(name) for name in WITH_IMAGES},
        "quantized": {method: refusal(load_model, ModelSettings(path)) for method, path in quantized.items()},
        "quantized_in_a_diagnosis": refusal(
            SketchService().answer, {"settings": {"model": quantized["awq"]}, "spans": []}
        ),
        "attention": [attention(plain, asked) for asked in (None, "eager", "without_masks")],
        "named_by_the_model": attention(naming_a_kernel, None),
        "named_in_a_diagnosis": refusal(SketchService().answer, {"settings": {"model": naming_a_kernel}, "spans": []}),
        "misspelled": refusal(attention, plain, "sdap"),
        "incomplete": refusal(load_model, ModelSettings(incomplete())),
        "weights": [
            weights_check(torch.float32, "float16", "cpu"),
            weights_check(torch.bfloat16, "float16", "cuda"),
            weights_check(torch.float16, "bfloat16", "cuda"),
        ],
        "old_driver": under_an_old_driver(plain),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print(json.dumps(globals()[sys.argv[2]]()))
