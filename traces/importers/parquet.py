"""The rows of a Parquet file as records, so that any format may come as Parquet."""

import glob
import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from rolltape.traces.columns import lists_of
from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.record import Record

# Free-form objects, which Parquet holds as JSON text.
_JSON_COLUMNS = ("sampling", "lora", "engine", "trace")
_MAX_BATCH_ROWS = 256
_BATCH_VALUES = 2**21
MAX_ROW_VALUES = 2**26
_WIDEST_ROW = """
SELECT greatest(max(row_values), 1) FROM (
    SELECT sum(num_values) // greatest(max(row_group_num_rows), 1) AS row_values
    FROM parquet_metadata(?) GROUP BY row_group_id
)"""


def parquet_records(path: Path, file: BinaryIO) -> Iterator[Record]:
    parse = lru_cache(len(_JSON_COLUMNS))(json.loads)  # most rows repeat the last one's
    for number, values in enumerate(_rows(path, file), 1):
        record = Record(values, f"{path}, row {number}")
        for name in _JSON_COLUMNS:
            if isinstance(values.get(name), str):
                try:
                    values[name] = parse(values[name])
                except (ValueError, RecursionError):
                    record.refuse(name, "a JSON object", values[name])
        yield record


def _rows(path: Path, file: BinaryIO) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet as pq  # slow to import

    try:
        table = pq.ParquetFile(file, page_checksum_verification=True, buffer_size=2**20, pre_buffer=False)
        for batch in table.iter_batches(_batch_rows(path), use_threads=False):
            batch.validate(full=True)
            columns = {name: _cells(batch[n]) for n, name in enumerate(batch.schema.names) if _is_used(batch[n])}
            yield from (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    except (OSError, ValueError, OverflowError, pa.ArrowException) as error:
        raise RolltapeError(f"{path} is cut off, damaged or not Parquet: {error}") from error


def _batch_rows(path: Path) -> int:
    """Parquet packs a run of equal values into a few bytes, so the file's size says nothing about memory."""
    import duckdb  # pyarrow aborts the process when asked for damaged column metadata

    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as connection:
            [(widest,)] = connection.execute(_WIDEST_ROW, [glob.escape(str(path.absolute()))]).fetchall()
    except duckdb.Error as error:
        raise ValueError(str(error).partition("\n")[0]) from error
    if widest > MAX_ROW_VALUES:
        raise RolltapeError(f"{path} has rows of over {MAX_ROW_VALUES:,} values. Put one rollout in a row.")
    return min(_MAX_BATCH_ROWS, _BATCH_VALUES // int(widest) + 1)


def _is_used(column: pa.Array) -> bool:
    return bool(column.null_count < len(column))


def _cells(column: pa.Array) -> list[Any]:
    """Lists of numbers stay arrays: turning them into Python objects would take most of the time."""
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        kind = column.type.value_type
        numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        if numeric and not column.flatten().null_count:
            return lists_of(column)
    return list(column.to_pylist())
