"""Which kernels a worker runs, and the environment variables that choose them."""

import os
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

from rolltape.recorder.hooks import around, observe

# By their words, since each release adds some. None of these may name code or a place: a replay takes them over.
_CHOOSES_KERNELS = re.compile(
    r"VLLM_(?!.*(PATH|DIR|FOLDER|PLUGIN|CACHE|DEBUG|HAS_))(USE_V1|USE_V2_MODEL_RUNNER|BATCH_INVARIANT|.*("
    r"ATTENTION|ATTN|MLA|GEMM|MATMUL|MOE|KERNEL|FLASHINFER|TRITON|MARLIN|CUTLASS|AITER|FUSED|_OPS|INDUCTOR"
    r"|FP4|FP8|INT4|ALLREDUCE|SYMM_MEM|PYNCCL).*)"
    r"|TRITON_F32_DEFAULT|NVIDIA_TF32_OVERRIDE|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|NCCL_(ALGO|PROTO)"
)
_FUSED_SAMPLERS = ("flashinfer_sample", "xpu_sample")
# The first compute capability with TF32.
_AMPERE = 80


def chooses_kernels(variable: str) -> bool:
    return bool(_CHOOSES_KERNELS.fullmatch(variable))


def kernel_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if chooses_kernels(name)}


def device_name(device: Any) -> str:
    import torch

    return str(torch.cuda.get_device_name(device) if device.type == "cuda" else device.type)


def kernels_of(runner: Any, model: Any) -> dict[str, str]:
    """Class names, mostly: vLLM picks a class for each kernel, by the device and by what is installed."""
    attention, layers = set(), set()
    for module in model.modules():
        if (implementation := getattr(module, "impl", None)) is not None:
            version = getattr(implementation, "vllm_flash_attn_version", None)
            attention.add(type(implementation).__name__ + (f" {version}" if version else ""))
        layers |= _kernel_names(getattr(module, "quant_method", None)) | _kernel_names(getattr(module, "scheme", None))

    layers -= {"UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"}
    found = {"attention_backend": ", ".join(sorted(attention)), "layers": ", ".join(sorted(layers))}

    if sampler := getattr(runner, "sampler", None):
        top_p = getattr(getattr(sampler, "topk_topp_sampler", None), "forward", None)
        is_fused = getattr(sampler, "use_flashinfer", getattr(top_p, "__name__", None) == "forward_cuda")
        found["sampler"] = "FlashInfer" if is_fused else "native"

    if str(runner.vllm_config.model_config.dtype) == "torch.float32":
        in_triton = re.search("Triton|Flex|MoE", " ".join(attention | layers)) or runner.vllm_config.lora_config
        found["float32_matmul"] = "tf32" if _uses_tf32(bool(in_triton)) else "ieee"
    return {name: value for name, value in found.items() if value}


def _kernel_names(method: Any) -> set[str]:
    if method is None:
        return set()

    names = {type(method).__name__}
    for attribute, value in vars(method).items():
        if attribute.endswith("backend") and isinstance(getattr(value, "name", None), str):
            names.add(value.name)
        elif re.fullmatch("kernel|.*_linear|fused_experts", attribute) and type(value).__module__.startswith("vllm."):
            names.add(type(value).__name__)
    return names


def _uses_tf32(in_triton: bool) -> bool:
    """Triton multiplies float32 matrices with 10 bits of mantissa unless it is told not to; torch only if told to."""
    import torch
    from vllm.platforms import current_platform

    if current_platform.is_rocm() or not current_platform.has_device_capability(_AMPERE):
        return False
    in_torch = torch.get_float32_matmul_precision() != "highest"
    return in_torch or (in_triton and os.environ.get("TRITON_F32_DEFAULT", "tf32") == "tf32")


def keep_fused_sampler(worker: Any) -> None:
    """Model Runner V2 leaves its fused sampler in a step that needs processed logprobs, and so draws other tokens.

    Where only the recorder wants them, it now samples as it would have. Top-k and top-p are then applied once more.
    """
    import torch

    runner, module = worker.model_runner, import_module("vllm.v1.worker.gpu.sample.sampler")
    fused_samplers = [name for name in _FUSED_SAMPLERS if hasattr(module, name)]
    if not fused_samplers or getattr(runner, "sampler", None) is None:
        return

    truncate = module.apply_top_k_top_p
    unasked = False  # no client in this step wants logprobs
    limits = None  # the top-k and top-p that the fused sampler was given

    def begin(scheduled: Any, *_: Any, **__: Any) -> None:
        nonlocal unasked
        unasked = getattr(scheduled, "rolltape_unasked", False)

    def fused(logits: Any, top_k: Any, top_p: Any, *_: Any, **__: Any) -> None:
        nonlocal limits
        limits = top_k, top_p

    def sample(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal limits
        if not (unasked and kwargs.get("return_logprobs")):
            return original(*args, **kwargs)

        limits = None
        tokens, logits = original(*args, **kwargs | {"return_logprobs": False})
        if not limits:
            return tokens, logits

        # The two kernels can disagree about a token at the very edge, and this one was inside.
        places = tokens.to(torch.int64)[:, None]
        sampled = logits.gather(1, places)
        return tokens, truncate(logits, *limits).scatter_(1, places, sampled)

    observe(runner, "execute_model", before=begin)
    for name in fused_samplers:
        observe(module, name, before=fused)
    around(runner.sampler, "sample", sample)
