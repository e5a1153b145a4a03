"""A query's result as text, some thousand rows at a time, so that any number can be printed."""

import json
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any

import pyarrow as pa

from rolltape.traces.text import printable

_ROWS_AT_ONCE = 10_000


def table_lines(batches: Iterable[pa.RecordBatch]) -> Iterator[str]:
    """The first rows set the widths of the columns."""
    widths: list[int] = []
    for batch in _slices(batches):
        columns = [list(map(_cell, column.to_pylist())) for column in batch.columns]
        if not widths:
            columns = [[printable(name), *cells] for name, cells in zip(batch.schema.names, columns, strict=True)]
            widths = [max(map(len, cells)) for cells in columns]
        if lines := ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]:
            yield "\n".join(lines)


def json_lines(batches: Iterable[pa.RecordBatch], strict: Callable[[Any], Any]) -> Iterator[str]:
    """An array of objects, one a line. `strict` replaces the values that JSON lacks."""
    encode = json.JSONEncoder(allow_nan=False, default=_plain).encode
    held = "["
    for batch in filter(len, _slices(batches)):
        rows = batch.rename_columns(_distinct(batch.schema.names)).to_pylist()
        yield held if held == "[" else held + ","
        held = ",\n".join(encode(strict(row)) for row in rows)
    yield "[]" if held == "[" else held + "\n]"


def _slices(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield from (batch.slice(start, _ROWS_AT_ONCE) for start in range(0, len(batch) or 1, _ROWS_AT_ONCE))


def _distinct(names: list[str]) -> list[str]:
    """A join can give two columns one name, and an object holds it once."""
    return [f"{name}_{index}" if name in names[:index] else name for index, name in enumerate(names)]


def _plain(value: object) -> object:
    # DuckDB gives a sum of integers, or a literal such as 0.5, as a decimal.
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return str(value)


def _cell(value: object) -> str:
    return "NULL" if value is None else f"{value:.7g}" if isinstance(value, float) else printable(str(value))
