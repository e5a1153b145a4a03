"""Answers requests for sketches, one JSON line each, until its input ends. Runs inside the reference's environment."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import torch
import transformers

from rolltape.replayer.backends.reference import ModelSettings
from rolltape.replayer.backends.reference.batching import TokenSpan
from rolltape.replayer.backends.reference.forward import logits_of
from rolltape.replayer.backends.reference.model import (
    DEVICE,
    load_model,
    parameter_count,
    to_device,
    unscorable,
)
from rolltape.replayer.backends.reference.sketch import BIN_WIDTH, BINS, EXACT
from rolltape.traces.errors import RolltapeError

_MEMORY_SHARE = 0.8


class SketchService:
    def __init__(self) -> None:
        self._settings: ModelSettings | None = None
        self._model: Any = None

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        settings = ModelSettings(**request["settings"])
        if settings != self._settings:
            self._settings = self._model = None
            self._model = load_model(replace(settings, dtype=_best_dtype(settings)))
            self._settings = settings

        spans = [(np.array(ids), first) for ids, first in request["spans"]]
        if not spans:
            return self._facts(settings)
        for span in spans:
            if why := unscorable(self._model, *span):
                raise RolltapeError(f"{settings.model} cannot score these rollouts: {why}.")
        np.savez(request["output"], **_sketch(self._model, spans))
        return {}

    def _facts(self, settings: ModelSettings) -> dict[str, Any]:
        generation = {}
        with suppress(OSError):
            generation = transformers.GenerationConfig.from_pretrained(settings.model, revision=settings.revision)
            generation = generation.to_diff_dict()
        return {
            "config": self._model.config.get_text_config().to_dict(),
            "generation_config": generation,
        }


def _best_dtype(settings: ModelSettings) -> str:
    """float32, the better judge of other engines' rounding, if it fits."""
    parameters = parameter_count(settings)
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        free = sum(torch.cuda.mem_get_info(device)[0] for device in range(torch.cuda.device_count()))
    else:
        free = psutil.virtual_memory().available
    for dtype, size in (("float32", 4), ("bfloat16", 2)):
        if parameters * size < _MEMORY_SHARE * free:
            return dtype
    raise RolltapeError(f"{settings.model} needs {parameters * 2 / 2**30:.0f} GiB, and {free / 2**30:.0f} are free.")


@torch.inference_mode()  # type: ignore[untyped-decorator]
def _sketch(model: Any, spans: list[TokenSpan]) -> dict[str, Any]:
    targets = np.concatenate([ids[first:] for ids, first in spans])
    parts, order = [], []
    for numbers, logits in logits_of(model, spans):
        own = logits.gather(-1, to_device(model, targets[numbers, None]).to(logits.device))[:, 0]
        top = logits.topk(EXACT)

        depths = (top.values[:, -1:] - logits).scatter_(-1, top.indices, 0).clamp_(max=1e4)
        bins = (depths / BIN_WIDTH).clamp_(max=BINS - 1).long()
        empty = torch.zeros(len(logits), BINS, device=logits.device)
        counts = empty.scatter_add(-1, bins, torch.ones_like(depths))
        counts[:, 0] -= EXACT
        # A trace of weight at its centre gives an empty bin its place in the order.
        centres = (torch.arange(BINS, device=logits.device) + 0.5) * BIN_WIDTH
        means = top.values[:, -1:] - (empty.scatter_add(-1, bins, depths) + 1e-3 * centres) / (counts + 1e-3)

        columns = torch.cat([top.values, means], -1), torch.cat([torch.ones_like(top.values), counts], -1)
        parts.append([values.cpu().numpy() for values in (own, top.indices, *columns)])
        order.append(numbers)

    back = np.argsort(np.concatenate(order))
    fields = [np.concatenate(values)[back] for values in zip(*parts, strict=True)]
    return dict(zip(["own", "ids", "logits", "counts"], fields, strict=True))


def main() -> None:
    # Libraries print to stdout, so answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    service = SketchService()
    for line in sys.stdin:
        try:
            answer = service.answer(json.loads(line))
        except (RolltapeError, ValueError, RuntimeError) as error:
            answer = {"error": str(error).strip().partition("\n")[0]}
        print(json.dumps(answer, default=str), file=answers)


if __name__ == "__main__":
    main()
