"""A vLLM plugin for the tests, which takes a third or more off an engine's run on a CPU.

Tests that are marked `stock_engine` run without it.
"""

import gc
import mmap


def register():
    _spare_the_collector()
    _inspect_models_in_this_process()
    _zero_the_kv_cache_lazily()
    _multiply_bfloat16_in_float32()


def _spare_the_collector():
    """vLLM asks for full collections as it starts and ends, and each would walk the objects of 5,000 modules."""
    gc.freeze()
    gc.unfreeze = lambda: None


def _inspect_models_in_this_process():
    """vLLM imports itself again in another process to keep CUDA out of this one, and 0.8.5 does so at every start."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()


def _zero_the_kv_cache_lazily():
    """The cache is a GiB of bytes, of which a test touches few. The system zeroes a mapped page at its first use."""
    import torch

    eager_zeros = torch.zeros

    def zeros(*shape, **options):
        size = shape[0] if len(shape) == 1 else None
        if isinstance(size, int) and size > 2**24 and options.get("dtype") is torch.int8:
            return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.int8)
        return eager_zeros(*shape, **options)

    torch.zeros = zeros


def _multiply_bfloat16_in_float32():
    """The same arithmetic, which sums in float32 anyway. It is nine times faster where the CPU has no bfloat16."""
    import torch

    slow_linear = torch.nn.functional.linear

    def linear(inputs, weight, bias=None):
        # For a few rows, converting the weights costs more than it saves.
        if inputs.dtype is weight.dtype is torch.bfloat16 and inputs.shape[:-1].numel() > 4:
            return slow_linear(inputs.float(), weight.float(), None if bias is None else bias.float()).bfloat16()
        return slow_linear(inputs, weight, bias)

    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        torch.nn.functional.linear = linear
