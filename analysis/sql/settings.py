"""The engine settings of both sides, by name."""

import json

import pyarrow as pa

from rolltape.analysis.listing import Listing
from rolltape.traces.engine import Engine

_SETTINGS = pa.schema({"name": pa.string(), "baseline": pa.string(), "candidate": pa.string(), "differs": pa.bool_()})


def settings_of(listing: Listing) -> pa.Table:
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
