"""Pairs two traces' rollouts by id, in bounded memory whatever their order.

Both traces are read in step, a few chunks a round. A replay keeps roughly its recording's order, so most rollouts meet
their partners in the same round, and the rest wait a few more. Those that pile up go to disk until the end.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import closing
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltape.analysis.side import Matched, Side
from rolltape.analysis.spill import Spill
from rolltape.traces.columns import Array, offsets_of
from rolltape.traces.reader import merged

# Large, since every batch costs some milliseconds of Python, which only one thread can run at a time.
ROUND_BYTES = 12 * 2**20
WAITING_BYTES = 16 * 2**20
_PIECE_TOKENS = 1_000_000
_PARTITION_ROUNDS = 2

# Gathering the rows is left to whichever thread takes the piece.
Piece = Callable[[], Matched]
Batches = list[pa.RecordBatch]
Sides = tuple[Batches, Batches]


def pieces(baseline: Side, candidate: Side | None, pool: Executor, each_round: Callable[[], None]) -> Iterator[Piece]:
    """Every rollout of both traces, once."""
    rounds = 1 + max(sum(c.nbytes for c in side.trace.chunks) for side in (baseline, candidate) if side) // ROUND_BYTES
    if candidate is None:
        for batches in _rounds(baseline, rounds, pool):
            yield from _alone(batches, [])
        return
    waiting: Sides = ([], [])
    partitions = 1 + rounds // _PARTITION_ROUNDS
    with closing(Spill(partitions)) as left, closing(Spill(partitions)) as right:
        for fresh in zip(_rounds(baseline, rounds, pool), _rounds(candidate, rounds, pool), strict=True):
            each_round()
            fresh = yield from _join(*fresh, least=0.25)
            waiting = waiting[0] + fresh[0], waiting[1] + fresh[1]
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
