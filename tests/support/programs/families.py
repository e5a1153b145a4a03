"""Saves two tiny random checkpoints of each kind of model."""

import json

import torch
import transformers
from common import checkpoint, options
from safetensors.torch import save_file

DECODER = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 64}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08}
DECODER |= {"max_position_embeddings": 1024}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
LINEAR = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 2}
LINEAR |= {"linear_num_value_heads": 2, "shared_expert_intermediate_size": 128}
FAMILIES = {
    "dense": ("llama", {}),
    "sliding-window": ("mistral", {"sliding_window": 64}),
    "hybrid-window": ("gemma3_text", {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}),
    "hybrid-linear": ("qwen3_next", EXPERTS | LINEAR | {"layer_types": ["linear_attention", "full_attention"]}),
    "experts": ("qwen3_moe", EXPERTS),
    "int8": ("llama", {}),
}
INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
W8A8 = {
    "targets": ["Linear"],
    "weights": INT8 | {"strategy": "channel", "dynamic": False},
    "input_activations": INT8 | {"strategy": "token", "dynamic": True},
}


def quantize(folder):
    tensors = checkpoint(folder)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale"] = scale = tensors[name].float().abs().amax(1, keepdim=True) / 127
        tensors[name] = (tensors[name] / scale).round().to(torch.int8)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    scheme = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"all": W8A8}}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme | {"ignore": ["lm_head"]}}))


if __name__ == "__main__":
    folder, _ = options()
    for family, (architecture, values) in FAMILIES.items():
        for seed in (0, 1):
            torch.manual_seed(seed)
            config = transformers.AutoConfig.for_model(architecture, **DECODER | values)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.save_pretrained(folder / f"{family}-{seed}")
            if family == "int8":
                quantize(folder / f"{family}-{seed}")
