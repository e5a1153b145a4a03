"""Loads checkpoints into a running model, and computes its head in float32. Mostly runs in the workers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rolltape.recorder.probe import loaded_model
from rolltape.traces.errors import RolltapeError


def checkpoint_files(checkpoint: str) -> list[str]:
    """Only safetensors: the other formats are pickles."""
    from huggingface_hub import snapshot_download

    try:
        folder = (
            checkpoint if Path(checkpoint).exists() else snapshot_download(checkpoint, allow_patterns="*.safetensors")
        )
    except (OSError, ValueError) as error:
        raise RolltapeError(f"cannot find the checkpoint {checkpoint}. Check --weights.") from error
    if files := sorted(map(str, Path(folder).glob("*.safetensors"))):
        return files
    raise RolltapeError(f"{checkpoint} has no .safetensors files. Save the checkpoint in that format.")


def load_checkpoint(worker: Any, files: list[str]) -> None:
    import torch
    from safetensors import safe_open

    def tensors() -> Iterator[tuple[str, Any]]:
        for name in files:
            with safe_open(name, "pt") as file:
                yield from ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118

    model = loaded_model(worker)
    with torch.inference_mode():
        model.load_weights(tensors())
    for module in model.modules():
        vars(module).pop("rolltape_float32_weight", None)


def keep_reloadable() -> None:
    """The CPU back end packs linear weights away at start-up, after which none can be loaded."""
    import torch
    from vllm.model_executor.layers import utils

    def leave_unpacked(layer: Any, *_: Any, **__: Any) -> None:
        layer.cpu_linear = torch.nn.functional.linear

    utils.dispatch_cpu_unquantized_gemm = leave_unpacked


def has_float32_head() -> bool:
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    return hasattr(LogitsProcessor, "_apply_head")


def use_float32_head(worker: Any) -> None:
    """For releases that lack the setting. Any embedding may be the head, since tied models have only the one."""
    import torch
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    def apply(layer: Any, hidden: Any, bias: Any = None) -> Any:
        if "rolltape_float32_weight" not in vars(layer):
            vars(layer)["rolltape_float32_weight"] = layer.weight.data.float()
        return torch.nn.functional.linear(
            hidden.float(), layer.rolltape_float32_weight, None if bias is None else bias.float()
        )

    model = loaded_model(worker)
    for module in model.modules():
        if isinstance(module, VocabParallelEmbedding):
            module.quant_method.apply = apply
    model.rolltape_head_dtype = "float32"
