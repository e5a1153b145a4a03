"""Sorts a journal's steps into rollouts, for the live writer and for the reader of an unfinished trace."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rolltape.traces.columns import Array, list_column, offsets_of
from rolltape.traces.journal import DTYPES, ENDS, STARTS, End, Steps
from rolltape.traces.schema import ROLLOUTS, TOKEN_FIELDS

_NO_END = End.partial(-1)
_TOP_PADDING = {"top_ids": -1, "top_logprobs": -np.inf}
# The columns of a table of runs: a journal's three, then where the run's tokens are.
_KEY, _VERSION, _SIZE, _PART, _FIRST = range(5)


class Assembly:
    """Its methods take rollouts' keys, in ascending order."""

    def __init__(self, parts: Sequence[Steps]) -> None:
        self._starts = {start[0]: start for part in parts for start in part.starts}
        self._prompts = {s[0]: prompt for part in parts for s, prompt in zip(part.starts, part.prompts, strict=True)}
        # A later end corrects an earlier one.
        self._ends = {end.key: end for part in parts for end in part.ends}
        sampled = [part for part in parts if len(part.runs)]
        self._tokens = _equally_wide([part.tokens for part in sampled])
        self._runs = _runs_by_key(sampled)

    @property
    def started(self) -> set[int]:
        return set(self._starts)

    @property
    def ended(self) -> set[int]:
        return self._starts.keys() & self._ends.keys()

    def sizes(self, keys: list[int]) -> Array:
        """Each rollout's prompt and generated tokens."""
        runs, owners = self._runs_of(keys)
        prompts = _lengths([self._prompts[key] for key in keys])
        return prompts + np.bincount(owners, runs[:, _SIZE], len(keys)).astype(np.int64)

    def steps(self, keys: list[int]) -> Steps:
        """These rollouts alone, to begin the next journal with."""
        runs, _ = self._runs_of(keys)
        starts, prompts = [self._starts[key] for key in keys], [self._prompts[key] for key in keys]
        ends = [self._ends[key] for key in keys if key in self._ends]
        return Steps(starts, prompts, ends, runs[:, :_PART].astype(np.int32), self._gather(runs))

    def batch(self, keys: list[int]) -> pa.RecordBatch:
        """A rollout that has no end is partial."""
        ends = [self._ends.get(key, _NO_END) for key in keys]
        runs, owners = self._runs_of(keys)
        before = offsets_of(runs[:, _SIZE])[:-1]
        positions = before - before[np.searchsorted(owners, owners)]
        limits = np.array([end.length for end in ends], np.int64)
        runs[:, _SIZE] = np.minimum(runs[:, _SIZE], limits[owners] - positions)
        delivered = runs[:, _SIZE] > 0
        runs, owners, positions = runs[delivered], owners[delivered], positions[delivered]
        lengths = np.bincount(owners, runs[:, _SIZE], len(keys)).astype(np.int64)
        tokens = self._gather(runs)

        prompts = [self._prompts[key] for key in keys]
        columns = _columns([self._starts[key] for key in keys], STARTS) | _columns(ends, ENDS)
        columns["prompt_token_ids"] = list_column(np.frombuffer(b"".join(prompts), np.int32), _lengths(prompts))
        columns |= _version_spans(owners, positions, runs[:, _VERSION], len(keys))
        columns |= _top_columns(tokens, lengths, columns["top_k"].to_numpy())
        columns |= {f.name: list_column(tokens[f.name], lengths) for f in TOKEN_FIELDS if f.name in tokens}
        arrays = [columns[f.name] if f.name in columns else pa.nulls(len(keys), f.type) for f in ROLLOUTS]
        return pa.RecordBatch.from_arrays(arrays, schema=ROLLOUTS)

    def _runs_of(self, keys: list[int]) -> tuple[Array, Array]:
        """A copy of these rollouts' runs, and each run's place among the keys."""
        runs = self._runs[np.isin(self._runs[:, _KEY], keys)]
        return runs, np.searchsorted(keys, runs[:, _KEY])

    def _gather(self, runs: Array) -> dict[str, Array]:
        """Slice by slice, which copies each token once and needs no index of every token."""
        places = runs[:, _PART].tolist(), runs[:, _FIRST].tolist(), (runs[:, _FIRST] + runs[:, _SIZE]).tolist()
        tokens = {}
        for name, arrays in self._tokens.items():
            views = [array.data for array in arrays]
            joined = b"".join([views[part][first:end] for part, first, end in zip(*places, strict=True)])
            tokens[name] = np.frombuffer(joined, DTYPES[name]).reshape(runs[:, _SIZE].sum(), *arrays[0].shape[1:])
        return tokens


def _runs_by_key(parts: list[Steps]) -> Array:
    """Each rollout's runs stay in the order in which they were sampled."""
    runs = np.empty((sum(len(part.runs) for part in parts), 5), np.int64)
    row = 0
    for number, part in enumerate(parts):
        rows = runs[row : (row := row + len(part.runs))]
        rows[:, :_PART], rows[:, _PART], rows[:, _FIRST] = part.runs, number, offsets_of(part.runs[:, _SIZE])[:-1]
    return runs.take(np.argsort(runs[:, _KEY], kind="stable"), axis=0)


def _equally_wide(parts: list[dict[str, Array]]) -> dict[str, list[Array]]:
    """Each column's arrays, with top-k padded to the widest."""
    parts = parts or [{name: np.empty(0, DTYPES[name]) for name in ("token_ids", "logprobs")}]
    columns = {name: [part[name] for part in parts] for name in parts[0] if name not in _TOP_PADDING}
    if width := max(part["top_ids"].shape[1] if "top_ids" in part else 0 for part in parts):
        columns |= {name: [_padded(part, name, width) for part in parts] for name in _TOP_PADDING}
    return columns


def _padded(tokens: dict[str, Array], name: str, width: int) -> Array:
    top = tokens.get(name, np.empty((len(tokens["token_ids"]), 0), DTYPES[name]))
    missing = width - top.shape[1]
    return np.pad(top, ((0, 0), (0, missing)), constant_values=_TOP_PADDING[name]) if missing else top


def _lengths(prompts: list[bytes]) -> Array:
    return np.array(list(map(len, prompts)), np.int64) // 4


def _columns(records: Sequence[tuple[object, ...]], kind: pa.StructType) -> dict[str, pa.Array]:
    return {field.name: column for field, column in zip(kind, pa.array(records, kind).flatten(), strict=True)}


def _version_spans(owners: Array, positions: Array, versions: Array, rollouts: int) -> dict[str, pa.Array]:
    begins = positions == 0
    begins[1:] |= versions[1:] != versions[:-1]
    spans = np.bincount(owners[begins], minlength=rollouts)
    return {
        "version_starts": list_column(positions[begins].astype(np.int32), spans),
        "versions": list_column(versions[begins].astype(np.int32), spans),
    }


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
