"""Lines paired rollouts up token by token, as far as their token ids agree."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltape.analysis.noise.model import combined
from rolltape.analysis.pairing.ragged import first_in, heads
from rolltape.analysis.pairing.sampling import divisor
from rolltape.traces.columns import Array, offsets_of
from rolltape.traces.format.schema import PARTIAL

# A rollout that ended like this may be shorter than its partner.
_CUT_OFF = pa.array([PARTIAL, "abort", "error"])


@dataclass(frozen=True)
class Rules:
    free: bool = False  # the candidate chose its own tokens
    epsilon: float = 0.2
    control_scale: float | None = None  # of the floor, in place of the engines' own


@dataclass(frozen=True)
class Aligned:
    baseline: pa.RecordBatch
    candidate: pa.RecordBatch
    lengths: Array  # [rollouts]; compared tokens
    offsets: Array  # [rollouts + 1]
    scale: Array  # [rollouts]; of the noise floor
    logits: Array  # [rollouts]; a side reports logits, not logprobs
    prompt_differs: Array  # [rollouts]
    tokens_differ: Array  # [rollouts]; at position `lengths`
    length_differs: Array  # [rollouts]; one side ends where the other goes on
    cut_off: Array  # [rollouts]; the same, because it was interrupted

    def values(self, name: str, dtype: type, absent: float = 0) -> tuple[Array, Array]:
        """A per-token column of each side, over the compared tokens."""
        baseline, candidate = (heads(side[name], self.lengths, dtype, absent) for side in self.sides)
        return baseline, candidate

    def per_token(self, values: Array) -> Array:
        """Spreads a figure per rollout over the tokens; one element, to broadcast, if they are all the same."""
        return values[:1] if (values == values[0]).all() else np.repeat(values, self.lengths)

    @property
    def sides(self) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        return self.baseline, self.candidate


def align(baseline: pa.RecordBatch, candidate: pa.RecordBatch, rules: Rules) -> Aligned:
    held = baseline["tokens"].to_numpy(), candidate["tokens"].to_numpy()
    shared = np.minimum(*held)
    mismatch = _first_mismatch(baseline["token_ids"], candidate["token_ids"], shared)
    lengths = np.where(mismatch < 0, shared, mismatch)
    uneven = (mismatch < 0) & (held[0] != held[1])
    interrupted = [_bools(pc.is_in(side["finish_reason"], _CUT_OFF)) for side in (baseline, candidate)]
    cut_off = uneven & np.where(held[0] < held[1], *interrupted)
    return Aligned(
        baseline,
        candidate,
        lengths,
        offsets_of(lengths),
        scale=combined(_scale(baseline, candidate, rules), _scale(candidate, baseline, rules)).astype(np.float32),
        logits=(baseline["logits"].to_numpy() | candidate["logits"].to_numpy()) > 0,
        prompt_differs=_bools(pc.not_equal(baseline["prompt_token_ids"], candidate["prompt_token_ids"])),
        tokens_differ=mismatch >= 0,
        length_differs=uneven & ~cut_off,
        cut_off=cut_off,
    )


def _first_mismatch(baseline: pa.Array, candidate: pa.Array, shared: Array) -> Array:
    mismatch = np.full(len(shared), -1)
    rows = np.flatnonzero(_bools(pc.not_equal(baseline, candidate)))
    if len(rows):
        one, other = (heads(side.take(rows), shared[rows], np.int32) for side in (baseline, candidate))
        mismatch[rows] = first_in(np.flatnonzero(one != other), offsets_of(shared[rows]))
    return mismatch


def _scale(side: pa.RecordBatch, other: pa.RecordBatch, rules: Rules) -> Array:
    own = side["divisor"].to_numpy()
    known = np.where(np.isnan(own), divisor(other["temperature"].to_numpy(), None), own)
    scale: Array = (rules.control_scale or side["rounding"].to_numpy()) / known
    return scale


def _bools(column: pa.BooleanArray) -> Array:
    values: Array = column.to_numpy(zero_copy_only=False)
    return values
