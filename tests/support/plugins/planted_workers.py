"""Workers that misbehave, for vLLM's argument `worker_cls`."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

from vllm.v1.worker.cpu_worker import CPUWorker


class Bypassing(CPUWorker):
    """Like the next, it stands in for an engine argument of the future that changes the sampler behind the hooks."""

    def execute_model(self, scheduled):
        vars(self.model_runner.sampler).pop("sample", None)
        return super().execute_model(scheduled)


class FeedingItsOwn(CPUWorker):
    """Goes on from another token than the one that was forced."""

    def execute_model(self, scheduled):
        batch = self.model_runner.input_batch
        batch.token_ids_cpu[: batch.num_reqs, 1] = 7
        return super().execute_model(scheduled)


class SkippingRows(CPUWorker):
    """Stands in for DeepSeek-V4.1, which needs a GPU."""

    def load_model(self):
        super().load_model()
        self.model_runner.model_state = SimpleNamespace(decoder_replay_layers=object())


class QuantizedHead(CPUWorker):
    """Stands in for a model with an FP8 head, which needs a GPU."""

    def load_model(self):
        super().load_model()
        method = self.model_runner.model.lm_head.quant_method
        method.__class__ = type("Fp8Method", (type(method),), {})


class Stalling(CPUWorker):
    """Stops after some steps for as long as the file STALL_WHILE exists, so that a test can interrupt it at leisure."""

    steps = 0

    def execute_model(self, scheduled):
        self.steps += 1
        while self.steps > 80 and Path(os.environ["STALL_WHILE"]).exists():
            time.sleep(0.05)
        return super().execute_model(scheduled)
