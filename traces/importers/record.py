"""One object of a dump, read field by field. Whatever is wrong is reported by file, line and field."""

import json
import struct
from collections.abc import Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

import msgspec
import numpy as np
import orjson

from rolltape.traces.columns import Array
from rolltape.traces.errors import RolltapeError

INT32_MAX = 2**31 - 1
# What vLLM's HTTP API sends for -inf, which JSON lacks.
HTTP_MINUS_INFINITY = -9999.0
_SPELLED_OUT = ("NaN", "Infinity", "-Infinity")
_LISTS: dict[str, Any] = {"i": list[int], "d": list[float]}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Floats(NamedTuple):
    values: Array  # float32
    unknown: Array | None = None  # bool: where the dump has null; None if nowhere

    @classmethod
    def all_unknown(cls, length: int) -> "Floats":
        return cls(np.full(length, np.nan, np.float32), np.ones(length, bool))

    def spread(self, where: Array) -> "Floats":
        """Lays out values that a dump keeps for only some tokens of a sequence."""
        values = np.full(len(where), np.nan, np.float32)
        values[where] = self.values
        unknown = ~where
        if self.unknown is not None:
            unknown[where] = self.unknown
        return Floats(values, unknown)

    def cut(self, span: slice) -> "Floats":
        if self.unknown is None or not self.unknown[span].any():
            return Floats(self.values[span])
        return Floats(self.values[span], self.unknown[span])


@dataclass(frozen=True, slots=True)
class Record:
    """A getter returns None for a field that is absent or null; `require` rules that out."""

    values: dict[str, Any]
    place: str  # "dump.jsonl, line 3"
    prefix: str = ""  # the way here from the line's own object: "response.choices[0]."

    def has(self, name: str, *more: str) -> bool:
        return self.values.get(name) is not None and (not more or self.has(*more))

    def fail(self, name: str, problem: str) -> NoReturn:
        raise RolltapeError(f"{self.place}: `{self.prefix}{name}` {problem}.")

    def refuse(self, name: str, expected: str, found: Any) -> NoReturn:
        shown = f"a {type(found).__name__}" if isinstance(found, list | dict) else json.dumps(found, default=repr)
        self.fail(name, f"must be {expected}, not {shown if len(shown) <= 40 else shown[:40] + '…'}")

    def require(self, *names: str) -> Self:
        for name in names:
            if self.values.get(name) is None:
                self.fail(name, "is missing")
        return self

    def check_length(self, name: str, values: Sized, length: int) -> None:
        if len(values) != length:
            self.fail(name, f"has {len(values):,} entries where {length:,} are needed")

    def typed(self, name: str, expected: str, *kinds: type) -> Any:
        value = self.values.get(name)
        if value is not None and type(value) not in kinds:
            self.refuse(name, expected, value)
        return value

    def flag(self, name: str) -> bool | None:
        value: bool | None = self.typed(name, "true or false", bool)
        return value

    def text(self, name: str) -> str | None:
        value: str | None = self.typed(name, "text", str)
        if value and not value.isascii() and value.encode(errors="replace").decode() != value:
            self.refuse(name, "valid Unicode", value)
        return value

    def label(self, name: str) -> str | None:
        """Text, or a whole number that serves as a name."""
        value = self.values.get(name)
        # Beyond 2**53, a float may have lost some of the number's digits.
        is_number = type(value) is int or _is_whole(value, -(2**53), 2**53)
        return str(int(self.values[name])) if is_number else self.text(name)

    def integer(self, name: str, low: int = 0, high: int = INT32_MAX) -> int | None:
        value = self.values.get(name)
        if value is not None and not _is_whole(value, low, high):
            self.refuse(name, f"a whole number from {low} to {high}", value)
        return None if value is None else int(value)

    def number(self, name: str) -> float | None:
        value = self.values.get(name)
        return None if value is None else self._float(name, value)

    def items(self, name: str) -> list[Any]:
        return _plain(self._sequence(name, None)) if self.has(name) else []

    def child(self, name: str) -> "Record":
        """An object inside this one; empty if it is absent."""
        return Record(self.typed(name, "an object", dict) or {}, self.place, f"{self.prefix}{name}.")

    def decoded(self, name: str) -> "Record":
        """An object inside this one, which may be held as JSON text."""
        if not isinstance(text := self.values.get(name), str):
            return self.child(name)
        try:
            return self.holding(name, json.loads(text)).child(name)
        except (ValueError, RecursionError):
            self.refuse(name, "a JSON object", text)

    def children(self, name: str) -> list["Record"]:
        return [self.holding(f"{name}[{n}]", item).child(f"{name}[{n}]") for n, item in enumerate(self.items(name))]

    def free_form(self) -> dict[str, Any]:
        """All fields, once it is certain that a trace can hold them as JSON."""
        try:
            orjson.dumps(self.values, option=orjson.OPT_PASSTHROUGH_DATETIME)
        except TypeError as error:
            raise RolltapeError(f"{self.place}: `{self.prefix[:-1]}` is not plain JSON: {error}.") from error
        return self.values

    def with_values(self, values: dict[str, Any]) -> "Record":
        return Record(values, self.place, self.prefix)

    def holding(self, name: str, value: Any) -> "Record":
        """A record with this one field, for checking a value that was dug out or put together."""
        return self.with_values({name: value})

    def integers(self, name: str, length: int | None = None, low: int = 0) -> Array:
        values = self._sequence(name, length)
        array = _as_array(values, "i")
        if array is not None and array.min(initial=low) >= low:
            return array

        for position, value in enumerate(values := _plain(values)):
            if not _is_whole(value, low, INT32_MAX):
                self.refuse(f"{name}[{position}]", f"a whole number from {low} to {INT32_MAX}", value)
        return np.array(values, np.int32)

    def flags(self, name: str, length: int) -> Array:
        values = _plain(self._sequence(name, length))
        with suppress(TypeError, ValueError):
            if (flags := np.frombuffer(bytes(values), np.uint8)).max(initial=0) <= 1:
                return flags.view(bool)

        for position, value in enumerate(values):
            if type(value) not in (bool, int, float) or value not in (0, 1):
                self.refuse(f"{name}[{position}]", "0, 1, true or false", value)
        return np.array(values, bool)

    def floats(self, name: str, length: int | None = None, logprobs: bool = True) -> Floats:
        """Among `logprobs`, vLLM's stand-in for -inf is taken as that."""
        values = self._sequence(name, length)
        array = _as_array(values, "d")
        unknown = None
        if array is None:
            values = _plain(values)
            unknown = np.array([value is None for value in values]) if None in values else None
            known = (np.nan if value is None else value for value in values)
            array = np.array([v if type(v) is float else self._float(f"{name}[{n}]", v) for n, v in enumerate(known)])

        if len(array) and not HTTP_MINUS_INFINITY < array.min() <= array.max() <= _FLOAT32_MAX:
            array = self._extremes(name, array, logprobs)
        return Floats(array.astype(np.float32), unknown)

    def _extremes(self, name: str, array: Array, logprobs: bool) -> Array:
        for position in np.flatnonzero((array > _FLOAT32_MAX) & (array != np.inf))[:1]:
            self.refuse(f"{name}[{position}]", "within float32's range", float(array[position]))
        # jq, for one, rewrites -Infinity as the lowest double.
        return np.where((array < -_FLOAT32_MAX) | (logprobs & (array == HTTP_MINUS_INFINITY)), -np.inf, array)

    def _float(self, name: str, value: Any) -> float:
        is_spelled_out = type(value) is str and value in _SPELLED_OUT
        if not (type(value) is float or is_spelled_out or _is_whole(value, -(2**64), 2**64)):
            self.refuse(name, "a number", value)
        return float(value)

    def _sequence(self, name: str, length: int | None) -> Any:
        values = self.values.get(name)
        if not isinstance(values, list):
            values = self.require(name).typed(name, "a list", np.ndarray)
        if length is not None:
            self.check_length(name, values, length)
        return values


def _is_whole(value: Any, low: int, high: int) -> bool:
    """pandas writes 3 as 3.0 once a column has a gap."""
    return (type(value) is int or (type(value) is float and value.is_integer())) and low <= value <= high


def _plain(values: list[Any] | Array) -> list[Any]:
    return values if isinstance(values, list) else list(values.tolist())


def packed(numbers: list[Any], code: str) -> bytes:
    """The bytes of an array of this type. It is quicker than numpy, and refuses a number that does not fit."""
    return struct.pack(f"{len(numbers)}{code}", *numbers)


def _as_array(values: list[Any] | Array, code: str) -> Array | None:
    """The quick way to an array, or None where the entries need a look one by one."""
    if isinstance(values, np.ndarray):
        fits = values.ndim == 1 and values.dtype.kind != "b" and np.can_cast(values.dtype, code)
        return values.astype(code) if fits else None
    try:
        # struct alone would take true and false for 1 and 0.
        return np.frombuffer(packed(msgspec.convert(values, _LISTS[code]), code), code)
    except (msgspec.ValidationError, UnicodeError, struct.error, OverflowError):
        return None
