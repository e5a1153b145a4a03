"""Pairs two traces' rollouts by id, in bounded memory whatever their order.

Both traces are read in step, a few chunks a round. A replay keeps roughly its recording's order, so most rollouts meet
their partners in the same round, and the rest wait a few more. Those that pile up go to disk until the end.
"""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltape.analysis.pairing.ragged import pack
from rolltape.analysis.pairing.side import Matched, Side, checksums
from rolltape.traces.columns import Array, offsets_of
from rolltape.traces.reader import merged

# Large, since every batch costs some milliseconds of Python, which only one thread can run at a time.
ROUND_BYTES = 20 * 2**20
WAITING_BYTES = 16 * 2**20
_PIECE_TOKENS = 1_500_000
_PARTITION_ROUNDS = 2

# Gathering the rows is left to whichever thread takes the piece.
Piece = Callable[[], Matched]
Batches = list[pa.RecordBatch]
Sides = tuple[Batches, Batches]


Progress = Callable[[int, int], None]
T = TypeVar("T")

# Beyond this, threads mostly wait for each other, and each holds memory.
_MOST_THREADS = 3


def scan(sides: list[Side], work: Callable[[Matched], T], progress: Progress | None = None) -> Iterator[T]:
    """`work` of every piece of one trace or a pair, in an order that depends on the traces alone."""
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    total, done = sides[0].trace.token_count, 0

    def run(piece: Piece) -> tuple[T, int]:
        matched = piece()
        return work(matched), 0 if matched.baseline is None else int(matched.baseline["tokens"].to_numpy().sum())

    def finish() -> T:
        nonlocal done
        result, tokens = running.popleft().result()
        done += tokens
        report()
        return result

    def report() -> None:
        if progress:
            progress(done, total)

    running: deque[Future[tuple[T, int]]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for piece in _pieces(sides, pool, report):
            running.append(pool.submit(run, piece))
            if len(running) > threads:
                yield finish()
        while running:
            yield finish()
    finally:
        pool.shutdown(cancel_futures=True)


def _pieces(sides: list[Side], pool: Executor, each_round: Callable[[], None]) -> Iterator[Piece]:
    """Every rollout of both traces, once."""
    rounds = 1 + max(sum(chunk.nbytes for chunk in side.trace.chunks) for side in sides) // ROUND_BYTES
    if len(sides) == 1:
        for batches in _rounds(sides[0], rounds, pool):
            yield from _alone(batches, [])
        return

    waiting: Sides = ([], [])
    partitions = 1 + rounds // _PARTITION_ROUNDS
    with closing(Spill(partitions)) as left, closing(Spill(partitions)) as right:
        for fresh in zip(*(_rounds(side, rounds, pool) for side in sides), strict=True):
            each_round()
            unpaired = yield from _join(fresh[0], fresh[1], least=0.25)
            waiting = waiting[0] + unpaired[0], waiting[1] + unpaired[1]
            if max(map(_size, waiting)) > WAITING_BYTES:
                waiting = yield from _join(*waiting, least=0.25)
                for spill, batches in zip((left, right), waiting, strict=True):
                    if _size(batches) > WAITING_BYTES:
                        spill.add(batches)
                        batches.clear()
        parts: Iterable[Sides] = [waiting]
        if left.used or right.used:
            left.add(waiting[0])
            right.add(waiting[1])
            parts = zip(left.partitions(), right.partitions(), strict=True)
        for part in parts:
            yield from _alone(*(yield from _join(*part)))


def _size(batches: Batches) -> int:
    return sum(batch.get_total_buffer_size() for batch in batches)


def _rounds(side: Side, rounds: int, pool: Executor) -> Iterator[Batches]:
    """An equal share of the side's rollouts each round, read one round ahead."""
    firsts = offsets_of(np.array([chunk.rollouts for chunk in side.trace.chunks], np.int64))
    bounds = [*np.searchsorted(firsts[:-1], np.arange(rounds) * firsts[-1] / rounds), len(side.trace.chunks)]
    ahead: deque[Future[Batches]] = deque()
    for start, end in pairwise(bounds):
        ahead.append(pool.submit(_read, side, range(start, end)))
        if len(ahead) > 1:
            yield ahead.popleft().result()
    yield ahead.pop().result()


def _read(side: Side, numbers: range) -> Batches:
    return [side.read(numbers)] if numbers else []


def _join(baseline: Batches, candidate: Batches, least: float = 0) -> Generator[Piece, None, Sides]:
    """Yields the pairs among these rollouts, and returns those of each side that are left.

    Where less than the share `least` has a partner, all are left: that spares copying the rest.
    """
    if not baseline or not candidate:
        return baseline, candidate
    ours, theirs = (pa.chunked_array([batch["id"] for batch in side]) for side in (baseline, candidate))
    partners = pc.index_in(ours, value_set=theirs.combine_chunks()).fill_null(-1).to_numpy()
    paired = np.flatnonzero(partners >= 0)
    if len(paired) <= least * min(len(ours), len(theirs)):
        return baseline, candidate
    one, other = merged(baseline), merged(candidate)
    yield from (partial(_gather, one, rows, other, partners[rows]) for rows in _split(one, paired))
    return _without(one, paired), _without(other, partners[paired])


def _without(batch: pa.RecordBatch, rows: Array) -> Batches:
    left = np.delete(np.arange(len(batch)), rows)
    return [batch.take(left)] if len(left) else []


def _split(batch: pa.RecordBatch, rows: Array) -> list[Array]:
    """Cuts rows into runs of a size that keeps a piece's arrays small."""
    tokens = np.cumsum(batch["tokens"].to_numpy()[rows])
    cuts = np.linspace(0, tokens[-1], round(tokens[-1] / _PIECE_TOKENS) + 1)[1:-1]
    return [part for part in np.split(rows, np.searchsorted(tokens, cuts)) if len(part)]


def _gather(baseline: pa.RecordBatch, rows: Array, candidate: pa.RecordBatch, partners: Array) -> Matched:
    return Matched(_take(baseline, rows), _take(candidate, partners))


def _take(batch: pa.RecordBatch, rows: Array) -> pa.RecordBatch:
    return batch.slice(rows[0], len(rows)) if (np.diff(rows) == 1).all() else batch.take(rows)


def _alone(baseline: Batches, candidate: Batches) -> Iterator[Piece]:
    yield from (partial(Matched, batch, None) for batch in baseline)
    yield from (partial(Matched, None, batch) for batch in candidate)


class Spill:
    """Rollouts that wait on disk for their partners, in partitions by id that each fit in memory."""

    def __init__(self, partitions: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._size = 0
        self._schema: pa.Schema | None = None
        self._places: list[list[tuple[int, int]]] = [[] for _ in range(partitions)]

    @property
    def used(self) -> bool:
        return self._schema is not None

    def add(self, batches: list[pa.RecordBatch]) -> None:
        for batch in batches:
            self._write(batch)

    def partitions(self) -> Iterator[list[pa.RecordBatch]]:
        for places in self._places:
            parts = [pa.ipc.read_record_batch(os.pread(self._file.fileno(), *place), self._schema) for place in places]
            yield [merged(parts)] if parts else []

    def close(self) -> None:
        self._file.close()

    def _write(self, batch: pa.RecordBatch) -> None:
        # Prompts are only tested for equality, and can be most of a trace.
        digests = pack(checksums(batch["prompt_token_ids"]), np.ones(len(batch), np.int64))
        batch = batch.set_column(batch.schema.get_field_index("prompt_token_ids"), "prompt_token_ids", digests)
        partition = checksums(batch["id"]) % len(self._places)
        order = np.argsort(partition, kind="stable")
        batch, self._schema = batch.take(order), batch.schema
        bounds = np.searchsorted(partition[order], np.arange(len(self._places) + 1))
        for places, (start, end) in zip(self._places, pairwise(bounds), strict=True):
            if end > start:
                size = self._file.write(batch[start:end].serialize())
                places.append((size, self._size))
                self._size += size
        self._file.flush()
