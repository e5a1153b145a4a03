"""What a comparison needs from a rollout's sampling parameters."""

import json
import math
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from rolltape.traces.columns import Array
from rolltape.traces.engine import LIKELIEST_CUT_OFF, Engine

# A token at the edge is seldom the sampled one, so those that were seen to be cut off understate it.
_UNSEEN_FACTOR = 2.0
# vLLM takes a temperature below the first as greedy, and raises one below the second to it.
GREEDY_BELOW = 1e-5
_LOWEST_TEMPERATURE = 0.01


def temperatures_and_edges(sampling: pa.StringArray) -> tuple[Array, Array]:
    """Each rollout's temperature, and the most probability that a token at the edge of its kept set can hold.

    Either is NaN where it is unknown. The edge is 0 where nothing is cut off.
    """
    coded = sampling.fill_null("{}").dictionary_encode()
    distinct = np.array([_parse(text) for text in coded.dictionary.to_pylist()]).reshape(-1, 2)
    codes = coded.indices.to_numpy()
    return distinct[codes, 0], distinct[codes, 1]


def unstated_edge(engine: Engine) -> float:
    """For rollouts that do not say how they truncated; NaN if their dump showed nothing of it either."""
    return float(np.clip(_UNSEEN_FACTOR * _number(engine.config.get(LIKELIEST_CUT_OFF)), 0, 1))


@lru_cache(maxsize=4096)
def _parse(text: str) -> tuple[float, float]:
    given = json.loads(text)
    temperature, top_p, top_k, min_p = (_number(given.get(name)) for name in ("temperature", "top_p", "top_k", "min_p"))
    if all(map(math.isnan, (top_p, top_k, min_p))):
        return temperature, math.nan
    # A token that top-p can drop is part of the 1 - top_p that it drops; the k-th token holds at most 1 / k.
    edge = (1 - top_p) / top_p if 0 < top_p < 1 else 0.0
    edge += 1 / top_k if top_k >= 1 else 0.0
    edge += min_p if min_p > 0 else 0.0
    return temperature, min(edge, 1.0)


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) else math.nan


def divisor(temperature: Array | float, logprobs_mode: str | None) -> Array:
    """What the logits were divided by before they were reported; the smaller choice where the mode is unknown."""
    applied = np.where(np.greater_equal(temperature, GREEDY_BELOW), np.maximum(temperature, _LOWEST_TEMPERATURE), 1.0)
    if logprobs_mode is None:
        return np.minimum(applied, 1.0)
    return np.ones_like(applied) if logprobs_mode.startswith("raw") else applied
