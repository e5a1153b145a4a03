"""Loads checkpoints into a running model, and computes its head in float32. Mostly runs in the workers."""

import inspect
import json
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from rolltape.recorder.hooks import around, observe
from rolltape.recorder.worker.probe import fingerprint, loaded_model, model_runner
from rolltape.traces.errors import RolltapeError

# Rows of the head that are cast at a time. A whole float32 copy would take gigabytes that vLLM has not reserved.
_HEAD_ROWS = 4096


def checkpoint_files(checkpoint: str) -> list[str]:
    """Only safetensors: the other formats are pickles."""
    from huggingface_hub import snapshot_download

    try:
        patterns = ["*.safetensors", "*.safetensors.index.json"]
        folder = Path(
            checkpoint if Path(checkpoint).exists() else snapshot_download(checkpoint, allow_patterns=patterns)
        )
    except (OSError, ValueError) as error:
        raise RolltapeError(f"cannot find the checkpoint {checkpoint}. Check --weights.") from error

    files = sorted(folder.glob("*.safetensors"))
    # Some checkpoints hold their weights twice, under two sets of names.
    if (index := folder / "model.safetensors.index.json").exists():
        listed = set(json.loads(index.read_text())["weight_map"].values())
        files = [file for file in files if file.name in listed]
    if not files:
        raise RolltapeError(f"{checkpoint} has no .safetensors files. Save the checkpoint in that format.")
    return list(map(str, files))


def why_not_reloadable(worker: Any, files: list[str]) -> str | None:
    """Loads the checkpoint that the model already holds, which must then hold the very same values."""
    import torch

    model, config = loaded_model(worker), model_runner(worker).vllm_config
    # In these two cases a stale copy would pass the trial.
    if not _reloads_layerwise(worker) and (config.model_config.quantization or config.model_config.use_mla):
        return "this release does not redo what it derives from the weights as it loads them"
    if any(getattr(layer, "cpu_linear", None) not in (None, torch.nn.functional.linear) for layer in model.modules()):
        return "its workers have packed their weights away"

    before = fingerprint(model, config)
    if problem := load_checkpoint(worker, files):
        return problem
    return None if fingerprint(model, config) == before else "loading the same checkpoint again changed the weights"


def load_checkpoint(worker: Any, files: list[str]) -> str | None:
    """Returns what went wrong, if anything."""
    import torch
    from safetensors import safe_open

    model, loaded = loaded_model(worker), set[str]()

    def tensors() -> Iterator[tuple[str, Any]]:
        for name in files:
            with safe_open(name, "pt") as file:
                yield from ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118

    def load_weights(weights: Any, original: Callable[[Any], Any] = model.load_weights) -> Any:
        loaded.update((names := original(weights)) or ())
        return names

    # Some kernels take their dtype from the default, which vLLM sets for the first load alone.
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(model_runner(worker).vllm_config.model_config.dtype)
    try:
        with torch.no_grad(), patch.object(model, "load_weights", load_weights):
            if _reloads_layerwise(worker):
                worker.reload_weights(weights_iterator=tensors())
            else:
                load_weights(tensors())
    except Exception as error:
        return f"vLLM raised {repr(error)[:300]}"
    finally:
        torch.set_default_dtype(default_dtype)

    # vLLM would keep the old values of those.
    if lacking := sorted(vars(model).setdefault("rolltape_loaded", loaded) - loaded):
        return f"it lacks {lacking[0]}" + (f" and {len(lacking) - 1} more" if lacking[1:] else "")
    return None


def _reloads_layerwise(worker: Any) -> bool:
    """From 0.18 on, a reload rearranges and quantizes each layer again, as the first load did."""
    reload = getattr(model_runner(worker), "reload_weights", None)
    takes = inspect.signature(reload).parameters if reload else {}
    return bool(find_spec("vllm.model_executor.model_loader.reload") and {"weights_iterator", "kwargs"} & set(takes))


def keep_reloadable() -> bool:
    """The CPU back end packs weights at start-up, and a reload leaves some stale. Says whether that is at hand."""
    import torch
    from vllm import _custom_ops
    from vllm.model_executor.layers import fused_moe, utils
    from vllm.platforms import current_platform

    def leave_unpacked(original: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
        if layer.weight.ndim == 2:
            layer.cpu_linear = torch.nn.functional.linear
        else:
            original(layer, *args, **kwargs)  # a convolution, whose kernel takes nothing else

    def pack_experts_again(method: Any, *_: Any, **__: Any) -> None:
        method.moe_kernel = None

    def keep_scales(handler: Any, weight: Any, scales: Any, *_: Any, **__: Any) -> None:
        handler.scales = scales  # it holds only their address

    if not (current_platform.is_cpu() and hasattr(utils, "dispatch_cpu_unquantized_gemm")):
        return False
    around(utils, "dispatch_cpu_unquantized_gemm", leave_unpacked)
    if hasattr(experts := getattr(fused_moe, "UnquantizedFusedMoEMethod", None), "_init_moe_kernel"):
        observe(experts, "process_weights_after_loading", before=pack_experts_again)
    if hasattr(_custom_ops, "create_onednn_scaled_mm"):
        observe(_custom_ops, "create_onednn_scaled_mm", after=keep_scales)
    return True


def has_float32_head() -> bool:
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    return hasattr(LogitsProcessor, "_apply_head")


def use_float32_head(worker: Any) -> str | None:
    """For releases that lack the setting. Any embedding may be the head, since tied models have only the one."""
    import torch
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    def apply(layer: Any, hidden: Any, bias: Any = None) -> Any:
        hidden, logits = hidden.float(), hidden.new_empty((*hidden.shape[:-1], len(layer.weight)), dtype=torch.float32)
        for part, rows in zip(logits.split(_HEAD_ROWS, -1), layer.weight.split(_HEAD_ROWS), strict=True):
            part.copy_(hidden @ rows.float().T)
        return logits if bias is None else logits.add_(bias)

    for module in loaded_model(worker).modules():
        if isinstance(module, VocabParallelEmbedding):
            if "Unquantized" not in type(module.quant_method).__name__:
                return "this model's head is quantized"
            module.quant_method.apply = apply
    return None
