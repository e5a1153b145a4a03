"""Moves between Arrow list columns and flat numpy arrays, without copying where Arrow allows it."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]


def offsets_of(lengths: Array) -> Array:
    """Where each list starts in the flat array, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(firsts: Array, lengths: Array) -> Array:
    """`range(first, first + length)` for each, end to end."""
    offsets = offsets_of(lengths)
    positions = np.repeat(firsts - offsets[:-1], lengths)
    positions += np.arange(offsets[-1])
    return positions


def lengths_of(column: pa.ListArray) -> Array:
    """The length of each list; 0 for a null."""
    lengths: Array = np.diff(column.offsets.to_numpy())
    return lengths


def flat_values(column: pa.ListArray) -> Array:
    """All lists end to end. A null logprob becomes NaN; `column.flatten().is_null()` tells them apart."""
    values: Array = column.flatten().to_numpy(zero_copy_only=False)
    return values


def lists_of(column: pa.ListArray) -> list[Any]:
    """Each list as a view of the flat values; None for a null."""
    if column.null_count == len(column):
        return [None] * len(column)
    values, offsets = flat_values(column), offsets_of(lengths_of(column)).tolist()
    rows = zip(column.is_valid().to_pylist(), offsets, offsets[1:], strict=False)
    return [values[start:end] if present else None for present, start, end in rows]


def unknown_of(column: pa.ListArray) -> list[Array | None]:
    """For each list, where its entries are null; None if nowhere."""
    if not (values := column.flatten()).null_count:
        return [None] * len(column)
    masks = np.split(values.is_null().to_numpy(zero_copy_only=False), offsets_of(lengths_of(column))[1:-1])
    return [mask if mask.any() else None for mask in masks]


def list_column(values: Array | pa.Array, lengths: Array, absent: Array | None = None) -> pa.ListArray:
    """Cuts flat values into lists. Rows that are `absent` must have length 0 and become null."""
    if len(values) >= 2**31:
        raise OverflowError("too many values for one Arrow batch")
    mask = None if absent is None else pa.array(absent)
    return pa.ListArray.from_arrays(pa.array(offsets_of(lengths).astype(np.int32)), values, mask=mask)


def token_count(batch: pa.RecordBatch) -> int:
    return int(lengths_of(batch["token_ids"]).sum())
