"""The series that plots draw."""

from typing import Any

import numpy as np

from rolltape.analysis.tally import OCTAVES
from rolltape.traces.columns import Array

_EXPONENT_BIAS = 127
_OCTAVES_SHOWN = 14
_POSITION_BINS = 48


def histogram(octaves: Array) -> dict[str, list[float]]:
    """Signed deltas in bins that double in width; the middle one holds all that are too small to show."""
    positive, negative = octaves[: OCTAVES // 2], octaves[OCTAVES // 2 :]
    used = np.flatnonzero((positive + negative)[1:]) + 1
    end = int(used[-1]) + 1 if len(used) else _EXPONENT_BIAS
    start = max(end - _OCTAVES_SHOWN, 1)
    edges = 2.0 ** (np.arange(start, end + 1) - _EXPONENT_BIAS)
    middle = positive[:start].sum() + negative[:start].sum()
    counts = np.concatenate([negative[start:end][::-1], [middle], positive[start:end]])
    return {"edges": np.concatenate([-edges[::-1], edges]).tolist(), "counts": counts.tolist()}


def by_position(sample: dict[str, Array], lengths: Array) -> list[dict[str, Any]]:
    """Means over the sampled tokens in equal bins of position; `tokens` counts all compared tokens in the bin."""
    longest = int(lengths.max())
    width = -(-longest // _POSITION_BINS)
    reaching = np.cumsum(np.bincount(lengths)[::-1])[::-1][1:]
    tokens = np.add.reduceat(reaching, np.arange(0, longest, width))
    bins = sample["position"] // width
    counts, deltas, sizes = (np.bincount(bins, values) for values in (None, sample["delta"], np.abs(sample["delta"])))
    return [
        {
            "start": index * width,
            "end": min((index + 1) * width, longest),
            "tokens": int(tokens[index]),
            "mean_delta": float(deltas[index] / counts[index]),
            "mean_abs_diff": float(sizes[index] / counts[index]),
        }
        for index in np.flatnonzero(counts).tolist()
    ]
