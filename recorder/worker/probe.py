"""Runs in a worker, which alone knows the weights, the device and the kernels.

The worker may not have rolltape: `rpc.py` sends this module as code, and gets plain data back.
"""

import sys
import zlib
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

from rolltape.recorder.hooks import observe
from rolltape.recorder.worker.digests import (
    corner_digests,
    embedding_digest,
    loaded_adapter_digest,
    shard_sums,
    stored_tensors,
)
from rolltape.recorder.worker.kernels import device_name, kernel_variables, kernels_of
from rolltape.traces.identity import WEIGHT_ROWS

METHOD = "rolltape_probe"
# Per tensor. A bf16 RL step changes about one weight in a hundred, so a handful would miss it.
_SAMPLED_WEIGHTS = 512
_SAMPLED_OF_EACH_EXPERT = 64
# A float32 head would put this many logits on a 16-bit grid by no chance.
_SAMPLED_LOGITS = 64


def install(worker: Any) -> None:
    model = loaded_model(worker)
    if not hasattr(model, "rolltape_loads"):
        _count_loads(model)
        _sample_logits(model)
    setattr(worker, METHOD, partial(probe, worker))


def probe(worker: Any, known: list[list[int]]) -> dict[str, Any]:
    """Never raises: one failed worker would leave the others' replies unread in vLLM's queues."""
    try:
        runner, model = model_runner(worker), loaded_model(worker)
        reply = {
            "fingerprint": fingerprint(model, runner.vllm_config),
            "loads": model.rolltape_loads,
            "label": _take_label(),
            "adapters": _adapters(runner),
            "head_dtype": _head_dtype(model, runner.vllm_config),
        }
        is_known = [reply["fingerprint"], reply["loads"]] in known
        return reply if is_known else reply | _description(runner, model)
    except Exception as error:
        return {"failure": repr(error)}


def model_runner(worker: Any) -> Any:
    # V0 wraps the worker for speculative decoding.
    return getattr(worker, "scorer_worker", worker).model_runner


def loaded_model(worker: Any) -> Any:
    return model_runner(worker).get_model()


def runner_generation(runner: Any) -> str:
    if hasattr(runner, "req_states"):
        return "MR2"
    return "MR1" if hasattr(runner, "input_batch") else "V0"


def fingerprint(model: Any, config: Any) -> int:
    import torch

    # Expert load balancing moves experts about without any update.
    balanced = getattr(config.parallel_config, "enable_eplb", False)
    stored = stored_tensors()

    samples = defaultdict(list)
    for name, parameter in model.named_parameters():
        tensor = stored(parameter)
        # Scalars include KV-cache scales, which calibrate themselves, and a workspace is a kernel's scratch memory.
        if tensor.numel() > 1 and not (tensor.is_meta or "workspace" in name or (balanced and "experts" in name)):
            samples[tensor.device].append(_sample(tensor).view(torch.uint8))

    checksum = 0
    for on_device in samples.values():
        checksum = zlib.crc32(torch.cat(on_device).cpu().numpy(), checksum)
    return checksum


def _sample(tensor: Any) -> Any:
    """By storage order, so that transposed weights are not copied. Stacked experts each give a share."""
    if hasattr(tensor, "__tensor_flatten__"):  # a quantized tensor that wraps plain ones
        return _sample(getattr(tensor, tensor.__tensor_flatten__()[0][0]))

    # An expanded tensor has more elements than its storage.
    extent = tensor.numel() if tensor.is_contiguous() else _extent(tensor)
    shares = min(len(tensor), extent) if tensor.ndim > 2 else 1
    stride = extent // shares
    count = min(stride, _SAMPLED_WEIGHTS if shares == 1 else _SAMPLED_OF_EACH_EXPERT)

    offset = tensor.storage_offset() + (stride - count) // 2
    if shares == 1:
        return tensor.as_strided((count,), (1,), offset)
    return tensor.as_strided((shares, count), (stride, 1), offset).ravel()


def _extent(tensor: Any) -> int:
    return 1 + int(sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)))


def _description(runner: Any, model: Any) -> dict[str, Any]:
    embeddings = (module for module in model.modules() if type(module).__name__ == "VocabParallelEmbedding")
    kernels = kernels_of(runner, model)
    reply: dict[str, Any] = {
        "runner": runner_generation(runner),
        "device": device_name(runner.device),
        "kernels": kernels,
        "weights_digest": None,
        "corners": {},
        "shard_sums": {},
    }

    # A layer of an unknown make must not end the tracking of updates.
    with suppress(Exception):
        reply["weights_digest"] = next((_embedding_digest(one) for one in embeddings if hasattr(one, "weight")), None)
    with suppress(Exception):
        reply["corners"] = corner_digests(model)
    with suppress(Exception):
        if not getattr(runner.vllm_config.parallel_config, "enable_eplb", False):
            reply["shard_sums"] = shard_sums(model, layout=_layout(runner, kernels))
    return reply


def _embedding_digest(embedding: Any) -> str | None:
    """None where a tiny vocabulary leaves this worker fewer rows than a digest covers."""
    return embedding_digest(embedding) if len(embedding.weight) >= min(WEIGHT_ROWS, embedding.org_vocab_size) else None


def _layout(runner: Any, kernels: dict[str, str]) -> str:
    """All that decides the bytes into which vLLM turns a quantized layer."""
    import vllm

    config = runner.vllm_config
    parts = [vllm.__version__, device_name(runner.device), kernels.get("layers"), config.model_config.dtype]
    parts += [config.parallel_config.tensor_parallel_size, config.parallel_config.enable_expert_parallel]
    parts += [(name, value) for name, value in sorted(kernel_variables().items()) if name.startswith("VLLM_")]
    return f"{zlib.crc32(repr(parts).encode()):08x}"


def _hints() -> Any:
    """None in a worker that has not imported rolltape."""
    return getattr(sys.modules.get("rolltape.recorder.worker.rpc"), "hints", None)


def _take_label() -> str | None:
    label: str | None = None
    if hints := _hints():
        label, hints.label = hints.label, None
    return label


def _count_loads(model: Any) -> None:
    """A load counts as an update even where it changes none of the sampled weights."""

    def count(*_: Any, **__: Any) -> None:
        model.rolltape_loads += 1
        if hints := _hints():
            hints.loads += 1

    model.rolltape_loads = 0
    observe(model, "load_weights", before=count)


def _adapters(runner: Any) -> dict[int, str]:
    if not (manager := getattr(runner, "lora_manager", None)):
        return {}

    loaded = manager._adapter_manager.list_adapters()
    for adapter in loaded.values():
        if not hasattr(adapter, "rolltape_digest"):
            adapter.rolltape_digest = loaded_adapter_digest(adapter)
    return {int(number): adapter.rolltape_digest for number, adapter in loaded.items()}


def _sample_logits(model: Any) -> None:
    """Trainers patch the head to float32 in several ways, and none of them shows in the configuration."""

    def keep(module: Any, inputs: Any, logits: Any) -> None:
        if getattr(logits, "ndim", None) == 2 and len(logits):
            model.rolltape_logits = logits[0, :_SAMPLED_LOGITS].clone()
            for hook in hooks:
                hook.remove()

    heads = (module for module in model.modules() if type(module).__name__.startswith("LogitsProcessor"))
    hooks = [head.register_forward_hook(keep) for head in heads]


def _head_dtype(model: Any, config: Any) -> str | None:
    if (logits := getattr(model, "rolltape_logits", None)) is None:
        return None
    model.rolltape_logits = logits = logits.cpu()

    # Logits that were only cast to float32 still lie on the grid of the model's dtype.
    dtype = config.model_config.dtype
    was_rounded = logits.to(dtype).to(logits.dtype).nan_to_num().equal(logits.nan_to_num())
    return str(dtype if was_rounded else logits.dtype).removeprefix("torch.")
