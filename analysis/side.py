"""One side of a comparison: a trace's chunks, cut down to the columns that comparing needs."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rolltape.analysis.floor import divisor
from rolltape.analysis.precision import rounding_scales
from rolltape.analysis.ragged import pack
from rolltape.analysis.sampling import temperatures_and_edges
from rolltape.traces.columns import Array, flat_values, lengths_of, offsets_of
from rolltape.traces.reader import Trace

# An unknown logprob travels as a NaN with these bits, which no engine produces.
UNKNOWN_BITS = 0x7FC0DEAD
_KEPT = ["id", "group", "cached_tokens", "reward", "finish_reason", "top_k"]
_PACKED = ["prompt_token_ids", "token_ids", "entropies", "version_starts", "versions"]


class Side:
    def __init__(self, trace: Trace, other: Trace | None, whole_top_k: bool) -> None:
        self.trace = trace
        self._whole_top_k = whole_top_k
        self._scales = rounding_scales(trace, other)
        self._first_ordinals = offsets_of(np.array([chunk.rollouts for chunk in trace.chunks], np.int64))

    def read(self, number: int) -> pa.RecordBatch:
        batch = self.trace.read(self.trace.chunks[number])
        rows = np.arange(len(batch))
        slim = self.slim(batch, number, rows)
        # A view keeps the whole chunk in memory, and top-k lists can be most of it.
        return slim.take(rows) if 2 * slim.nbytes < batch.nbytes else slim

    def slim(self, batch: pa.RecordBatch, number: int, rows: Array) -> pa.RecordBatch:
        """`batch` holds these rows of chunk `number`."""
        count, source = len(batch), self.trace.chunks[number].source
        lengths = lengths_of(batch["token_ids"])
        temperature, edge = temperatures_and_edges(batch["sampling"])
        mode = source.engine.logprobs_mode
        # Copied: these end up in the table of rollouts, where a view would keep every chunk in memory.
        columns = {name: pa.concat_arrays([batch[name], batch[name][:0]]) for name in _KEPT}
        columns |= {name: _packed(batch[name]) for name in _PACKED}
        columns |= {name: _packed(batch[name]) for name in ("top_ids", "top_logprobs") if self._whole_top_k}
        columns |= {
            "logprobs": pack(_marked_logprobs(batch["logprobs"]), lengths),
            "likeliest_ids": _likeliest_ids(batch, lengths),
            "tokens": lengths,
            "prompt_tokens": lengths_of(batch["prompt_token_ids"]),
            "chunk": np.full(count, number, np.int32),
            "row": rows.astype(np.int32),
            "ordinal": rows + self._first_ordinals[number],
            "temperature": temperature,
            "edge": np.zeros(count) if str(mode).startswith("raw") else edge,
            "rounding": np.full(count, self._scales[source.name]),
            # NaN where the temperature matters and is unknown: the other side may know it.
            "divisor": np.where(np.isnan(temperature) & (divisor(0.5, mode) < 1), np.nan, divisor(temperature, mode)),
            "logits": np.full(count, str(mode).endswith("logits"), np.int8),
        }
        return pa.RecordBatch.from_pydict(columns)


@dataclass(frozen=True)
class Matched:
    """The same rollouts from both sides, row for row; or rollouts that only one side has."""

    baseline: pa.RecordBatch | None
    candidate: pa.RecordBatch | None


def _packed(column: pa.ListArray) -> pa.LargeBinaryArray:
    values = column.flatten()
    return pack((values.fill_null(-1) if values.null_count else values).to_numpy(), lengths_of(column))


def _marked_logprobs(column: pa.ListArray) -> Array:
    logprobs = flat_values(column)
    if column.flatten().null_count:
        logprobs = logprobs.copy()
        logprobs.view(np.uint32)[column.flatten().is_null().to_numpy(zero_copy_only=False)] = UNKNOWN_BITS
    return logprobs


def _likeliest_ids(batch: pa.RecordBatch, lengths: Array) -> pa.LargeBinaryArray:
    top_k, top_ids = batch["top_k"].to_numpy(), flat_values(batch["top_ids"])
    lengths = lengths * (top_k > 0)
    width = top_k.max(initial=1)
    even = len(top_ids) == width * lengths.sum()
    firsts = slice(None, None, width) if even else offsets_of(np.repeat(top_k, lengths))[:-1]
    return pack(top_ids[firsts].astype(np.int32), lengths)


def sides_of(baseline: Trace, candidate: Trace | None, free: bool) -> tuple[Side, Side | None]:
    """Only a free comparison looks at whole top-k lists: at the forks."""
    return Side(baseline, candidate, free), Side(candidate, baseline, free) if candidate else None
