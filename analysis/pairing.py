"""Pairs two traces' rollouts by id, in bounded memory whatever their order.

Both traces are read in step, a few chunks a round. A replay keeps roughly its recording's order, so nearly every
rollout meets its partner within a round or two. Those that pile up wait on disk, and are paired at the end.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import closing
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltape.analysis.ragged import merged
from rolltape.analysis.side import Matched, Side
from rolltape.analysis.spill import Spill
from rolltape.traces.columns import Array, offsets_of

ROUND_CHUNKS = 3
_PARTITION_ROUNDS = 3
WAITING_BYTES = 16 * 2**20
_PIECE_TOKENS = 400_000

# Gathering the rows is left to whichever thread takes the piece.
Piece = Callable[[], Matched]
Batches = list[pa.RecordBatch]


def pieces(baseline: Side, candidate: Side | None, pool: Executor, each_round: Callable[[], None]) -> Iterator[Piece]:
    """Every rollout of both traces, once."""
    if candidate is None:
        for number in range(len(baseline.trace.chunks)):
            yield partial(lambda number: Matched(baseline.read(number), None), number)
        return
    rounds = -(-max(len(baseline.trace.chunks), len(candidate.trace.chunks), 1) // ROUND_CHUNKS)
    waiting: tuple[Batches, Batches] = ([], [])
    partitions = 1 + rounds // _PARTITION_ROUNDS
    with closing(Spill(partitions)) as left, closing(Spill(partitions)) as right:
        for fresh in zip(_rounds(baseline, rounds, pool), _rounds(candidate, rounds, pool), strict=True):
            each_round()
            found, waiting = _join(waiting[0] + fresh[0], waiting[1] + fresh[1])
            yield from found
            for spill, batches in zip((left, right), waiting, strict=True):
                if sum(batch.nbytes for batch in batches) > WAITING_BYTES:
                    spill.add(batches)
                    batches.clear()
        if not (left.used or right.used):
            yield from _alone(*waiting)
            return
        left.add(waiting[0])
        right.add(waiting[1])
        for parts in zip(left.partitions(), right.partitions(), strict=True):
            found, waiting = _join(*parts)
            yield from found
            yield from _alone(*waiting)


def _rounds(side: Side, rounds: int, pool: Executor) -> Iterator[Batches]:
    """An equal share of the side's rollouts each round, read one round ahead."""
    firsts = offsets_of(np.array([chunk.rollouts for chunk in side.trace.chunks], np.int64))
    bounds = [*np.searchsorted(firsts[:-1], np.arange(rounds) * firsts[-1] / rounds), len(side.trace.chunks)]
    ahead: list[list[Future[pa.RecordBatch]]] = []
    for start, end in pairwise(bounds):
        ahead.append([pool.submit(side.read, number) for number in range(start, end)])
        if len(ahead) > 1:
            yield [read.result() for read in ahead.pop(0)]
    yield [read.result() for read in ahead.pop()]


def _join(baseline: Batches, candidate: Batches) -> tuple[list[Piece], tuple[Batches, Batches]]:
    """The pairs among these rollouts, and the rollouts of each side that are left."""
    if not baseline or not candidate:
        return [], (baseline, candidate)
    offered = merged(candidate)
    ids = pa.chunked_array([batch["id"] for batch in baseline])
    partners = pc.index_in(ids, value_set=offered["id"]).fill_null(-1).to_numpy()
    found: list[Piece] = []
    left = []
    for batch, rows in zip(
        baseline, np.split(partners, np.cumsum([len(b) for b in baseline[:-1]], dtype=int)), strict=True
    ):
        paired = np.flatnonzero(rows >= 0)
        found += [partial(_gather, batch, part, offered, rows[part]) for part in _split(batch, paired)]
        if len(paired) < len(batch):
            left.append(_take(batch, np.flatnonzero(rows < 0)))
    unclaimed = np.ones(len(offered), bool)
    unclaimed[partners[partners >= 0]] = False
    right = [_take(offered, np.flatnonzero(unclaimed))] if unclaimed.any() else []
    return found, ([merged(left)] if left else [], right)


def _split(batch: pa.RecordBatch, rows: Array) -> list[Array]:
    """Cuts rows into runs of a size that the processor's cache likes."""
    tokens = np.cumsum(batch["tokens"].to_numpy()[rows])
    if not len(rows):
        return []
    cuts = np.linspace(0, tokens[-1], round(tokens[-1] / _PIECE_TOKENS) + 1)[1:-1]
    return [part for part in np.split(rows, np.searchsorted(tokens, cuts)) if len(part)]


def _gather(baseline: pa.RecordBatch, rows: Array, candidate: pa.RecordBatch, partners: Array) -> Matched:
    return Matched(_take(baseline, rows), _take(candidate, partners))


def _take(batch: pa.RecordBatch, rows: Array) -> pa.RecordBatch:
    return batch.slice(rows[0], len(rows)) if (np.diff(rows) == 1).all() else batch.take(rows)


def _alone(baseline: Batches, candidate: Batches) -> Iterator[Piece]:
    yield from (partial(Matched, batch, None) for batch in baseline)
    yield from (partial(Matched, None, batch) for batch in candidate)
