"""DuckDB views over a pair or one trace: rollouts, tokens, events and settings."""

import json
from dataclasses import asdict
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.dataset as ds

from rolltape.analysis.listing import Listing
from rolltape.analysis.token_rows import TOKENS, token_batches
from rolltape.traces.columns import Array
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError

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
_SETTINGS = pa.schema({"name": pa.string(), "baseline": pa.string(), "candidate": pa.string(), "differs": pa.bool_()})
# Up to this many rollouts are fetched one by one; for more, a pass over the traces is quicker.
_FETCHED_ROLLOUTS = 200


class _Tokens(ds.Dataset):  # type: ignore[misc]
    """DuckDB asks a Dataset for a new scanner at each use, with the columns and the filter that the query needs."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing

    @property
    def schema(self) -> pa.Schema:
        return TOKENS

    def scanner(self, columns: list[str] | None = None, filter: ds.Expression | None = None, **_: Any) -> ds.Scanner:
        columns = columns or TOKENS.names
        needed = [name for name in TOKENS.names if name in columns or (filter is not None and name in str(filter))]
        batches = token_batches(self._listing, needed, self._rows(filter))
        schema = pa.schema([TOKENS.field(name) for name in needed])
        return ds.Scanner.from_batches(batches, schema=schema, columns=columns, filter=filter, batch_readahead=1)

    def _rows(self, filter: ds.Expression | None) -> Array | None:
        """The few rollouts that a filter on ids leaves, if it is one."""
        if filter is None:
            return None
        try:
            rows: Array = self._listing.rollouts.select(["id", "row"]).filter(filter)["row"].to_numpy()
        except pa.ArrowInvalid:
            return None
        return rows if len(rows) <= _FETCHED_ROLLOUTS else None


def connect(listing: Listing) -> duckdb.DuckDBPyConnection:
    """A connection of its own, for one thread."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, "python_enable_replacements": False})
    connection.register("rollouts", listing.rollouts)
    connection.register("tokens", _Tokens(listing))
    connection.register("events", _events(listing))
    connection.register("settings", _settings(listing))
    return connection


def query(listing: Listing, sql: str) -> pa.Table:
    with connect(listing) as connection:
        try:
            result = connection.sql(sql)
            return pa.table({}) if result is None else _without_decimals(pa.table(result.arrow()))
        except (duckdb.Error, OSError) as error:
            raise RolltapeError(
                f"{error}\nThe views are rollouts, tokens, events and settings; DESCRIBE one."
            ) from error


def _without_decimals(table: pa.Table) -> pa.Table:
    """DuckDB gives a sum of integers, or a literal such as 0.5, as a decimal, which JSON lacks."""
    for index, field in enumerate(table.schema):
        if pa.types.is_decimal(field.type):
            values = table[index].to_pylist()
            numbers = [value if value is None else float(value) for value in values]
            whole = not field.type.scale and all(abs(number or 0) < 2**62 for number in numbers)
            table = table.set_column(
                index, field.name, table[index].cast(pa.int64()) if whole else pa.array(numbers, pa.float64())
            )
    return table


def _events(listing: Listing) -> pa.Table:
    rows = [
        asdict(event) | {"side": side, "source": source.name, "details": json.dumps(event.details)}
        for side, trace in [("baseline", listing.baseline), ("candidate", listing.candidate)]
        for source in (trace.sources if trace else [])
        for event in source.events
    ]
    return pa.Table.from_pylist(rows, _EVENTS).sort_by("time")


def _settings(listing: Listing) -> pa.Table:
    baseline = _flattened(listing.baseline.engine)
    candidate = _flattened(listing.candidate.engine) if listing.candidate else {}
    rows = [
        {"name": name, "baseline": baseline.get(name), "candidate": candidate.get(name)}
        # A setting that only one side states is unknown on the other, not different.
        | {"differs": baseline[name] != candidate[name] if name in baseline and name in candidate else None}
        for name in sorted(baseline | candidate)
    ]
    return pa.Table.from_pylist(rows, _SETTINGS)


def _flattened(engine: Engine) -> dict[str, str]:
    values = {name: value for name, value in vars(engine).items() if isinstance(value, str)} | engine.config
    values |= {f"packages.{name}": value for name, value in engine.packages.items()}
    values |= {f"arguments.{name}": value for name, value in engine.arguments.items()}
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in values.items()}
