"""Lines paired rollouts up token by token, as far as their token ids agree, and cuts them at weight updates."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltape.analysis.pairing.ragged import first_in, heads, reduce_rows, unpack
from rolltape.traces.columns import Array, offsets_of
from rolltape.traces.format.schema import PARTIAL

NO_VERSION = np.iinfo(np.int32).min
# A rollout that ended like this may be shorter than its partner.
_CUT_OFF = pa.array([PARTIAL, "abort", "error"])


@dataclass(frozen=True)
class Aligned:
    baseline: pa.RecordBatch
    candidate: pa.RecordBatch
    lengths: Array  # [rollouts]; compared tokens
    offsets: Array  # [rollouts + 1]
    prompt_differs: Array  # [rollouts]
    tokens_differ: Array  # [rollouts]; at position `lengths`
    length_differs: Array  # [rollouts]; one side ends where the other goes on
    cut_off: Array  # [rollouts]; how many tokens it lacks, if that is because it was interrupted

    @property
    def sides(self) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        return self.baseline, self.candidate

    @property
    def versioned(self) -> pa.RecordBatch:
        """The baseline's weight versions count, unless it has none."""
        return self.baseline if len(unpack(self.baseline["versions"], np.int32)[0]) else self.candidate

    def both(self, name: str) -> Array:
        """[2, rollouts]: a column of each side."""
        return np.stack([side[name].to_numpy() for side in self.sides])

    def values(self, name: str, dtype: type, absent: float = 0) -> tuple[Array, Array]:
        """A per-token column of each side, over the compared tokens."""
        baseline, candidate = (heads(side[name], self.lengths, dtype, absent) for side in self.sides)
        return baseline, candidate

    def per_token(self, values: Array) -> Array:
        """Spreads a figure per rollout over the tokens; one element, to broadcast, if they are all the same."""
        return values[:1] if (values == values[0]).all() else np.repeat(values, self.lengths)


def align(baseline: pa.RecordBatch, candidate: pa.RecordBatch) -> Aligned:
    held = baseline["tokens"].to_numpy(), candidate["tokens"].to_numpy()
    shared = np.minimum(*held)
    mismatch = _first_mismatch(baseline["token_ids"], candidate["token_ids"], shared)
    lengths = np.where(mismatch < 0, shared, mismatch)

    surplus = (mismatch < 0) * np.abs(held[0] - held[1])
    interrupted = [_bools(pc.is_in(side["finish_reason"], _CUT_OFF)) for side in (baseline, candidate)]
    is_cut_off = np.where(held[0] < held[1], *interrupted)
    return Aligned(
        baseline,
        candidate,
        lengths,
        offsets_of(lengths),
        prompt_differs=_bools(pc.not_equal(baseline["prompt_token_ids"], candidate["prompt_token_ids"])),
        tokens_differ=mismatch >= 0,
        length_differs=(surplus > 0) & ~is_cut_off,
        cut_off=surplus * is_cut_off,
    )


def _first_mismatch(baseline: pa.Array, candidate: pa.Array, shared: Array) -> Array:
    mismatch = np.full(len(shared), -1)
    rows = np.flatnonzero(_bools(pc.not_equal(baseline, candidate)))
    if len(rows):
        one, other = (heads(side.take(rows), shared[rows], np.int32) for side in (baseline, candidate))
        mismatch[rows] = first_in(np.flatnonzero(one != other), offsets_of(shared[rows]))
    return mismatch


def _bools(column: pa.BooleanArray) -> Array:
    values: Array = column.to_numpy(zero_copy_only=False)
    return values


@dataclass(frozen=True)
class Spans:
    """The stretches of each rollout that one weight version sampled."""

    offsets: Array  # [spans + 1] into the tokens
    rows: Array  # [spans]
    versions: Array  # [spans]
    firsts: Array  # [rollouts + 1] into the spans; every rollout has at least one

    def total(self, values: Array) -> Array:
        return reduce_rows(np.add, values, self.offsets)

    def by_rollout(self, values: Array, operation: np.ufunc = np.add) -> Array:
        reduced: Array = operation.reduceat(values, self.firsts[:-1])
        return reduced

    def holding(self, tokens: Array) -> Array:
        """The span of each of these flat indices."""
        return np.searchsorted(self.offsets[:-1], tokens, side="right") - 1


def spans_of(side: pa.RecordBatch, lengths: Array) -> Spans:
    """Over the first `lengths` tokens of each rollout."""
    counts = np.maximum(np.diff(unpack(side["versions"], np.int32)[1]), 1)
    rows, firsts, offsets = np.repeat(np.arange(len(side)), counts), offsets_of(counts), offsets_of(lengths)

    starts = np.clip(heads(side["version_starts"], counts, np.int32), 0, lengths[rows])
    starts[firsts[:-1]] = 0
    bounds = np.maximum.accumulate(np.append(offsets[rows] + starts, offsets[-1]))
    return Spans(bounds, rows, heads(side["versions"], counts, np.int32, NO_VERSION), firsts)
