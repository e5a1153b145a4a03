"""Reads and checks what several formats hold: sampling parameters, an engine's description and top-k lists."""

import math
from dataclasses import fields
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from rolltape.traces.columns import Array
from rolltape.traces.dtypes import dtype_name
from rolltape.traces.engine import Engine
from rolltape.traces.importers.record import Record
from rolltape.traces.secrets import scrub

# vLLM's sampling parameters: the range of each number, and the kind of everything else.
_NUMBERS = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-1e6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
    "repetition_penalty": (0, 1e6),
}
_INTEGERS = {"top_k": -1, "min_tokens": 0, "max_tokens": 0, "thinking_token_budget": -1, "seed": -(2**63)}
_TOKEN_LISTS = ("stop_token_ids", "allowed_token_ids")
_KINDS: dict[str, tuple[Any, ...]] = {
    "ignore_eos": ("true or false", bool),
    "include_stop_str_in_output": ("true or false", bool),
    "watermarking": ("true or false", bool),
    "repetition_detection": ("an object", dict),
    "stop": ("text or a list", str, list),
    "bad_words": ("a list", list),
    "logit_bias": ("an object", dict),
    "structured_outputs": ("an object", dict),
}
SAMPLING_NAMES = frozenset([*_NUMBERS, *_INTEGERS, *_TOKEN_LISTS, *_KINDS])

# A dump repeats a few sets of parameters many times, each time with another seed.
_checked: dict[str, dict[str, Any]] = {}
_MAX_CHECKED = 16

_ENGINE_MAPPINGS = ("packages", "arguments", "config")

# Padding may outweigh the entries this much. Without a bound, a small file could ask for any amount of memory.
_MAX_PADDING = 32
_FREE_ENTRIES = 2**20


def read_sampling(record: Record) -> dict[str, Any]:
    """Keeps parameters that rolltape does not know, so that a replay can name what it did not reproduce."""
    key = repr(record.free_form() | {"seed": None})
    if key not in _checked:
        if len(_checked) == _MAX_CHECKED:
            _checked.clear()
        _checked[key] = _check_sampling(record)

    seed = {"seed": _parameter(record, "seed")} if record.has("seed") else {}
    return _checked[key] | seed


def _check_sampling(record: Record) -> dict[str, Any]:
    sampling = {name: _parameter(record, name) for name in record.values if name != "seed"}
    if others := sampling.keys() - SAMPLING_NAMES:
        sampling |= scrub({name: sampling[name] for name in others})
    return {name: value for name, value in sampling.items() if value is not None or name in ("max_tokens", *others)}


def _parameter(record: Record, name: str) -> Any:
    if name in _NUMBERS:
        low, high = _NUMBERS[name]
        value = record.number(name)
        if value is not None and not low <= value <= high:
            record.refuse(name, f"from {low:g} to {high:g}", value)
        return value
    if name in _INTEGERS:
        return record.integer(name, _INTEGERS[name], 2**63 - 1)
    if name in _TOKEN_LISTS and record.has(name):
        return record.integers(name).tolist()

    if name in ("stop", "bad_words") and isinstance(record.values[name], list):
        for position, text in enumerate(record.items(name)):
            entry = f"{name}[{position}]"
            record.holding(entry, text).require(entry).text(entry)
    if name == "logit_bias":
        biases = record.child(name)
        for token in biases.values:
            is_id = token.isdecimal() and len(token) < 10
            if not (is_id and math.isfinite(biases.require(token).number(token) or 0)):
                biases.fail(token, "must be a token id with a finite number")
    return record.typed(name, *_KINDS[name]) if name in _KINDS else record.values[name]


def read_engine(record: Record) -> Engine:
    described: dict[str, Any] = {
        known.name: record.child(known.name).free_form() if known.name in _ENGINE_MAPPINGS else record.text(known.name)
        for known in fields(Engine)
    }
    for package in described["packages"]:
        record.child("packages").text(package)

    described["dtype"] = dtype_name(described["dtype"])
    return Engine(**described)


class Top(NamedTuple):
    """Empty where a rollout has no top-k."""

    ids: Array | None = None  # [tokens, top_k]
    logprobs: Array | None = None  # [tokens, top_k]


def read_top(record: Record, name: str, tokens: list[Any], width: int = 0) -> Top:
    """`tokens` has a list of [token id, logprob] pairs, or None, for each token."""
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
    logprobs = record.holding(f"{name} values", flat[1::2]).floats(f"{name} values").values
    return padded_top(record, name, ids, logprobs, np.fromiter(map(len, tokens), np.int64), width)


def padded_top(record: Record, name: str, ids: Array, logprobs: Array, counts: Array, width: int) -> Top:
    """From flat entries, and how many of them each token has."""
    width = max(width, int(counts.max(initial=0)))
    if not width:
        return Top()
    if len(counts) * width > _FREE_ENTRIES + _MAX_PADDING * (len(ids) + len(counts)):
        record.fail(name, f"is too uneven to store: {width:,} entries for one token and few for the others")

    if len(ids) == len(counts) * width:
        return Top(*likeliest_first(ids.reshape(-1, width), logprobs.reshape(-1, width)))

    present = np.arange(width) < counts[:, None]
    top_ids = np.full(present.shape, -1, np.int32)
    top_logprobs = np.full(present.shape, -np.inf, np.float32)
    top_ids[present] = ids
    top_logprobs[present] = logprobs
    return Top(*likeliest_first(top_ids, top_logprobs))


def likeliest_first(ids: Array, logprobs: Array) -> tuple[Array, Array]:
    """Both are [tokens, top_k]. vLLM lists the sampled token first, whatever its rank."""
    if not (logprobs[:, 1:] > logprobs[:, :-1]).any():
        return ids, logprobs
    order = np.lexsort((-logprobs, ids < 0))
    return np.take_along_axis(ids, order, 1), np.take_along_axis(logprobs, order, 1)
