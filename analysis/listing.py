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
from rolltape.analysis.metrics.rollouts import ROWS, lone_rows, numbered
from rolltape.analysis.noise.divergence import Rules, fork_severity, inspect, marked_tokens
from rolltape.analysis.pairing.join import Progress, scan
from rolltape.analysis.pairing.side import Matched, Side
from rolltape.analysis.summary import SIDES
from rolltape.traces.columns import Array
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.rollout import Rollout, from_batch

TraceLike = Trace | str | os.PathLike[str]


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
    fork_severity: float = 0  # where the token ids differ: 1 or more if the distributions there do too


@dataclass(frozen=True, eq=False)
class Listing:
    baseline: Trace
    candidate: Trace | None
    rollouts: pa.Table
    rules: Rules | None  # of a pair

    @cached_property
    def sides(self) -> list[Side]:
        if self.candidate and self.rules:
            return [Side(trace, self.rules.noise.body_of, self.rules.free) for trace in (self.baseline, self.candidate)]
        return [Side(self.baseline)]

    def pair(self, id: str) -> Pair:
        row = pc.index(self.rollouts["id"], id).as_py()
        if row < 0:
            raise RolltapeError(f"there is no rollout with the id {id!r}.")
        return next(self.pairs([row]))

    def pairs(self, rows: Iterable[int]) -> Iterator[Pair]:
        """These rows of `rollouts`, in the order given."""
        table = self._rows(rows)
        held = [table[f"{name}_chunk"].is_valid().to_numpy() for name in SIDES]
        fetched = {side: self._fetch(side, table.filter(mask)) for side, mask in enumerate(held) if mask.any()}
        rollouts = {side: from_batch(whole) for side, (whole, _) in fetched.items()}

        paired = held[0] & held[1]
        compared = self._compared(slim.filter(paired[held[side]]) for side, (_, slim) in fetched.items())
        nothing = [np.empty(0, dtype) for dtype in (np.float32, np.float32, bool, bool)]

        for index, row in enumerate(table.select(["id", "first_divergence"]).to_pylist()):
            baseline, candidate = (next(rollouts[side]) if mask[index] else None for side, mask in enumerate(held))
            (delta, floor, divergent, flips), fork = next(compared) if paired[index] else (nothing, 0.0)
            yield Pair(row["id"], baseline, candidate, delta, floor, divergent, flips, row["first_divergence"], fork)

    def matched(self, rows: Iterable[int]) -> Matched:
        """Those of these rows that every side has."""
        names = SIDES[: len(self.sides)]
        table = self._rows(rows).select([f"{name}_{part}" for name in names for part in ("chunk", "row")]).drop_null()
        return Matched(*(self._fetch(side, table)[1] if table and side < len(names) else None for side in (0, 1)))

    def _rows(self, rows: Iterable[int]) -> pa.Table:
        # Not `take`, which would first copy each whole column into one array.
        return pa.concat_tables([self.rollouts[:0], *(self.rollouts.slice(row, 1) for row in rows)])

    def _fetch(self, side: int, table: pa.Table) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        chunks, rows = (table[f"{SIDES[side]}_{part}"].to_numpy() for part in ("chunk", "row"))
        return self.sides[side].fetch(chunks, rows)

    def _compared(self, sides: Iterable[pa.RecordBatch]) -> Iterator[tuple[list[Array], float]]:
        assert self.rules
        baseline, candidate = sides
        seen = inspect(baseline, candidate, self.rules)
        aligned, tokens = seen.deltas.aligned, marked_tokens(seen)

        forks = fork_severity(seen.deltas, aligned.tokens_differ).tolist()
        for (start, end), fork in zip(pairwise(aligned.offsets), forks, strict=True):
            yield [array[start:end] for array in (tokens.delta, tokens.floor, tokens.divergent, tokens.edge_flip)], fork


def opened(trace: TraceLike) -> Trace:
    return trace if isinstance(trace, Trace) else Trace(trace)


def list_trace(trace: TraceLike, progress: Progress | None = None, previous: Listing | None = None) -> Listing:
    """Lists one trace's rollouts. Given a `previous` listing of a trace that grows, it reads only what is new."""
    alone = opened(trace)
    side = Side(alone)

    def compute() -> Result:
        return numbered(list(scan([side], lambda matched: lone_rows(matched, None), progress))), {}

    rollouts = numbered(list(_updated(side, previous))) if previous else cached([alone], None, compute)[0]
    return Listing(alone, None, rollouts, None)


def _updated(side: Side, previous: Listing) -> Iterator[pa.RecordBatch]:
    known, column = previous.rollouts.select(ROWS.names), ROWS.get_field_index("baseline_chunk")
    bounds = np.searchsorted(known["baseline_chunk"].to_numpy(), np.arange(len(previous.baseline.chunks) + 1))

    for number, old in enumerate(side.trace.chunk_numbers_in(previous.baseline)):
        if old is None:
            yield lone_rows(Matched(side.read([number]), None), None)
        elif rows := known[bounds[old] : bounds[old + 1]]:
            yield from rows.set_column(column, "baseline_chunk", [np.full(len(rows), number, np.int32)]).to_batches()
