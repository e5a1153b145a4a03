"""The noise floor: the largest delta that rounding commonly gives a token. docs/metrics.md has the calibration.

Rounding moves each logit by about the same amount. A logprob moves by that amount over the temperature, times the
probability that the token does *not* hold: a token that is certain stays certain.
"""

from collections.abc import Iterable

import numpy as np

from rolltape.analysis.pairing.sampling import divisor
from rolltape.traces.columns import Array

# Nats, at temperature 1, for an unlikely token.
FLOAT32_SCALE = 1e-3
BFLOAT16_SCALE = 0.4
_SCALES = {"float64": FLOAT32_SCALE, "float32": FLOAT32_SCALE, "float16": 0.06}
_ALIASES = {"float": "float32", "fp32": "float32", "half": "float16", "fp16": "float16"}
# The share of the scale that is left for a certain token.
_CERTAIN = 0.02
# Mean |delta| / floor of a healthy pair.
HEALTHY_NOISE = 0.12


def dtype_scale(dtype: str | None) -> float:
    """An unknown dtype is taken as bfloat16."""
    name = str(dtype).lower().removeprefix("torch.")
    return _SCALES.get(_ALIASES.get(name, name), BFLOAT16_SCALE)


def combined(scale: Array, other: Array) -> Array:
    """The noisier side's scale, and a fifth more for two that are equal: their errors are partly the same."""
    both: Array = np.sqrt(np.hypot(scale**2, other**2))
    return both


def lower_probability(baseline: Array, candidate: Array) -> Array:
    lower: Array = np.minimum(baseline, candidate)
    if not lower.max(initial=0) <= 0:
        np.minimum(lower, 0, out=lower)
    return np.exp(lower, out=lower)


def floor_at(probability: Array, scale: Array | float) -> Array:
    floor: Array = (1 + _CERTAIN) - probability
    floor *= scale
    return floor


def noise_floor(
    baseline: Array, candidate: Array, temperature: float | None, dtypes: Iterable[str | None] = (None,)
) -> Array:
    """The floor in nats under each pair of processed logprobs, for the noisiest of `dtypes`."""
    scale = max(map(dtype_scale, dtypes)) / float(divisor(temperature or 1.0, "processed_logprobs"))
    return floor_at(lower_probability(baseline, candidate), scale)
