"""A noise floor from a control trace: a replay of the baseline that the user trusts."""

from dataclasses import replace

import numpy as np

from rolltape.analysis.deltas import deltas_of, edge_jumps
from rolltape.analysis.listing import Listing
from rolltape.analysis.noise.model import FLOAT32_SCALE, HEALTHY_NOISE
from rolltape.analysis.pairing.alignment import align
from rolltape.traces.errors import RolltapeError

_ROLLOUTS, _TOKENS = 2000, 300_000
_LARGEST = 100.0  # nats
# In the pairs that the built-in floor was fitted to, one token in a thousand is above this share of the floor.
_QUANTILE, _HEALTHY_TAIL = 0.999, 0.65


def control_scale(control: Listing) -> float:
    """The scale at which the control looks like those pairs, both in its mean and in its tail."""
    scored = np.flatnonzero(control.rollouts["noise"].is_valid().to_numpy())
    if not len(scored):
        raise RolltapeError("the control trace has no finite logprobs. Give a replay of the baseline that you trust.")
    tokens = control.rollouts["tokens"].to_numpy().sum()
    rows = scored[:: max(len(scored) // _ROLLOUTS, tokens // _TOKENS, 1)].tolist()
    matched = control.matched(rows)
    aligned = align(matched.baseline, matched.candidate, replace(control.rules, control_scale=1.0))
    deltas = deltas_of(aligned)
    size = np.minimum(deltas.size, _LARGEST)
    heights = size / deltas.floor
    mean = np.minimum(heights, np.quantile(heights, 0.97)).mean()
    tail = np.quantile((size - aligned.per_token(edge_jumps(aligned))) / deltas.floor, _QUANTILE)
    return float(max(mean / HEALTHY_NOISE, tail / _HEALTHY_TAIL, FLOAT32_SCALE))
