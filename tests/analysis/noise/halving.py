"""A worker for vLLM's argument `worker_cls`, with a fault about as small as rounding."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

POSITION = 14


class HalvingWorker(CPUWorker):
    """Halves one layer's attention at one position."""

    def load_model(self, **options):
        super().load_model(**options)
        self.model_runner.model.model.layers[15].self_attn.register_forward_hook(_halve, with_kwargs=True)


def _halve(_layer, _arguments, named, output):
    return torch.where(named["positions"][:, None] == POSITION, output / 2, output)
