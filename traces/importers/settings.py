"""Checks the sampling parameters and the engine that a dump names."""

import math
from dataclasses import fields
from typing import Any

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

_MAPPINGS = ("packages", "arguments", "config")
_MAX_CHECKED = 16
_checked: dict[str, dict[str, Any]] = {}


def read_sampling(record: Record) -> dict[str, Any]:
    """Keeps parameters that rolltape does not know, so that a replay can name what it did not reproduce."""
    # A dump repeats a few sets of parameters many times, each time with another seed.
    key = repr(record.free_form() | {"seed": None})
    if key not in _checked:
        if len(_checked) == _MAX_CHECKED:
            _checked.clear()
        _checked[key] = _check_sampling(record)
    return _checked[key] | ({"seed": _parameter(record, "seed")} if record.has("seed") else {})


def _check_sampling(record: Record) -> dict[str, Any]:
    sampling = {name: _parameter(record, name) for name in record.values if name != "seed"}
    if others := sampling.keys() - SAMPLING_NAMES:
        sampling |= scrub({name: sampling[name] for name in others})
    return {name: value for name, value in sampling.items() if value is not None or name in ("max_tokens", *others)}


def _parameter(record: Record, name: str) -> Any:
    if name in _NUMBERS:
        low, high = _NUMBERS[name]
        if (value := record.number(name)) is not None and not low <= value <= high:
            record.refuse(name, f"from {low:g} to {high:g}", value)
        return value
    if name in _INTEGERS:
        return record.integer(name, _INTEGERS[name], 2**63 - 1)
    if name in _TOKEN_LISTS and record.has(name):
        return record.integers(name).tolist()
    if name in ("stop", "bad_words") and isinstance(record.values[name], list):
        for position, text in enumerate(record.items(name)):
            record.holding(f"{name}[{position}]", text).require(f"{name}[{position}]").text(f"{name}[{position}]")
    if name == "logit_bias":
        biases = record.child(name)
        for token in biases.values:
            if not (token.isdecimal() and len(token) < 10 and math.isfinite(biases.require(token).number(token) or 0)):
                biases.fail(token, "must be a token id with a finite number")
    return record.typed(name, *_KINDS[name]) if name in _KINDS else record.values[name]


def read_engine(record: Record) -> Engine:
    described: dict[str, Any] = {
        known.name: record.child(known.name).free_form() if known.name in _MAPPINGS else record.text(known.name)
        for known in fields(Engine)
    }
    for package in described["packages"]:
        record.child("packages").text(package)
    described["dtype"] = dtype_name(described["dtype"])
    return Engine(**described)
