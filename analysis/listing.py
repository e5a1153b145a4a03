"""A table of rollouts that can fetch any of them: of one trace here, and of a pair in a Comparison."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltape.analysis.cache import Result, cached
from rolltape.analysis.inspection import Inspection, inspect
from rolltape.analysis.pairing.alignment import Rules
from rolltape.analysis.pairing.join import Progress, scan
from rolltape.analysis.pairing.side import Matched, Side, sides_of
from rolltape.analysis.rows import ROWS, lone_rows
from rolltape.traces.columns import Array
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.rollout import Rollout, from_batch

TraceLike = Trace | str | os.PathLike[str]
_SIDES = ("baseline", "candidate")
_NOT_COMPARED = [np.empty(0, dtype) for dtype in (np.float32, np.float32, bool, bool)]


@dataclass(frozen=True)
class Pair:
    """The arrays cover the compared tokens: as far as the token ids agree, and none if a side is absent."""

    id: str
    baseline: Rollout | None
    candidate: Rollout | None
    delta: Array  # NaN or infinite where a side is
    floor: Array
    divergent: Array
    edge_flip: Array
    first_divergence: int | None  # can be len(delta): where the token ids or the lengths differ


@dataclass(frozen=True, eq=False)
class Listing:
    baseline: Trace
    candidate: Trace | None
    rollouts: pa.Table
    rules: Rules

    @cached_property
    def sides(self) -> tuple[Side, Side | None]:
        return sides_of(self.baseline, self.candidate, self.rules.free)

    def pair(self, id: str) -> Pair:
        row = pc.index(self.rollouts["id"], id).as_py()
        if row < 0:
            raise RolltapeError(f"there is no rollout with the id {id!r}.")
        return next(self.pairs([row]))

    def pairs(self, rows: Iterable[int]) -> Iterator[Pair]:
        """These rows of `rollouts`, in the order given."""
        table = self._rows(rows)
        held = [table[f"{name}_chunk"].is_valid().to_numpy() for name in _SIDES]
        fetched = {n: self._fetch(n, table.filter(mask)) for n, mask in enumerate(held) if mask.any()}
        rollouts = {n: from_batch(whole) for n, (whole, _) in fetched.items()}
        paired = held[0] & held[1]
        compared = self._by_rollout(slim.filter(paired[held[n]]) for n, (_, slim) in fetched.items())
        for index, row in enumerate(table.select(["id", "first_divergence"]).to_pylist()):
            one, other = (next(rollouts[n]) if mask[index] else None for n, mask in enumerate(held))
            delta, floor, divergent, flips = next(compared) if paired[index] else _NOT_COMPARED
            yield Pair(row["id"], one, other, delta, floor, divergent, flips, row["first_divergence"])

    def matched(self, rows: Iterable[int]) -> Matched:
        """Those of these rows that every side has."""
        names = _SIDES[: 2 if self.candidate else 1]
        table = self._rows(rows).select([f"{name}_{part}" for name in names for part in ("chunk", "row")]).drop_null()
        slim = [self._fetch(n, table)[1] if table and n < len(names) else None for n in (0, 1)]
        return Matched(*slim)

    def _rows(self, rows: Iterable[int]) -> pa.Table:
        # Not `take`, which would first copy each whole column into one array.
        return pa.concat_tables([self.rollouts[:0], *(self.rollouts.slice(row, 1) for row in rows)])

    def _fetch(self, number: int, table: pa.Table) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        side, name = self.sides[number], _SIDES[number]
        assert side
        return side.fetch(table[f"{name}_chunk"].to_numpy(), table[f"{name}_row"].to_numpy())

    def _by_rollout(self, sides: Iterable[pa.RecordBatch]) -> Iterator[list[Array]]:
        baseline, candidate = sides
        seen = inspect(baseline, candidate, self.rules)
        arrays = token_arrays(seen)
        for start, end in pairwise(seen.aligned.offsets):
            yield [array[start:end] for array in arrays]


def token_arrays(seen: Inspection) -> list[Array]:
    """Each compared token's delta, its floor, whether it is a divergence and whether it is an edge flip."""
    divergent, flipped = np.zeros((2, len(seen.floors)), bool)
    divergent[seen.divergent] = flipped[seen.deltas.edge_flips] = True
    with np.errstate(invalid="ignore", over="ignore"):
        return [seen.deltas.candidate - seen.deltas.baseline, seen.deltas.floor, divergent, flipped]


def opened(trace: TraceLike) -> Trace:
    return trace if isinstance(trace, Trace) else Trace(trace)


def numbered(batches: list[pa.RecordBatch]) -> pa.Table:
    table = pa.Table.from_batches(batches, ROWS)
    return table.append_column("row", pa.array(np.arange(len(table), dtype=np.int32)))


def list_trace(trace: TraceLike, progress: Progress | None = None, previous: Listing | None = None) -> Listing:
    """Lists one trace's rollouts. Given a `previous` listing of a trace that grows, it reads only what is new."""
    alone = opened(trace)
    side = Side(alone, None, False)

    def compute() -> Result:
        return numbered(list(scan(side, None, lambda matched: lone_rows(matched, None), progress))), {}

    if previous and previous.baseline.manifest.get("id") == alone.manifest.get("id"):
        return Listing(alone, None, numbered(list(_updated(side, previous))), Rules())
    return Listing(alone, None, cached([alone], None, compute)[0], Rules())


def _updated(side: Side, previous: Listing) -> Iterator[pa.RecordBatch]:
    """A frame of a segment never changes, but its number among the chunks does when another writer adds one."""
    before = previous.baseline.chunks
    frames = {(chunk.file, chunk.content[0]): n for n, chunk in enumerate(before) if isinstance(chunk.content, tuple)}
    bounds = np.searchsorted(previous.rollouts["baseline_chunk"].to_numpy(), np.arange(len(before) + 1))
    known, column = previous.rollouts.select(ROWS.names), ROWS.get_field_index("baseline_chunk")
    for number, chunk in enumerate(side.trace.chunks):
        old = frames.get((chunk.file, chunk.content[0])) if isinstance(chunk.content, tuple) else None
        if old is None:
            yield lone_rows(Matched(side.read([number]), None), None)
        elif rows := known[bounds[old] : bounds[old + 1]]:
            yield from rows.set_column(column, "baseline_chunk", [np.full(len(rows), number, np.int32)]).to_batches()
