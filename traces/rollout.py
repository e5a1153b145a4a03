"""One rollout as a Python object. Code that handles millions of tokens works on the batches instead."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from rolltape.traces.columns import Array, flat_values, lengths_of, list_column, lists_of, offsets_of, unknown_of
from rolltape.traces.errors import RolltapeError
from rolltape.traces.format.schema import ROLLOUTS, TOKEN_FIELDS, TOP_FIELDS

_ARRAY_FIELDS = [column for column in ROLLOUTS if pa.types.is_list(column.type)]
_PLAIN_NAMES = [
    "id",
    "request_id",
    "group",
    "time",
    "cache_salt",
    "cached_tokens",
    "unreplayable",
    "reward",
    "finish_reason",
]


@dataclass(eq=False)
class Rollout:
    id: str
    prompt_token_ids: Array  # [prompt]
    token_ids: Array  # [tokens]
    logprobs: Array  # [tokens]
    unknown: Array | None = None  # [tokens]; True where the logprob is unknown, which is not the same as NaN
    ranks: Array | None = None  # [tokens]; 1 is the likeliest token
    picked_ids: Array | None = None  # [tokens]; what a forced engine would have sampled
    entropies: Array | None = None  # [tokens]
    top_ids: Array | None = None  # [tokens, top_k]
    top_logprobs: Array | None = None  # [tokens, top_k]
    version_starts: Array | None = None  # [spans]
    versions: Array | None = None  # [spans]
    preempted_at: Array | None = None  # positions before which the engine recomputed this rollout's KV
    sampling: dict[str, Any] = field(default_factory=dict)
    lora: dict[str, Any] | None = None
    request_id: str | None = None
    group: str | None = None
    time: float | None = None
    cache_salt: str | None = None
    cached_tokens: int | None = None
    unreplayable: str | None = None
    reward: float | None = None
    finish_reason: str | None = None

    @property
    def top_k(self) -> int:
        return 0 if self.top_ids is None else int(np.shape(self.top_ids)[1])

    def spans(self) -> dict[int, tuple[int, int]]:
        """The positions [start, end) that each weight version sampled. An unknown version counts as 0."""
        if self.versions is None or self.version_starts is None or not len(self.versions):
            return {0: (0, len(self.token_ids))}
        edges = pairwise([*np.asarray(self.version_starts).tolist(), len(self.token_ids)])
        return dict(zip(np.asarray(self.versions).tolist(), edges, strict=True))

    def set_version(self, version: int | None) -> None:
        """Notes that one weight version sampled every token, if that is known."""
        if version is not None:
            self.version_starts, self.versions = np.array([[0], [version]], np.int32)

    def token_versions(self) -> Array | None:
        """The weight version of each generated token."""
        if self.versions is None or self.version_starts is None:
            return None
        return np.repeat(self.versions, np.diff(self.version_starts, append=len(self.token_ids)))


def to_batch(rollouts: Sequence[Rollout]) -> pa.RecordBatch:
    columns: dict[str, Any] = {name: [getattr(rollout, name) for rollout in rollouts] for name in _PLAIN_NAMES}
    columns["top_k"] = [rollout.top_k for rollout in rollouts]
    columns["lora"] = [json.dumps(rollout.lora) if rollout.lora else None for rollout in rollouts]
    columns["seed"] = [rollout.sampling.get("seed") for rollout in rollouts]
    columns["sampling"] = [sampling_text(rollout.sampling) for rollout in rollouts]
    for column in _ARRAY_FIELDS:
        columns[column.name] = _array_column(rollouts, column)

    batch = pa.RecordBatch.from_pydict(columns, ROLLOUTS)
    if problem := inconsistency(batch):
        raise RolltapeError(f"cannot store these rollouts: {problem}.")
    return batch


def _array_column(rollouts: Sequence[Rollout], column: pa.Field) -> pa.ListArray:
    dtype = np.float32 if pa.types.is_floating(column.type.value_type) else np.int32
    given = [getattr(rollout, column.name) for rollout in rollouts]
    if all(part is None for part in given):
        return pa.nulls(len(given), column.type)

    empty = np.empty(0, dtype)
    parts = [empty if part is None else np.asarray(part, dtype).ravel() for part in given]
    unknown = None
    if column.name == "logprobs" and any(rollout.unknown is not None for rollout in rollouts):
        masks = [np.zeros(len(r.logprobs), bool) if r.unknown is None else r.unknown for r in rollouts]
        unknown = np.concatenate(masks).astype(bool)

    values = pa.array(np.concatenate([empty, *parts]), mask=unknown)
    absent = np.array([part is None for part in given], bool)
    return list_column(values, np.array([len(part) for part in parts], np.int64), absent)


def from_batch(batch: pa.RecordBatch) -> Iterator[Rollout]:
    """Yields a batch's rollouts; their arrays are read-only views of it."""
    columns = {name: batch[name].to_pylist() for name in [*_PLAIN_NAMES, "sampling", "seed", "lora", "top_k"]}
    columns |= {column.name: lists_of(batch[column.name]) for column in _ARRAY_FIELDS}
    columns["unknown"] = unknown_of(batch["logprobs"])

    for row in zip(*columns.values(), strict=True):
        values = dict(zip(columns, row, strict=True))
        seed, top_k = values.pop("seed"), values.pop("top_k")
        values["sampling"] = sampling_of(values["sampling"], seed)
        values["lora"] = values["lora"] and json.loads(values["lora"])
        for column in TOP_FIELDS:
            values[column.name] = values[column.name].reshape(-1, top_k) if top_k else None
        yield Rollout(**values)


def sampling_text(sampling: dict[str, Any]) -> str:
    """The seed has its own column so that a trace holds few distinct sampling strings."""
    return json.dumps({name: value for name, value in sampling.items() if name != "seed"})


def sampling_of(text: str | None, seed: int | None) -> dict[str, Any]:
    values: dict[str, Any] = json.loads(text or "{}")
    return values if seed is None else values | {"seed": seed}


def is_json_object(text: str | None) -> bool:
    try:
        return isinstance(json.loads(text or ""), dict)
    except (ValueError, RecursionError):
        return False


def inconsistency(batch: pa.RecordBatch) -> str | None:
    """Says which rule of the format a batch breaks, if any."""
    for name in ("id", "top_k", "prompt_token_ids", "token_ids", "logprobs"):
        if batch[name].null_count:
            return f"`{name}` is missing"
    for name in ("sampling", "lora"):
        if not all(map(is_json_object, batch[name].unique().drop_null().to_pylist())):
            return f"`{name}` is not a JSON object"

    tokens = lengths_of(batch["token_ids"]).astype(np.int64)
    expected = {column.name: tokens * batch["top_k"].to_numpy() for column in TOP_FIELDS}
    expected["versions"] = lengths_of(batch["version_starts"])
    for column in TOKEN_FIELDS:
        expected[column.name] = tokens * batch[column.name].is_valid().to_numpy(zero_copy_only=False)

    for name, lengths in expected.items():
        wrong = np.flatnonzero(lengths_of(batch[name]) != lengths)
        if len(wrong):
            return f"`{name}` of rollout {batch['id'][wrong[0]]} does not have {lengths[wrong[0]]} entries"
    return None if _spans_rise_from_zero(batch["version_starts"], tokens) else "`version_starts` does not rise from 0"


def _spans_rise_from_zero(column: pa.ListArray, tokens: Array) -> bool:
    spans, starts = lengths_of(column), flat_values(column)
    is_first = np.isin(np.arange(len(starts)), offsets_of(spans))
    rising = np.where(is_first, starts == 0, np.diff(starts, prepend=0) > 0)
    return bool((rising & (starts <= np.repeat(tokens, spans))).all())


def turns(generated: Array) -> list[slice]:
    """Trainers keep a whole episode as one masked sequence, where the engine saw one request for each turn.

    A turn is a run of generated tokens. All that comes before it is its prompt.
    """
    padded = np.zeros(len(generated) + 2, bool)
    padded[1:-1] = generated
    edges = (padded[1:] != padded[:-1]).nonzero()[0].tolist()
    return list(map(slice, edges[0::2], edges[1::2]))
