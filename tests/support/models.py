"""Tiny random Llama checkpoints and LoRA adapters, for tests in which the text does not matter."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from tests.support import MODEL

HIDDEN, LAYERS = 128, 2


def write_model(folder, seed=0, vocabulary=49152):
    """With the default vocabulary it has SmolLM2's tokenizer; with a smaller one, none."""
    shapes = {"model.embed_tokens": (vocabulary, HIDDEN), "lm_head": (vocabulary, HIDDEN), "model.norm": (HIDDEN,)}
    for layer in range(LAYERS):
        parts = {"self_attn.q_proj": (HIDDEN, HIDDEN), "self_attn.o_proj": (HIDDEN, HIDDEN)}
        parts |= {"self_attn.k_proj": (HIDDEN // 2, HIDDEN), "self_attn.v_proj": (HIDDEN // 2, HIDDEN)}
        parts |= {f"mlp.{name}_proj": (HIDDEN, HIDDEN) for name in ("gate", "up", "down")}
        parts |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": vocabulary,
        "max_position_embeddings": 4096,
        "torch_dtype": "float32",
        "eos_token_id": 2,
    }
    _write(folder, "config.json", config, "model.safetensors", shapes, seed)
    if vocabulary == 49152:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(hf_hub_download(MODEL, name), folder)
    return folder


def write_adapter(folder, seed):
    name = "base_model.model.model.layers.0.self_attn.o_proj"
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["o_proj", "lm_head"], "bias": "none"}
    shapes = {f"{name}.lora_A": (8, HIDDEN), f"{name}.lora_B": (HIDDEN, 8)}
    shapes |= {"base_model.model.lm_head.lora_A": (8, HIDDEN), "base_model.model.lm_head.lora_B": (49152, 8)}
    return _write(folder, "adapter_config.json", config, "adapter_model.safetensors", shapes, seed)


def change_tensors(model, folder, pattern, step=1):
    """A copy in which one weight in a hundred, in the tensors that match, has moved by steps of bfloat16 or int8."""
    for file in Path(shutil.copytree(model, folder, copy_function=shutil.copyfile)).glob("*.safetensors"):
        data = np.memmap(file)
        start = 8 + int.from_bytes(data[:8], "little")
        for name, tensor in json.loads(data[8:start].tobytes()).items():
            if re.search(pattern, name):
                kind, unit = {"F32": ("<u4", 2**16), "BF16": ("<u2", 1), "I8": ("u1", 1)}[tensor["dtype"]]
                data[start:][slice(*tensor["data_offsets"])].view(kind)[::101] += step * unit
        data.flush()
    return folder


def _write(folder, config_name, config, weights_name, shapes, seed):
    random, header, data = np.random.default_rng(seed), {}, bytearray()
    for name, shape in shapes.items():
        values = np.ones(shape) if len(shape) == 1 else random.normal(0, 0.15, shape)
        start = len(data)
        data += values.astype("<f4").tobytes()
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / weights_name).write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)
    (folder / config_name).write_text(json.dumps(config))
    return folder
