"""The noise of a control trace: a replay of the baseline that the user trusts."""

import numpy as np
from msgspec.structs import replace

from rolltape.analysis.noise import parameters
from rolltape.analysis.noise.deltas import deltas_of
from rolltape.analysis.noise.divergence import find_divergences
from rolltape.analysis.noise.model import Noise, fit, floor_at, token_kls
from rolltape.analysis.pairing.alignment import Aligned
from rolltape.traces.columns import Array


def controlled(default: Noise, sample: Aligned, own: Noise) -> Noise:
    """The noise under which a pair like the `sample` of the control is healthy.

    `default` is the pair's noise without a control, and `own` the control's, with which the sample was read.
    """
    deltas = deltas_of(sample, own.tail)
    doubtful = deltas.probability < parameters.DOUBTFUL_BELOW
    doubtful[deltas.excluded] = False
    is_equal = deltas.size < parameters.EQUAL_NATS
    # A float32 control is nearly equal by rights. In 16 bits that means the same kernels, which say nothing of others.
    is_exact = own.body * own.tail < 2 * parameters.LOWEST_FLOOR and deltas.size.any()
    shares_rounding = not is_exact and (is_equal & doubtful).sum() >= parameters.SHARED_ROUNDING * doubtful.sum()

    differing = ~(is_equal & shares_rounding)
    differing[deltas.excluded] = False
    if (differing & doubtful).sum() < parameters.FEWEST_MEASURED:
        return default

    # At temperature 1, and without the jumps at the edge of a kept set, which are judged apart.
    to_unit = sample.per_token(own.body / deltas.body)
    sizes = deltas.size * to_unit
    measured = fit(sizes[differing], deltas.probability[differing])
    beyond_edges = (deltas.size - sample.per_token(deltas.edge_jumps)).clip(0) * to_unit

    body = max(measured.body, parameters.LOWEST_FLOOR / default.tail, default.body if shares_rounding else 0)
    heights = beyond_edges / floor_at(deltas.probability, body * default.tail)
    found = find_divergences(heights, sample.offsets)
    widening = max(
        _covering(heights[differing], parameters.ABOVE_FLOOR, parameters.POWER_BOUNDS[0]),
        _covering(found.run, parameters.WINDOW_RATE, parameters.WINDOW_POWER),
    )

    kl = float(token_kls(deltas.size).mean())
    return replace(
        default,
        source="control",
        body=body,
        tail=default.tail * widening,
        slack=parameters.MEASURED_SLACK,
        has_spikes=bool((found.spike >= 1).any()),
        bodies=dict.fromkeys(default.bodies, body / np.cbrt(2).item()),
        tolerated_kl=max(default.tolerated_kl, parameters.MEASURED_SLACK**2 * kl),
    )


def _covering(values: Array, rate: float, power: float) -> float:
    """The least scale, from 1 up, at which no more than rate * v ** -power of the values are above any v >= 1."""
    tallest = np.sort(values[values > 1])[::-1]
    shares = np.arange(1, len(tallest) + 1) / (rate * len(values))
    return float((tallest * np.minimum(shares, 1) ** (1 / power))[shares <= np.maximum(shares[:1], 1)].max(initial=1))
