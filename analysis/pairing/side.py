"""One side of a comparison: a trace's chunks, cut down to the columns that comparing needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rolltape.analysis.noise.precision import rounding_scales
from rolltape.analysis.pairing.ragged import pack
from rolltape.analysis.pairing.sampling import divisor, temperatures_and_edges, unstated_edge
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
        scales = rounding_scales(trace, other)
        # By chunk.
        self._scales = np.array([scales[chunk.source.name] for chunk in trace.chunks])
        self._modes = np.array([chunk.source.engine.logprobs_mode or "" for chunk in trace.chunks], str)
        self._edges = np.array([unstated_edge(chunk.source.engine) for chunk in trace.chunks])
        self._first_ordinals = offsets_of(np.array([chunk.rollouts for chunk in trace.chunks], np.int64))

    def read(self, numbers: Sequence[int]) -> pa.RecordBatch:
        batch, counts = self.trace.read_together([self.trace.chunks[number] for number in numbers])
        slim = self._slim(batch, np.repeat(numbers, counts), np.concatenate([np.arange(count) for count in counts]))
        # A view keeps the whole chunk in memory, and top-k lists can be most of it.
        wasteful = 2 * slim.get_total_buffer_size() < batch.get_total_buffer_size()
        return slim.take(np.arange(len(slim))) if wasteful else slim

    def fetch(self, chunks: Array, rows: Array) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        """The rollout at each chunk and row, whole and slim. Each chunk is read once."""
        numbers = np.unique(chunks)
        wanted = [rows[chunks == number] for number in numbers]
        batch, _ = self.trace.read_together([self.trace.chunks[number] for number in numbers], wanted)
        if len(numbers) > 1:
            batch = batch.take(np.argsort(chunks, kind="stable").argsort())
        return batch, self._slim(batch, chunks, rows)

    def _slim(self, batch: pa.RecordBatch, chunks: Array, rows: Array) -> pa.RecordBatch:
        lengths, modes = lengths_of(batch["token_ids"]), self._modes[chunks]
        temperature, edge = temperatures_and_edges(batch["sampling"])
        edge = np.where(np.isnan(edge), self._edges[chunks], edge)
        raw = np.char.startswith(modes, "raw")
        divisors = np.where(modes == "", divisor(temperature, None), divisor(temperature, "processed_logprobs"))
        # Copied: these end up in the table of rollouts, where a view would keep every chunk in memory.
        columns = {name: pa.concat_arrays([batch[name], batch[name][:0]]) for name in _KEPT}
        columns |= {name: _packed(batch[name]) for name in _PACKED}
        columns |= {name: _packed(batch[name]) for name in ("top_ids", "top_logprobs") if self._whole_top_k}
        columns |= {
            "logprobs": pack(_marked_logprobs(batch["logprobs"]), lengths),
            "likeliest_ids": _likeliest_ids(batch, lengths),
            "tokens": lengths,
            "prompt_tokens": lengths_of(batch["prompt_token_ids"]),
            "chunk": chunks.astype(np.int32),
            "row": rows.astype(np.int32),
            "ordinal": rows + self._first_ordinals[chunks],
            "temperature": temperature,
            "edge": np.where(raw, 0, edge),
            "rounding": self._scales[chunks],
            # NaN where the temperature matters and is unknown: the other side may know it.
            "divisor": np.select([raw, np.isnan(temperature)], [1, np.nan], divisors),
            "logits": np.char.endswith(modes, "logits").astype(np.int8),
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
