import torch
from vllm import _custom_ops
from vllm.model_executor.layers.attention import Attention
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def load_model(self, **options):
        _custom_ops._supports_onednn = False  # so that linear layers go through torch: see sitecustomize.py
        super().load_model(**options)


class Fp8CacheWorker(Worker):
    """Rounds keys and values as `kv_cache_dtype=fp8` does. vLLM's own kernel for that needs AVX-512 or a GPU."""

    def load_model(self, **options):
        super().load_model(**options)
        for layer in self.model_runner.model.modules():
            if isinstance(layer, Attention):
                layer.register_forward_pre_hook(lambda _, given: (given[0], *map(_as_fp8, given[1:3]), *given[3:]))


def _as_fp8(tensor):
    largest = torch.finfo(torch.float8_e4m3fn).max
    return tensor.clamp(-largest, largest).to(torch.float8_e4m3fn).to(tensor.dtype)
