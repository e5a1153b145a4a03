"""The table of rollouts: one row for each id, whether both sides have it or one."""

from typing import Any

import numpy as np
import pyarrow as pa

from rolltape.analysis.metrics.sums import TokenSums
from rolltape.analysis.noise.divergence import Inspection
from rolltape.analysis.pairing.alignment import NO_VERSION, Spans, spans_of
from rolltape.analysis.pairing.ragged import counts_in, masked, reduce_rows, unpack
from rolltape.analysis.pairing.side import Matched
from rolltape.traces.columns import Array

_INT, _FLOAT = pa.int32(), pa.float32()
ROWS = pa.schema(
    {
        "id": pa.string(),
        "tokens": _INT,
        "first_divergence": _INT,
        "mean_abs_diff": _FLOAT,
        "weight_version": _INT,
        "reward": pa.float64(),
        "severity": _FLOAT,
        "finding": pa.string(),
        "divergent_tokens": _INT,
        "max_abs_diff": _FLOAT,
        "mean_delta": _FLOAT,
        "noise": _FLOAT,
        "mean_logprob": _FLOAT,
        "group": pa.string(),
        "temperature": pa.float64(),
        "finish_reason": pa.string(),
        "last_weight_version": _INT,
        "prompt_differs": pa.bool_(),
        **dict.fromkeys(["token_mismatch", "non_finite", "edge_flips", "unknown"], _INT),
        **dict.fromkeys(["prompt_tokens", "baseline_tokens", "candidate_tokens"], _INT),
        **dict.fromkeys(["cached_tokens", "candidate_cached_tokens"], _INT),
        **dict.fromkeys(["baseline_chunk", "baseline_row", "candidate_chunk", "candidate_row"], _INT),
    }
)


def lone_rows(matched: Matched, finding: str | None) -> pa.RecordBatch:
    """Rollouts that one side has. Without a finding, they are those of a trace that is listed alone."""
    side = matched.candidate if matched.baseline is None else matched.baseline
    assert side is not None
    lengths = side["tokens"].to_numpy()
    columns = _described(matched, side, spans_of(side, lengths))
    return _batch(columns | {"tokens": 0 * lengths if finding else lengths, "finding": [finding] * len(side)})


def paired_rows(seen: Inspection, spans: Spans, sums: TokenSums, largest: Array) -> pa.RecordBatch:
    aligned = seen.deltas.aligned
    columns = _described(Matched(*aligned.sides), aligned.baseline, spans)
    if columns["reward"].null_count:
        columns["reward"] = columns["reward"].fill_null(aligned.candidate["reward"])

    tokens, unscored = np.maximum(sums.tokens, 1), sums.tokens == 0
    present = np.stack([located.counts > 0 for located in seen.findings.values()])
    columns |= {
        "tokens": sums.compared,
        "first_divergence": masked(seen.first_divergence, seen.first_divergence < 0),
        "divergent_tokens": counts_in(seen.divergences.tokens, aligned.offsets),
        # Below 1, noise breaks the ties between rollouts that have no token near the floor.
        "severity": np.maximum(seen.divergences.severity, sums.height / tokens / 2),
        "finding": pa.array(list(seen.findings)).take(masked(present.argmax(axis=0), present.sum(axis=0) == 0)),
        "mean_abs_diff": masked(sums.size / tokens, unscored),
        "max_abs_diff": masked(largest, unscored),
        "mean_delta": masked(sums.delta / tokens, unscored),
        "noise": masked(sums.height / tokens, unscored),
        "prompt_differs": aligned.prompt_differs,
        "token_mismatch": masked(aligned.lengths, ~aligned.tokens_differ),
        "non_finite": seen.findings["non-finite"].counts,
        "edge_flips": seen.findings["edge-flip"].counts,
        "unknown": seen.findings["unknown-logprobs"].counts,
    }
    return _batch(columns)


def numbered(batches: list[pa.RecordBatch]) -> pa.Table:
    table = pa.Table.from_batches(batches, ROWS)
    return table.append_column("row", pa.array(np.arange(len(table), dtype=np.int32)))


def _described(matched: Matched, side: pa.RecordBatch, spans: Spans) -> dict[str, Any]:
    columns = {name: side[name] for name in ("id", "group", "reward", "finish_reason", "prompt_tokens")}
    temperature = side["temperature"].to_numpy()
    columns |= {"temperature": masked(temperature, np.isnan(temperature)), "mean_logprob": _mean_logprobs(side)}
    for name, span in [("weight_version", spans.firsts[:-1]), ("last_weight_version", spans.firsts[1:] - 1)]:
        columns[name] = masked(spans.versions[span], spans.versions[span] == NO_VERSION)
    for name, batch in [("baseline", matched.baseline), ("candidate", matched.candidate)]:
        if batch is not None:
            columns |= {f"{name}_{column}": batch[column] for column in ("tokens", "chunk", "row", "cached_tokens")}
    columns["cached_tokens"] = columns.pop("baseline_cached_tokens", pa.nulls(len(side), _INT))
    return columns


def _mean_logprobs(side: pa.RecordBatch) -> pa.Array:
    logprobs, offsets = unpack(side["logprobs"], np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        sums, counts = reduce_rows(np.add, logprobs, offsets), np.diff(offsets)
        if not np.isfinite(sums).all():
            finite = np.isfinite(logprobs)
            sums = reduce_rows(np.add, np.where(finite, logprobs, 0), offsets)
            counts = counts - counts_in(np.flatnonzero(~finite), offsets)
    return masked(sums / np.maximum(counts, 1), counts == 0)


def _batch(columns: dict[str, Any]) -> pa.RecordBatch:
    count = len(columns["id"])
    arrays = [columns[field.name] if field.name in columns else pa.nulls(count, field.type) for field in ROWS]
    return pa.RecordBatch.from_arrays(arrays, schema=ROWS)
