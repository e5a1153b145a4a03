"""Ragged lists of [token id, logprob], as the padded arrays that a trace holds."""

from itertools import chain
from typing import Any

import numpy as np

from rolltape.traces.columns import Array
from rolltape.traces.importers.record import Record

# Padding may outweigh the entries this much. Without a bound, a small file could ask for any amount of memory.
_MAX_PADDING = 32
_FREE_ENTRIES = 2**20


def read_top(record: Record, name: str, tokens: list[Any], width: int = 0) -> dict[str, Any]:
    """`tokens` has a list of pairs, or None, for each token. Returns Rollout's `top_ids` and `top_logprobs`."""
    try:
        tokens = [[] if pairs is None else pairs for pairs in tokens]
        pairs = list(chain.from_iterable(tokens))
        valid = {list, tuple}.issuperset(map(type, chain(tokens, pairs))) and {2}.issuperset(map(len, pairs))
    except TypeError:
        valid = False
    if not valid:
        record.fail(name, "must hold a list of [token_id, logprob] pairs for each token")
    flat = list(chain.from_iterable(pairs))
    ids = record.holding(f"{name} ids", flat[0::2]).integers(f"{name} ids")
    logprobs, _ = record.holding(f"{name} values", flat[1::2]).floats(f"{name} values")
    return padded_top(record, name, ids, logprobs, np.fromiter(map(len, tokens), np.int64, len(tokens)), width)


def padded_top(record: Record, name: str, ids: Array, logprobs: Array, counts: Array, width: int = 0) -> dict[str, Any]:
    width = max(width, int(counts.max(initial=0)))
    if not width:
        return {}
    shape = (len(counts), width)
    if len(counts) * width > _FREE_ENTRIES + _MAX_PADDING * (len(ids) + len(counts)):
        record.fail(name, f"is too uneven to store: {width:,} entries for one token and few for the others")
    if len(ids) == len(counts) * width:
        top_ids, top_logprobs = ids.reshape(shape), logprobs.reshape(shape)
    else:
        top_ids, top_logprobs = np.full(shape, -1, np.int32), np.full(shape, -np.inf, np.float32)
        present = np.arange(width) < counts[:, None]
        top_ids[present], top_logprobs[present] = ids, logprobs
    top_ids, top_logprobs = likeliest_first(top_ids, top_logprobs)
    return {"top_ids": top_ids, "top_logprobs": top_logprobs}


def likeliest_first(ids: Array, logprobs: Array) -> tuple[Array, Array]:
    """Both are [tokens, top_k]. vLLM lists the sampled token first, whatever its rank."""
    if not (logprobs[:, 1:] > logprobs[:, :-1]).any():
        return ids, logprobs
    order = np.lexsort((-logprobs, ids < 0))
    return np.take_along_axis(ids, order, 1), np.take_along_axis(logprobs, order, 1)
