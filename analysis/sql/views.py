"""DuckDB views over a pair or one trace: rollouts, tokens, events and settings."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.dataset as ds

from rolltape.analysis.cache import private_folder
from rolltape.analysis.listing import Listing
from rolltape.analysis.sql.settings import settings_of
from rolltape.analysis.sql.tokens import TOKENS, token_batches
from rolltape.analysis.sql.writes import check_writes
from rolltape.analysis.summary import SIDES
from rolltape.traces.columns import Array
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import merged

_EVENTS = pa.schema(
    {
        "side": pa.string(),
        "source": pa.string(),
        "time": pa.float64(),
        "kind": pa.string(),
        "weight_version": pa.int32(),
        "details": pa.string(),
    }
)
# Up to this many rollouts are fetched one by one; for more, a pass over the traces is quicker.
_FETCHED_ROLLOUTS = 200

Batches = Iterable[pa.RecordBatch]


class _View(ds.Dataset):  # type: ignore[misc]
    """A view that is computed only when a query uses it.

    DuckDB asks a Dataset for a new scanner at each use, with the columns and the filter that the query needs.
    """

    def __init__(self, schema: pa.Schema, scan: Callable[[list[str], ds.Expression | None], Batches]) -> None:
        self._schema, self._scan = schema, scan

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def scanner(self, columns: list[str] | None = None, filter: ds.Expression | None = None, **_: Any) -> Any:
        """Not Arrow's own Scanner: that reads ahead on threads which outlive the query and crash Python's exit."""
        names = self._schema.names
        wanted = columns or names
        needed = [name for name in names if name in wanted or (filter is not None and name in str(filter))]

        batches = self._scan(needed, filter)
        kept = ((batch if filter is None else _filtered(batch, filter)).select(wanted) for batch in batches)
        reader = pa.RecordBatchReader.from_batches(pa.schema(map(self._schema.field, wanted)), kept)
        return SimpleNamespace(to_reader=lambda: reader)


def _rows(listing: Listing, filter: ds.Expression | None) -> Array | None:
    """The few rollouts that a filter on ids leaves, if it is one."""
    if filter is None:
        return None
    try:
        rows: Array = listing.rollouts.select(["id", "row"]).filter(filter)["row"].to_numpy()
    except pa.ArrowInvalid:
        return None
    return rows if len(rows) <= _FETCHED_ROLLOUTS else None


def _filtered(batch: pa.RecordBatch, condition: ds.Expression) -> pa.RecordBatch:
    kept = ds.dataset(batch).to_table(filter=condition, use_threads=False)
    return merged(kept.to_batches() or [batch[:0]])


def connect(listing: Listing, reach_files: bool = False) -> duckdb.DuckDBPyConnection:
    """A connection of its own, for one thread. Without `reach_files`, it reaches the four views and nothing else."""
    # Left to itself, DuckDB would put what does not fit in memory in the working directory, for all to read.
    scratch = str(private_folder() / f"sql-{uuid.uuid4().hex}")
    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "python_enable_replacements": False, "temp_directory": scratch}
    )
    connection.register("rollouts", listing.rollouts)
    connection.register(
        "tokens", _View(TOKENS, lambda names, filter: token_batches(listing, names, _rows(listing, filter)))
    )
    connection.register("events", _View(_EVENTS, lambda *_: _events(listing)))
    connection.register("settings", settings_of(listing))
    if not reach_files:
        connection.execute("SET enable_external_access = false; SET lock_configuration = true")
    return connection


def stream(listing: Listing, sql: str, force: bool = False) -> Iterator[pa.RecordBatch]:
    """The result in batches: at least one, which may be empty."""
    check_writes(sql, force, "pass --force")
    with connect(listing, reach_files=True) as connection:
        try:
            result = connection.sql(sql)
            reader = pa.RecordBatchReader.from_stream(pa.table({}) if result is None else result)
            yield next(reader, None) or pa.RecordBatch.from_pylist([], reader.schema)
            yield from reader
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise RolltapeError(
                f"{error}\nThe views are rollouts, tokens, events and settings; DESCRIBE one."
            ) from error


def _events(listing: Listing) -> Batches:
    tables = [_EVENTS.empty_table()]
    for side, trace in zip(SIDES, (listing.baseline, listing.candidate), strict=True):
        for source in trace.sources if trace else []:
            table = source.event_table
            named = {"side": pa.repeat(side, len(table)), "source": pa.repeat(source.name, len(table))}
            tables.append(pa.table(named | {name: table[name] for name in _EVENTS.names[2:]}, _EVENTS))

    batches: Batches = pa.concat_tables(tables).sort_by("time").to_batches()
    return batches
