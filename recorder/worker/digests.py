"""Reads from a loaded model, of vLLM or of transformers, the weights that tell its checkpoint from others.

Of a plain layer it reads a leading corner, which every tensor-parallel layout keeps on rank 0. Queries and keys are
left out: some loaders permute them for RoPE. Experts, quantized layers and adapters are rearranged for their kernels
and divided among workers, so of those it takes sums, which depend on neither.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rolltape.traces.columns import Array
from rolltape.traces.identity import WEIGHT_ROWS, join_parts, sums_digest, weights_digest

# 1,024 values a tensor, of which a bf16 RL step changes about ten.
_CORNER = 32
# vLLM holds a layer that can take an adapter as `base_layer`.
_PART = re.compile(
    r"(?:.*\.)?(?:model|language_model)\.(?:layers\.(?P<layer>\d+)\.)?(?:self_attn\.|mlp\.)?"
    r"(?P<kind>qkv_proj|v_proj|o_proj|down_proj|post_attention_layernorm|norm)(?P<adapted>\.base_layer)?"
    r"|(?:language_model\.)?(?P<head>lm_head)"
)
_LAYER = re.compile(r"\blayers\.(\d+)\.")
# Stacked, as vLLM and transformers 5 hold them; or one by one, as transformers 4 does.
_EXPERTS = re.compile(
    r"\.(w13_weight|w2_weight|experts\.(gate_up|down)_proj|block_sparse_moe\.(input|output)_linear\.weight)$"
    r"|\.experts\.(?P<expert>\d+)\.\w+\.weight$"
)
_QUANTIZED = re.compile("weight|scales")
_SUM_MODULUS = 2**16

# By kind of layer, then by layer: a number of values, and their sum modulo 2**16.
Sums = dict[str, dict[int, list[int]]]


def embedding_digest(embedding: Any, through_float16: bool = False) -> str:
    return weights_digest(_values(embedding.weight.data[:WEIGHT_ROWS], through_float16))


def part_digests(model: Any, through_float16: bool = False) -> str | None:
    """Of a model that one process holds whole."""
    sums = shard_sums(model, through_float16=through_float16)
    return join_parts(corner_digests(model, through_float16) | of_shards([sums]))


def corner_digests(model: Any, through_float16: bool = False) -> dict[str, str]:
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
    return digests


def shard_sums(model: Any, layout: str = "", through_float16: bool = False) -> Sums:
    """Of this process's share of the experts, and of the quantized layers, which compare only under one `layout`."""
    import torch

    stored = stored_tensors()
    sums: Sums = {}
    for path, module in model.named_modules():
        if not (layer := _LAYER.search(f"{path}.")):
            continue
        for name, parameter in module.named_parameters(recurse=False):
            tensor, experts = stored(parameter), _EXPERTS.search(f"{path}.{name}")
            if tensor.is_meta:
                continue

            if _is_quantized(module) and _QUANTIZED.search(name):
                kind, total = f"quantized:{layout}", int(_as_bytes(tensor).sum(dtype=torch.uint8))
            elif experts and not _is_quantized(module):
                numbers = [int(experts["expert"])] if experts["expert"] else _expert_numbers(module, len(tensor))
                each = _bit_sums(tensor[None] if experts["expert"] else tensor, through_float16)
                # An odd factor keeps every change, and tells one expert from another.
                kind, total = "experts", sum((2 * n + 1) * one for n, one in zip(numbers, each, strict=True))
            else:
                continue
            _add(sums, kind, int(layer[1]), tensor.numel(), total)
    return sums


def of_shards(shards: list[Sums]) -> dict[str, str]:
    """Digests from the sums of every worker. A name includes the number of values, which padding would change."""
    whole: Sums = {}
    for sums in shards:
        for kind, layers in sums.items():
            for layer, (count, total) in layers.items():
                _add(whole, kind, layer, count, total)

    digests = {}
    for kind, layers in whole.items():
        counts, totals = zip(*(layers[layer] for layer in sorted(layers)), strict=True)
        digests[f"{kind}{'/' if ':' in kind else ':'}{sum(counts)}"] = sums_digest(totals)
    return digests


def loaded_adapter_digest(adapter: Any) -> str:
    """Of one of vLLM's, in which a module's matrices stand alone or in lists."""

    def matrices(name: str) -> list[Any]:
        held = [getattr(layer, name) for layer in adapter.loras.values()]
        return [one for item in held for one in (item if isinstance(item, list) else [item]) if one is not None]

    return _adapter_digest(matrices("lora_a"), matrices("lora_b"))


def saved_adapter_digest(folder: str, in_float16: bool) -> str:
    from safetensors.torch import load_file

    saved = load_file(Path(folder, "adapter_model.safetensors"))
    tensors = {name: tensor.half() if in_float16 else tensor for name, tensor in saved.items()}
    down, up = ([tensors[name] for name in tensors if re.search(rf"lora_(embedding_)?{m}\b", name)] for m in "AB")
    return _adapter_digest(down, up)


def stored_tensors() -> Callable[[Any], Any]:
    """From a parameter to its values. Under prefetch offload, its `data` is a buffer that layers take turns in."""
    offloader = getattr(sys.modules.get("vllm.model_executor.offloader"), "get_offloader", lambda: None)()
    layers = getattr(offloader, "module_offloaders", [])
    offloaded = {id(one._param): one._cpu_storage for layer in layers for one in layer._param_offloaders.values()}
    return lambda parameter: offloaded.get(id(parameter), parameter.data)


def _adapter_digest(down: list[Any], up: list[Any]) -> str:
    """vLLM scales the second matrix as it loads it, so only its signs count."""
    bits = sum(_bit_sums(matrix[None], False)[0] for matrix in down) % _SUM_MODULUS
    signs = [sum(int((sign * matrix > 0).sum()) for matrix in up) for sign in (1, -1)]
    rounding = "/float16" if any(str(matrix.dtype) == "torch.float16" for matrix in down) else ""
    return f"adapter:{sum(matrix.numel() for matrix in down + up)}{rounding}={sums_digest([bits, *signs])}"


def _add(sums: Sums, kind: str, layer: int, count: int, total: int) -> None:
    before = sums.setdefault(kind, {}).get(layer, [0, 0])
    sums[kind][layer] = [before[0] + count, (before[1] + total) % _SUM_MODULUS]


def _bit_sums(stacked: Any, through_float16: bool) -> list[int]:
    """For each matrix, of its bits in bfloat16. They wrap in 16 bits: a wider sum would copy the weights."""
    import torch

    matrices = [stacked] if stacked.dtype == torch.bfloat16 and not through_float16 else stacked.split(1)
    rounded = ((part.half() if through_float16 else part).bfloat16() for part in matrices)
    sums = [part.view(torch.int16).sum(list(range(1, part.ndim)), dtype=torch.int16) for part in rounded]
    return list(torch.cat(sums).tolist())


def _as_bytes(tensor: Any) -> Any:
    import torch

    in_storage_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return in_storage_order.contiguous().view(-1).view(torch.uint8)


def _expert_numbers(module: Any, held: int) -> list[int]:
    """Under expert parallelism, a worker's first expert is not the model's."""
    places = getattr(module, "_expert_map", getattr(module, "expert_map", None))
    return list(range(held)) if places is None else list(map(places.tolist().index, range(held)))


def _is_quantized(module: Any) -> bool:
    """An attention layer has a method too, for the scales of its KV cache."""
    method = getattr(module, "quant_method", None)
    # A wrapper that adds communication between workers keeps the method that it replaced.
    name = type(getattr(method, "old_quant_method", method)).__name__
    return method is not None and "Unquantized" not in name and not hasattr(module, "impl")


def _corners(model: Any) -> Iterator[tuple[str, int, Any]]:
    modules, stored = dict(model.named_modules()), stored_tensors()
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
        corner = _leading(module, stored) if kind.endswith("norm") else _corner(module, first_row, stored)
        if corner is not None and not corner.is_meta:
            yield kind.removeprefix("qk"), int(part["layer"] or -1), corner


def _leading(norm: Any, stored: Callable[[Any], Any]) -> Any:
    weight = getattr(norm, "weight", None)
    return None if weight is None else stored(weight)[: _CORNER**2]


def _corner(linear: Any, first_row: int, stored: Callable[[Any], Any]) -> Any:
    """None where the checkpoint's own values are not to be had, as under quantization."""
    import torch

    is_plain = type(getattr(linear, "quant_method", None)).__name__.startswith("Unquantized")
    if not (is_plain or type(linear) is torch.nn.Linear):
        return None

    weight = stored(linear.weight)
    if not weight.numel() and hasattr(linear, "input_size_per_partition"):
        # The CPU back end packs a weight away. Unit vectors bring its columns back exactly.
        units = torch.eye(_CORNER, linear.input_size_per_partition, dtype=linear.params_dtype)
        weight = linear.cpu_linear(units, linear.weight, None).T

    corner = weight[first_row : first_row + _CORNER, :_CORNER] if weight.ndim == 2 else None
    return corner if corner is not None and corner.shape == (_CORNER, _CORNER) else None


def _values(tensor: Any, through_float16: bool) -> Array:
    values: Array = (tensor.half() if through_float16 else tensor).float().cpu().numpy()
    return values
