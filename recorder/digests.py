"""Reads from a loaded model, of vLLM or of transformers, the weights that tell its checkpoint from others.

Each part is a leading corner, which every tensor-parallel layout keeps on rank 0. Queries and keys are left out: some
loaders permute them for RoPE.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rolltape.traces.columns import Array
from rolltape.traces.identity import WEIGHT_ROWS, join_parts, weights_digest

# 1,024 values a tensor, of which a bf16 RL step changes about ten.
_CORNER = 32
# vLLM holds a layer that can take an adapter as `base_layer`.
_PART = re.compile(
    r"(?:.*\.)?(?:model|language_model)\.(?:layers\.(?P<layer>\d+)\.)?(?:self_attn\.|mlp\.)?"
    r"(?P<kind>qkv_proj|v_proj|o_proj|down_proj|post_attention_layernorm|norm)(?P<adapted>\.base_layer)?"
    r"|(?:language_model\.)?(?P<head>lm_head)"
)


def embedding_digest(embedding: Any, through_float16: bool = False) -> str:
    return weights_digest(_values(embedding.weight.data[:WEIGHT_ROWS], through_float16))


def part_digests(model: Any, through_float16: bool = False) -> str | None:
    """A digest for each kind of tensor, over all layers. Its name says which, so that only like meets like."""
    import torch

    corners = defaultdict[str, dict[int, Any]](dict)
    for kind, layer, corner in _corners(model):
        # A model with two decoders has no one tensor of that name.
        corners[kind][layer] = None if layer in corners[kind] else corner
    digests = {}
    for kind, by_layer in corners.items():
        if layers := sorted(layer for layer, corner in by_layer.items() if corner is not None):
            name = kind if layers == [-1] else f"{kind}:{layers[0]}-{layers[-1]}/{len(layers)}"
            device = by_layer[layers[0]].device
            values = _values(torch.cat([by_layer[layer].to(device).ravel() for layer in layers]), through_float16)
            # A packed layer is read through a product, which loses the sign of zero and what is next to zero.
            values[abs(values) < 1e-30] = 0
            digests[name] = weights_digest(values[None])
    return join_parts(digests)


def _corners(model: Any) -> Iterator[tuple[str, int, Any]]:
    modules = dict(model.named_modules())
    for name, module in modules.items():
        if not (part := _PART.fullmatch(name)) or hasattr(module, "base_layer"):
            continue
        kind, owner = part["kind"] or part["head"], modules.get(name.partition(".qkv_proj")[0])
        in_vllm = hasattr(module, "quant_method")
        # With peft, the engine may have held this layer with the adapter merged in.
        if part["adapted"] and not in_vllm:
            continue
        # vLLM normalises such a head as it loads it, and has nothing to load into the values of such a layer.
        if kind == "lm_head" and getattr(getattr(model, "config", None), "norm_head", False):
            continue
        if kind == "qkv_proj" and (not in_vllm or getattr(owner, "is_kv_shared_layer", False)):
            continue
        first_row = sum(module.output_partition_sizes[:2]) if kind == "qkv_proj" else 0
        corner = _leading(module) if kind.endswith("norm") else _corner(module, first_row)
        if corner is not None and not corner.is_meta:
            yield kind.removeprefix("qk"), int(part["layer"] or -1), corner


def _leading(norm: Any) -> Any:
    weight = getattr(norm, "weight", None)
    return None if weight is None else weight.data[: _CORNER**2]


def _corner(linear: Any, first_row: int) -> Any:
    """None where the checkpoint's own values are not to be had, as under quantization."""
    import torch

    is_plain = type(getattr(linear, "quant_method", None)).__name__.startswith("Unquantized")
    if not (is_plain or type(linear) is torch.nn.Linear):
        return None
    weight = linear.weight.data
    if not weight.numel() and hasattr(linear, "input_size_per_partition"):
        # The CPU back end packs a weight away. Unit vectors bring its columns back exactly.
        units = torch.eye(_CORNER, linear.input_size_per_partition, dtype=linear.params_dtype)
        weight = linear.cpu_linear(units, linear.weight, None).T
    corner = weight[first_row : first_row + _CORNER, :_CORNER] if weight.ndim == 2 else None
    return corner if corner is not None and corner.shape == (_CORNER, _CORNER) else None


def _values(tensor: Any, through_float16: bool) -> Array:
    values: Array = (tensor.half() if through_float16 else tensor).float().cpu().numpy()
    return values
