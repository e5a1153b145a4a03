"""Scores rollouts as a trainer does. Runs inside the reference's environment."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from rolltape.replayer.reference.forward import Span, logits_of
from rolltape.replayer.reference.processing import read_scores
from rolltape.traces.columns import Array


@torch.inference_mode()  # type: ignore[untyped-decorator]
def score(
    model: Any, spans: Sequence[Span], temperatures: Sequence[float], top_k: int, advance: Callable[[int], None]
) -> list[dict[str, Array]]:
    """For each span, the per-token fields of a `Rollout`. `advance` is told how many more tokens are done."""
    lengths = [len(ids) - first for ids, first in spans]
    targets = np.concatenate([ids[first:] for ids, first in spans])
    divisors = np.repeat(np.array(temperatures, np.float32), lengths)
    fields: dict[str, Array] = {}
    for numbers, logits in logits_of(model, spans):
        logits /= torch.as_tensor(divisors[numbers, None], device=logits.device)
        for name, values in read_scores(logits, targets[numbers], top_k).items():
            if name not in fields:
                fields[name] = np.empty((len(targets), *values.shape[1:]), values.dtype)
            fields[name][numbers] = values
        advance(len(numbers))
    split = [np.split(values, np.cumsum(lengths)[:-1]) for values in fields.values()]
    return [dict(zip(fields, values, strict=True)) for values in zip(*split, strict=True)]
