"""Arrays with a stretch for each rollout.

They travel as binary columns, which Arrow gathers with one memcpy a row and compares with one memcmp.
"""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from rolltape.traces.columns import Array, offsets_of, ranges

_ITEM_BYTES = 4


class Columns:
    """For a dataclass whose fields are all arrays of one shape."""

    def map(self, function: Callable[[Array], Array]) -> Self:
        return type(self)(**{name: function(values) for name, values in vars(self).items()})

    def take(self, rows: Array) -> Self:
        return self.map(lambda values: values[rows])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(**{name: np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])})


def pack(values: Array, lengths: Array) -> pa.LargeBinaryArray:
    """Cuts flat 32-bit values into rows, without copying."""
    buffers = [None, pa.py_buffer(offsets_of(lengths) * _ITEM_BYTES), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.large_binary(), len(lengths), buffers)


def unpack(column: pa.LargeBinaryArray, dtype: type) -> tuple[Array, Array]:
    """The flat values, and the offsets of the rows in them."""
    _, offsets, data = column.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(column) + 1, column.offset * 8) // _ITEM_BYTES
    return np.frombuffer(data or b"", dtype, bounds[-1])[bounds[0] :], bounds - bounds[0]


def heads(column: pa.LargeBinaryArray, lengths: Array, dtype: type, absent: float = 0) -> Array:
    """The first `lengths` values of each row, end to end. An empty row gives `absent` that many times."""
    values, offsets = unpack(column, dtype)
    held = np.diff(offsets)
    if np.array_equal(held, lengths):
        return values
    taken = np.minimum(held, lengths)
    found = values[ranges(offsets[:-1], taken)]
    if np.array_equal(taken, lengths):
        return found
    padded: Array = np.full(lengths.sum(), absent, dtype)
    padded[np.repeat(held > 0, lengths)] = found
    return padded


def reduce_rows(operation: np.ufunc, values: Array, offsets: Array) -> Array:
    """One figure a row; 0 for an empty row, where reduceat alone would give the next row's first value."""
    filled = offsets[:-1] < offsets[1:]
    reduced = np.zeros(len(filled))
    if len(values):
        reduced[filled] = operation.reduceat(values, offsets[:-1][filled])
    return reduced


def rows_of(indices: Array, offsets: Array) -> Array:
    """The row that holds each of these sorted flat indices."""
    return np.repeat(np.arange(len(offsets) - 1), counts_in(indices, offsets))


def counts_in(indices: Array, offsets: Array) -> Array:
    """How many of these sorted flat indices each row holds."""
    return np.diff(np.searchsorted(indices, offsets))


def first_in(indices: Array, offsets: Array) -> Array:
    """The position in each row of the first of these sorted flat indices; -1 where it holds none."""
    first = np.append(indices, offsets[-1])[np.searchsorted(indices, offsets[:-1])]
    return np.where(first < offsets[1:], first - offsets[:-1], -1)


def union(indices: Array, others: Array) -> Array:
    """Of sorted indices; `others` is nearly always empty."""
    return np.union1d(indices, others) if len(others) else indices


def masked(values: Array, null: Array) -> pa.Array:
    return pa.array(values, mask=null if null.any() else None)
