"""The rows of the `tokens` view, computed as they are scanned."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from rolltape.analysis.listing import Listing
from rolltape.analysis.noise.divergence import Rules, inspect, marked_tokens
from rolltape.analysis.pairing.alignment import NO_VERSION, spans_of
from rolltape.analysis.pairing.join import scan
from rolltape.analysis.pairing.ragged import heads, masked
from rolltape.analysis.pairing.side import UNKNOWN_BITS, Matched
from rolltape.traces.columns import Array, ranges

TOKENS = pa.schema(
    {
        "id": pa.string(),
        "position": pa.int32(),
        "token_id": pa.int32(),
        "baseline_logprob": pa.float32(),
        "candidate_logprob": pa.float32(),
        "delta": pa.float32(),
        "weight_version": pa.int32(),
        "floor": pa.float32(),
        "divergent": pa.bool_(),
        "edge_flip": pa.bool_(),
    }
)


def token_batches(listing: Listing, names: list[str], rows: Array | None = None) -> Iterator[pa.RecordBatch]:
    """These columns of the compared tokens, of all rollouts or of some rows. Of one trace alone, all its tokens."""
    schema = pa.schema([TOKENS.field(name) for name in names])

    def work(matched: Matched) -> pa.RecordBatch | None:
        if matched.baseline is None or (matched.candidate is None and listing.candidate):
            return None
        count, columns = _columns(matched.baseline, matched.candidate, listing.rules)
        arrays = [columns[field.name]() if field.name in columns else pa.nulls(count, field.type) for field in schema]
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    batches = scan(listing.sides, work) if rows is None else [work(listing.matched(rows.tolist()))]
    return (batch for batch in batches if batch)


def _columns(
    baseline: pa.RecordBatch, candidate: pa.RecordBatch | None, rules: Rules | None
) -> tuple[int, dict[str, Callable[[], Any]]]:
    lengths, versioned = baseline["tokens"].to_numpy(), baseline
    columns: dict[str, Callable[[], Any]] = {}
    if candidate is not None and rules:
        seen = inspect(baseline, candidate, rules)
        lengths, versioned = seen.deltas.aligned.lengths, seen.deltas.aligned.versioned
        marked = marked_tokens(seen)
        unknown = np.zeros(len(marked.delta), bool)
        unknown[seen.deltas.unknown] = True
        columns = {
            "candidate_logprob": lambda: _logprobs(seen.deltas.candidate),
            "delta": lambda: masked(marked.delta, unknown),
            "floor": lambda: marked.floor,
            "divergent": lambda: marked.divergent,
            "edge_flip": lambda: marked.edge_flip,
        }
    return int(lengths.sum()), columns | {
        "id": lambda: baseline["id"].take(np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)),
        "position": lambda: ranges(0 * lengths, lengths).astype(np.int32),
        "token_id": lambda: heads(baseline["token_ids"], lengths, np.int32),
        "baseline_logprob": lambda: _logprobs(heads(baseline["logprobs"], lengths, np.float32)),
        "weight_version": lambda: _versions(versioned, lengths),
    }


def _logprobs(values: Array) -> pa.Array:
    return masked(values, values.view(np.uint32) == UNKNOWN_BITS)


def _versions(side: pa.RecordBatch, lengths: Array) -> pa.Array:
    spans = spans_of(side, lengths)
    versions = np.repeat(spans.versions, np.diff(spans.offsets))
    return masked(versions, versions == NO_VERSION)
