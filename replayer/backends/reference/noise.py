"""Scores a sample in float32 and in 16 bits, from one load: python -m ... JOB_FILE RESULT_FILE.

It also runs in vLLM's environments, whose transformers may be as old as 4.51 and have no accelerate. So it calls the
model plainly, and moves the weights by itself.
"""

import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import torch

from rolltape.replayer.backends.reference import Excerpt, ModelSettings, NoiseJob
from rolltape.replayer.backends.reference.model import (
    DEVICE,
    load_config,
    load_weights,
    parameter_count,
    quantization_of,
    unscorable,
)
from rolltape.replayer.job import load
from rolltape.traces.errors import RolltapeError

_BATCH_TOKENS = 2048
_MATMULS = {"linear", "addmm", "mm", "bmm", "matmul", "grouped_mm", "_grouped_mm"}
_16_BITS = (torch.bfloat16, torch.float16)


def score_sample(job: NoiseJob) -> dict[str, list[list[float]]]:
    """By dtype, the logprobs of each excerpt. They are empty for one that the model cannot score."""
    model = _load(job.model)
    scorable = [excerpt for excerpt in job.excerpts if not unscorable(model, np.array(excerpt.ids), excerpt.first)]

    scores = {}
    for name in job.dtypes:
        found: dict[Excerpt, list[float]] = {}
        with computing_in(model, getattr(torch, name)):
            for batch in _batches(scorable):
                found.update(zip(batch, _logprobs(model, batch), strict=True))
        scores[name] = [found.get(excerpt, []) for excerpt in job.excerpts]
    return scores


def _load(settings: ModelSettings) -> Any:
    """As the checkpoint holds it. One that would crowd the GPU stays in main memory, and visits a layer at a time."""
    config = load_config(settings)
    if quantization_of(config):
        raise RolltapeError(f"{settings.model} is quantized, so it cannot be computed in float32")

    is_float32 = "float32" in (config.to_dict().get(name) for name in ("dtype", "torch_dtype"))
    size, free = parameter_count(settings) * (4 if is_float32 else 2), psutil.virtual_memory().available
    if size > 0.8 * free:
        raise RolltapeError(f"{settings.model} needs {size / 2**30:.0f} GiB of memory, and {free / 2**30:.0f} are free")

    model = load_weights(settings, "auto", device_map=None)
    return model.to(DEVICE) if DEVICE == "cuda" and size < torch.cuda.mem_get_info()[0] / 2 else model


@contextmanager
def computing_in(model: Any, dtype: Any) -> Iterator[None]:
    """As if the model had been loaded in this dtype. Each layer's weights are cast only while it runs."""
    stored = model.dtype

    def dtype_of(tensor: Any) -> Any:
        # What a model keeps in float32 stays so, such as the frequencies of its rotary embedding.
        is_weight = isinstance(tensor, torch.nn.Parameter) and tensor.dtype == stored
        return dtype if is_weight or tensor.dtype in _16_BITS else tensor.dtype

    @contextmanager
    def cast(module: Any, recurse: bool) -> Iterator[None]:
        originals = [(tensor, tensor.data) for tensor in (*module.parameters(recurse), *module.buffers(recurse))]
        for tensor, data in originals:
            tensor.data = data.to(DEVICE, dtype_of(tensor))
        yield
        for tensor, data in originals:
            tensor.data = data

    def prepare(module: Any) -> None:
        if isinstance(module, torch.nn.ModuleList):
            for layer in module:
                stack.enter_context(patch.object(layer, "forward", cast(layer, recurse=True)(layer.forward)))
            return
        stack.enter_context(cast(module, recurse=False))
        for child in module.children():
            prepare(child)

    with ExitStack() as stack:
        prepare(model)
        if DEVICE == "cpu":
            stack.enter_context(_MatmulsInFloat32())
        yield


class _MatmulsInFloat32(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A 16-bit matmul adds in float32 and rounds its result. Most CPUs do just that far faster if it is spelled out."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if getattr(function, "__name__", "") not in _MATMULS or not arguments or arguments[0].dtype not in _16_BITS:
            return function(*arguments, **options)

        def widened(value: Any) -> Any:
            return value.float() if getattr(value, "dtype", None) in _16_BITS else value

        result = function(*map(widened, arguments), **{name: widened(value) for name, value in options.items()})
        return result.to(arguments[0].dtype)


def _batches(excerpts: list[Excerpt]) -> Iterator[list[Excerpt]]:
    """Of like lengths, with the longest first."""
    waiting = sorted(excerpts, key=lambda excerpt: -len(excerpt.ids))
    while waiting:
        count = max(1, _BATCH_TOKENS // len(waiting[0].ids))
        yield waiting[:count]
        waiting = waiting[count:]


@torch.no_grad()  # type: ignore[untyped-decorator]
def _logprobs(model: Any, batch: list[Excerpt]) -> list[list[float]]:
    # Padding at the end needs no mask, since no token sees a later one.
    width = len(batch[0].ids)
    ids = torch.tensor([excerpt.ids + (0,) * (width - len(excerpt.ids)) for excerpt in batch], device=DEVICE)
    options = {}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        options["logits_to_keep"] = width - min(excerpt.first for excerpt in batch)
    logits = model(input_ids=ids[:, :-1], use_cache=False, **options).logits

    scored = []
    first_predicted = width - logits.shape[1]
    for row, excerpt in enumerate(batch):
        start, end = excerpt.first, len(excerpt.ids)
        scaled = logits[row, start - first_predicted : end - first_predicted].float() / excerpt.temperature
        scored.append(scaled.log_softmax(-1).gather(-1, ids[row, start:end, None])[:, 0].tolist())
    return scored


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(score_sample(load(NoiseJob, Path(sys.argv[1])))))
