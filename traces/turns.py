"""Trainers keep a whole episode as one masked sequence. The engine saw one request for each turn in it."""

import numpy as np

from rolltape.traces.columns import Array


def turns(generated: Array) -> list[slice]:
    """Each run of generated tokens. All that comes before one is its prompt."""
    padded = np.zeros(len(generated) + 2, bool)
    padded[1:-1] = generated
    edges = (padded[1:] != padded[:-1]).nonzero()[0].tolist()
    return list(map(slice, edges[0::2], edges[1::2]))
