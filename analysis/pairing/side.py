"""One side of a comparison: a trace's chunks, cut down to the columns that comparing needs."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rolltape.analysis.pairing.ragged import pack, unpack
from rolltape.analysis.pairing.sampling import GREEDY_BELOW, divisor, temperatures_and_edges, unstated_edge
from rolltape.traces.columns import Array, flat_values, lengths_of, offsets_of, ranges
from rolltape.traces.engine import Engine
from rolltape.traces.reader import Trace

# An unknown logprob travels as a NaN with these bits, which no engine produces.
UNKNOWN_BITS = 0x7FC0DEAD
_KEPT = ["id", "group", "cached_tokens", "reward", "finish_reason"]
_PACKED = ["prompt_token_ids", "token_ids", "entropies", "version_starts", "versions", "preempted_at"]
# Odd, with its bits well mixed.
_MIXER = np.uint32(0x9E3779B1)


@dataclass(frozen=True)
class Matched:
    """The same rollouts from both sides, row for row; or rollouts that only one side has."""

    baseline: pa.RecordBatch | None
    candidate: pa.RecordBatch | None


class Side:
    """One rollout in `list_stride` keeps its top-k lists, which can be most of a trace; none does if that is 0."""

    def __init__(self, trace: Trace, body_of: Callable[[Engine], float] = lambda _: 0, list_stride: int = 0) -> None:
        self.trace = trace
        self._list_stride = list_stride

        numbers = {source: number for number, source in enumerate(trace.sources)}
        self._sources = np.array([numbers[chunk.source] for chunk in trace.chunks], np.int32)
        self._first_ordinals = offsets_of(np.array([chunk.rollouts for chunk in trace.chunks], np.int64))

        engines = [source.engine for source in trace.sources]
        self._bodies = np.array([body_of(engine) for engine in engines])
        self._modes = np.array([engine.logprobs_mode or "" for engine in engines], str)
        self._edges = np.array([unstated_edge(engine) for engine in engines])

    def read(self, numbers: Sequence[int]) -> pa.RecordBatch:
        batch, counts = self.trace.read_together([self.trace.chunks[number] for number in numbers])
        rows = np.concatenate([np.arange(count) for count in counts])
        slim = self._slim(batch, np.repeat(numbers, counts), rows, self._list_stride)

        # A view keeps the whole chunk in memory.
        wasteful = 2 * slim.get_total_buffer_size() < batch.get_total_buffer_size()
        return slim.take(np.arange(len(slim))) if wasteful else slim

    def fetch(self, chunks: Array, rows: Array) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        """The rollout at each chunk and row, whole and slim. Each chunk is read once."""
        numbers = np.unique(chunks)
        wanted = [rows[chunks == number] for number in numbers]
        batch, _ = self.trace.read_together([self.trace.chunks[number] for number in numbers], wanted)
        if len(numbers) > 1:
            batch = batch.take(np.argsort(chunks, kind="stable").argsort())
        return batch, self._slim(batch, chunks, rows, list_stride=1)

    def _slim(self, batch: pa.RecordBatch, chunks: Array, rows: Array, list_stride: int) -> pa.RecordBatch:
        lengths, sources = lengths_of(batch["token_ids"]), self._sources[chunks]

        # Copied: these end up in the table of rollouts, where a view would keep every chunk in memory.
        columns = {name: pa.concat_arrays([batch[name], batch[name][:0]]) for name in _KEPT}
        columns |= {name: _packed(batch[name]) for name in _PACKED}
        columns |= self._sampling(batch, sources) | _lists(batch, list_stride)
        columns |= {
            "logprobs": pack(_marked_logprobs(batch["logprobs"]), lengths),
            "likeliest_ids": _likeliest_ids(batch, lengths),
            "tokens": lengths,
            "prompt_tokens": lengths_of(batch["prompt_token_ids"]),
            "prompt": _prompt_hashes(batch["prompt_token_ids"]),
            "source": sources,
            "chunk": chunks.astype(np.int32),
            "row": rows.astype(np.int32),
            "ordinal": rows + self._first_ordinals[chunks],
            "body": self._bodies[sources],
        }
        return pa.RecordBatch.from_pydict(columns)

    def _sampling(self, batch: pa.RecordBatch, sources: Array) -> dict[str, Array]:
        temperature, edge = temperatures_and_edges(batch["sampling"])
        edge = np.where(np.isnan(edge), self._edges[sources], edge)

        raw = np.char.startswith(self._modes, "raw")[sources]
        processed = np.char.startswith(self._modes, "processed")[sources]
        divisors = np.where(processed, divisor(temperature, "processed_logprobs"), divisor(temperature, None))
        return {
            "temperature": temperature,
            "edge": np.where(raw, 0, edge),
            # NaN where the temperature matters and is unknown: the other side may know it.
            "divisor": np.select([raw, np.isnan(temperature)], [1, np.nan], divisors),
            "logits": np.char.endswith(self._modes, "logits")[sources].astype(np.int8),
            # The tokens are known to be drawn from the very logprobs that are reported.
            "faithful": np.where(processed, temperature >= GREEDY_BELOW, (temperature == 1) & ~(edge > 0)).view(
                np.int8
            ),
        }


def _packed(column: pa.ListArray) -> pa.LargeBinaryArray:
    values = column.flatten()
    return pack((values.fill_null(-1) if values.null_count else values).to_numpy(), lengths_of(column))


def _lists(batch: pa.RecordBatch, stride: int) -> dict[str, pa.Array]:
    top_k = batch["top_k"].to_numpy() * (stride > 0)
    if stride > 1 and top_k.any():
        # By id, so that both sides keep the same ones.
        top_k = top_k * (checksums(batch["id"]) % stride == 0)

    columns, lengths = {"top_k": top_k}, top_k * lengths_of(batch["token_ids"])
    for name in ("top_ids", "top_logprobs"):
        starts = offsets_of(lengths_of(batch[name]))[:-1]
        columns[name] = pack(unpack(_packed(batch[name]), np.int32)[0][ranges(starts, lengths)], lengths)
    return columns


def checksums(column: pa.Array) -> Array:
    return np.fromiter(map(zlib.crc32, column.cast(pa.large_binary()).to_pylist()), np.uint32, len(column))


def _prompt_hashes(column: pa.ListArray) -> Array:
    """Blind to the order of the tokens, which at worst makes the tests take two prompts for one."""
    lengths = lengths_of(column)
    sums = np.zeros(len(lengths), np.uint32)
    if lengths.any():
        ids = flat_values(column).astype(np.uint32)
        ids *= ids + _MIXER
        sums[lengths > 0] = np.add.reduceat(ids, offsets_of(lengths)[:-1][lengths > 0], dtype=np.uint32)
    hashes: Array = (sums ^ sums >> 16) * _MIXER
    return hashes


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
