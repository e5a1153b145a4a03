"""Rollouts in flight, kept a second's worth of steps at a time.

A live writer appends each second's steps to a journal, and moves rollouts to a segment in
bulk once they have ended. A reader assembles what is left in a journal with the same code.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from rolltape.traces.columns import Array, flat_values, list_column, offsets_of, ranges
from rolltape.traces.schema import END_FIELDS, PARTIAL, ROLLOUTS, START_FIELDS, TOKEN_FIELDS, TOP_FIELDS

# A key numbers a writer's rollouts. An end's length cuts off tokens that were sampled but never delivered.
STARTS = pa.struct([("key", pa.int32()), *START_FIELDS])
ENDS = pa.struct([("key", pa.int32()), ("length", pa.int32()), *END_FIELDS])
_PER_TOKEN = [pa.field("keys", pa.list_(pa.int32())), pa.field("versions", pa.list_(pa.int32())), *TOKEN_FIELDS]
# One row a frame. `stored` counts the rollouts that were in segments when this journal began.
JOURNAL = pa.schema(
    [
        ("stored", pa.int64()),
        ("starts", pa.list_(STARTS)),
        ("ends", pa.list_(ENDS)),
        *_PER_TOKEN,
        *TOP_FIELDS,
    ]
)
_BOOKKEEPING = ("keys", "versions")
_TOP_PADDING = {"top_ids": np.int32(-1), "top_logprobs": np.float32(-np.inf)}


def join_tokens(parts: Sequence[dict[str, Array]]) -> dict[str, Array]:
    """Concatenates per-token arrays, padding top-k to the widest."""
    parts = [part for part in parts if len(part["keys"])] or parts[:1]
    names = [name for name in parts[0] if name not in _TOP_PADDING]
    joined = {name: np.concatenate([part[name] for part in parts]) for name in names}
    tops = [part["top_ids"].shape[1] if "top_ids" in part else 0 for part in parts]
    if width := max(tops):
        offsets = offsets_of(np.array([len(part["keys"]) for part in parts]))
        for name, padding in _TOP_PADDING.items():
            joined[name] = np.full((offsets[-1], width), padding)
            for part, top, start, end in zip(parts, tops, offsets, offsets[1:], strict=False):
                if top:
                    joined[name][start:end, :top] = part[name]
    return joined


@dataclass(frozen=True)
class Steps:
    starts: pa.StructArray
    ends: pa.StructArray
    tokens: dict[str, Array]  # by journal column: [tokens], or [tokens, width] for top-k

    @classmethod
    def empty(cls) -> Self:
        dtypes = {"keys": np.int32, "versions": np.int32, "token_ids": np.int32, "logprobs": np.float32}
        return cls(pa.array([], STARTS), pa.array([], ENDS), {name: np.empty(0, kind) for name, kind in dtypes.items()})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        starts = pa.concat_arrays([part.starts for part in parts])
        ends = pa.concat_arrays([part.ends for part in parts])
        return cls(starts, ends, join_tokens([part.tokens for part in parts]))

    @classmethod
    def from_batch(cls, batch: pa.RecordBatch) -> Self:
        present = [column.name for column in [*_PER_TOKEN, *TOP_FIELDS] if not batch[column.name].null_count]
        tokens = {name: flat_values(batch[name]) for name in present}
        for name in tokens.keys() & _TOP_PADDING.keys():
            tokens[name] = tokens[name].reshape(len(tokens["keys"]), -1)
        return cls(batch["starts"].flatten(), batch["ends"].flatten(), tokens)

    def to_batch(self, stored: int) -> pa.RecordBatch:
        values = {name: pa.array(array.ravel()) for name, array in self.tokens.items() if array.size or array.ndim == 1}
        values |= {"starts": self.starts, "ends": self.ends}
        whole = {size: pa.array(np.array([0, size], np.int32)) for size in set(map(len, values.values()))}
        columns = {name: pa.ListArray.from_arrays(whole[len(flat)], flat) for name, flat in values.items()}
        return _batch(columns | {"stored": pa.array([stored], pa.int64())}, JOURNAL, 1)

    @property
    def size(self) -> int:
        """Prompt and generated tokens: a measure of memory."""
        return len(self.tokens["keys"]) + len(self.starts.field("prompt_token_ids").values)

    @property
    def ended(self) -> Array:
        return _keys(self.ends)

    def without(self, keys: Array) -> Self:
        starts, ends = (_take(rows, np.flatnonzero(~np.isin(_keys(rows), keys))) for rows in (self.starts, self.ends))
        # Tokens whose rollout never started, or is already stored, go too.
        rows = np.flatnonzero(np.isin(self.tokens["keys"], _keys(starts)))
        return type(self)(starts, ends, {name: array.take(rows, axis=0) for name, array in self.tokens.items()})

    def assemble(self, only: Array | None = None) -> pa.RecordBatch:
        """Sorts the tokens into rollouts, all or `only` those with these keys. One that has no end is partial."""
        started = _keys(self.starts)
        rows = np.argsort(started)
        starts = _columns(_take(self.starts, rows if only is None else rows[np.isin(started[rows], only)]))
        keys = starts["key"].to_numpy()
        # A later end corrects an earlier one.
        last_ends = {key: row for row, key in enumerate(self.ended.tolist())}
        ends = _columns(self.ends.take(pa.array([last_ends.get(key) for key in keys.tolist()], pa.int64())))
        order, lengths = self._rollout_order(keys, ends["length"].fill_null(2**31 - 1).to_numpy())
        tokens = {name: array.take(order, axis=0) for name, array in self.tokens.items() if name not in _BOOKKEEPING}

        columns = starts | ends | {"finish_reason": ends["finish_reason"].fill_null(PARTIAL)}
        columns |= _version_spans(self.tokens["versions"], order, lengths)
        columns |= _top_columns(tokens, lengths, starts["top_k"].to_numpy())
        columns |= {f.name: list_column(tokens[f.name], lengths) for f in TOKEN_FIELDS if f.name in tokens}
        return _batch(columns, ROLLOUTS, len(keys))

    def _rollout_order(self, keys: Array, limits: Array) -> tuple[Array, Array]:
        """The token rows of these rollouts, one rollout after another, and the length of each."""
        token_keys = self.tokens["keys"]
        # A frame mostly holds each rollout's tokens in one run, and runs are far fewer than tokens.
        edges = np.flatnonzero(np.concatenate([[True], token_keys[1:] != token_keys[:-1], [len(token_keys) > 0]]))
        runs = np.argsort(token_keys[edges[:-1]], kind="stable")
        runs = runs[np.isin(token_keys[edges[runs]], keys)]
        firsts, sizes = edges[runs], np.diff(edges)[runs]
        owners, before = np.searchsorted(keys, token_keys[firsts]), offsets_of(sizes)[:-1]
        positions = before - before[np.searchsorted(owners, owners)]
        sizes = np.clip(limits[owners] - positions, 0, sizes)
        return ranges(firsts, sizes), np.bincount(owners, sizes, len(keys)).astype(np.int64)


def _version_spans(versions: Array, order: Array, lengths: Array) -> dict[str, pa.Array]:
    offsets = offsets_of(lengths)
    begins = offsets[:-1][lengths > 0]
    if len(versions) and versions.min() < versions.max():
        ordered = versions.take(order)
        begins = np.union1d(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1, begins)
    spans = np.diff(np.searchsorted(begins, offsets))
    starts = (begins - np.repeat(offsets[:-1], spans)).astype(np.int32)
    return {"version_starts": list_column(starts, spans), "versions": list_column(versions[order[begins]], spans)}


def _top_columns(tokens: dict[str, Array], lengths: Array, top_k: Array) -> dict[str, pa.Array]:
    """Cuts each token's top-k, which is as wide as its step's widest, to its own rollout's."""
    width = tokens["top_ids"].shape[1] if "top_ids" in tokens else 0
    top_k = np.minimum(top_k, width).astype(np.int32)
    columns = {"top_k": pa.array(top_k)}
    if width:
        wanted = slice(None) if (top_k == width).all() else np.arange(width) < np.repeat(top_k, lengths)[:, None]
        for name in _TOP_PADDING:
            columns[name] = list_column(tokens[name][wanted].ravel(), lengths * top_k, absent=top_k == 0)
    return columns


def _take(records: pa.StructArray, rows: Array) -> pa.StructArray:
    """In slices, since the rows are mostly consecutive, and Arrow would take prompts token by token."""
    slices = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return pa.concat_arrays([records.slice(run[0] if len(run) else 0, len(run)) for run in slices])


def _keys(rows: pa.StructArray) -> Array:
    keys: Array = rows.field("key").to_numpy()
    return keys


def _columns(rows: pa.StructArray) -> dict[str, pa.Array]:
    return {field.name: column for field, column in zip(rows.type, rows.flatten(), strict=True)}


def _batch(columns: dict[str, pa.Array], schema: pa.Schema, rows: int) -> pa.RecordBatch:
    arrays = [columns[field.name] if field.name in columns else pa.nulls(rows, field.type) for field in schema]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)
