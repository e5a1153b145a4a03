"""Rollouts in flight, kept a second's worth of steps at a time.

A live writer appends each second's steps to a journal, and moves rollouts to a segment in bulk once they have ended.
A journal is plain JSON and bytes, because Arrow's code is slow when it runs once a second on cold caches.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import pyarrow as pa

from rolltape.traces.columns import Array, flat_values, list_column, lists_of, offsets_of
from rolltape.traces.errors import DamagedTraceError
from rolltape.traces.format.frames import MAX_FRAME_BYTES, FrameReader
from rolltape.traces.format.schema import END_FIELDS, PARTIAL, ROLLOUTS, START_FIELDS, TOKEN_FIELDS, TOP_FIELDS
from rolltape.traces.storage.layout import FORMAT_1_JOURNAL_FILE

_STARTS = pa.struct([("key", pa.int32()), *START_FIELDS[:-1]])
_ENDS = pa.struct([("key", pa.int32()), ("length", pa.int32()), *END_FIELDS])
_FORMAT_1 = pa.schema(
    [
        ("stored", pa.int64()),
        ("starts", pa.list_(pa.struct([*_STARTS, START_FIELDS[-1]]))),
        ("ends", pa.list_(_ENDS)),
        ("keys", pa.list_(pa.int32())),
        ("versions", pa.list_(pa.int32())),
        *TOKEN_FIELDS,
        *TOP_FIELDS,
    ]
)

_INT32 = np.dtype("<i4")
_DTYPES = {
    column.name: np.dtype("<f4") if column.type.value_type == pa.float32() else _INT32
    for column in [*TOKEN_FIELDS, *TOP_FIELDS]
}
_TOP_PADDING = {"top_ids": -1, "top_logprobs": -np.inf}
# The columns of a table of runs: a journal's three, then the two by which an Assembly finds the run's tokens.
_KEY, _VERSION, _SIZE, _PART, _FIRST = range(5)

_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    RecursionError,
    msgspec.ValidationError,
    pa.ArrowException,
)


class Start(NamedTuple):
    """A key, which numbers a writer's rollouts, and the columns of START_FIELDS but for the prompt."""

    key: int
    id: str | None
    request_id: str | None = None
    group: str | None = None
    time: float | None = None
    sampling: str | None = None
    seed: int | None = None
    lora: str | None = None
    cache_salt: str | None = None
    cached_tokens: int | None = None
    unreplayable: str | None = None
    reward: float | None = None
    top_k: int | None = 0


class End(NamedTuple):
    key: int
    length: int  # cuts off tokens that were sampled but never delivered
    finish_reason: str
    preempted_at: list[int] | None

    @classmethod
    def partial(cls, key: int, preempted_at: list[int] | None = None) -> Self:
        """Keeps every token that was recorded."""
        return cls(key, 2**31 - 1, PARTIAL, preempted_at)


class _Header(msgspec.Struct):
    """A frame's line of JSON, which says what arrays follow it."""

    stored: int
    starts: list[Any]  # Arrow checks their values
    ends: list[End]
    prompts: list[int | None]  # each one's length; None where it is the one before
    runs: int
    tokens: dict[str, Sequence[int]]  # each column's shape


def _split(frame: bytes) -> tuple[_Header, int]:
    """The header, and where the arrays begin."""
    offset = frame.index(b"\n") + 1
    # Python's own parser takes a reward of NaN or infinity.
    return msgspec.convert(json.loads(frame[:offset]), _Header), offset


@dataclass(frozen=True)
class Steps:
    starts: list[Start]
    prompts: list[bytes]  # int32, one for each start; a group's rollouts share one object
    ends: list[End]
    # [runs, 3]: the key, the weight version and the number of some consecutive tokens
    runs: Array = field(default_factory=lambda: np.empty((0, 3), np.int32))
    # By column of a rollout: [tokens], or [tokens, width] for top-k.
    tokens: dict[str, Array] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """Prompt and generated tokens."""
        return len(self.tokens.get("token_ids", ())) + sum(map(len, self.prompts)) // 4

    def encode(self, stored: int) -> bytes:
        """`stored` counts the rollouts that were in segments when this journal began."""
        prompts = [None if prompt == last else prompt for last, prompt in pairwise([None, *self.prompts])]
        header = _Header(
            stored,
            starts=list(map(_with_exact_reward, self.starts)),
            ends=self.ends,
            prompts=[None if prompt is None else len(prompt) // 4 for prompt in prompts],
            runs=len(self.runs),
            tokens={name: array.shape for name, array in self.tokens.items()},
        )
        arrays = (array.data for array in [self.runs, *self.tokens.values()])
        return b"".join([msgspec.json.encode(header), b"\n", *filter(None, prompts), *arrays])

    @classmethod
    def decode(cls, frame: bytes) -> tuple[Self, int]:
        """The steps and `stored`."""
        header, offset = _split(frame)

        def read(*shape: int, dtype: np.dtype[Any] = _INT32) -> Array:
            nonlocal offset
            array = np.frombuffer(frame, dtype, math.prod(shape), offset).reshape(shape)
            offset += array.nbytes
            return array

        prompts: list[bytes] = []
        for length in header.prompts:
            prompts.append(prompts[-1] if length is None else read(length).tobytes())
        runs = read(header.runs, 3)
        # A column of a later release has four bytes a value too.
        arrays = {name: read(*shape, dtype=_DTYPES.get(name, _INT32)) for name, shape in header.tokens.items()}
        tokens = {name: array for name, array in arrays.items() if name in _DTYPES}

        sizes = runs[:, _SIZE]
        if (sizes < 0).any() or any(len(array) != sizes.sum() for array in tokens.values()):
            raise ValueError("the runs do not add up to the tokens")
        return cls(list(map(Start._make, header.starts)), prompts, header.ends, runs, tokens), header.stored


def _with_exact_reward(start: Start) -> Start:
    """msgspec would turn NaN and infinity into null."""
    if start.reward is None:
        return start
    return start._replace(reward=msgspec.Raw(json.dumps(start.reward)))  # type: ignore[arg-type]


def runs_of(keys: Array, versions: Array | int) -> Array:
    """From each token's key, and its weight version or the one that all share."""
    begins = np.ones(len(keys) + 1, bool)
    np.not_equal(keys[1:], keys[:-1], out=begins[1:-1])
    if not isinstance(versions, int):
        begins[1:-1] |= versions[1:] != versions[:-1]

    edges = begins.nonzero()[0]
    firsts = edges[:-1]
    runs = np.empty((len(firsts), 3), np.int32)
    runs[:, _KEY] = keys[firsts]
    runs[:, _VERSION] = versions if isinstance(versions, int) else versions[firsts]
    runs[:, _SIZE] = edges[1:] - firsts
    return runs


def read_journal(journal: FrameReader) -> tuple[pa.RecordBatch, int]:
    """Its rollouts, and how many were in segments when it began."""
    try:
        if journal.name.endswith(FORMAT_1_JOURNAL_FILE):
            decoded = list(map(_decode_format_1, journal.batches(_FORMAT_1)))
        else:
            decoded = list(map(Steps.decode, journal.contents()))
        if not decoded:
            raise DamagedTraceError(journal.name, "is cut short")

        parts, stored = zip(*decoded, strict=True)
        assembly = Assembly(parts)
        keys = sorted(assembly.started)
        # A shared prompt is stored once, so a small file can ask for any amount of memory.
        if 4 * assembly.sizes(keys).sum() > MAX_FRAME_BYTES:
            raise DamagedTraceError(journal.name, "holds more than 2 GiB of tokens")
        return assembly.batch(keys), stored[0]
    except _MALFORMED as error:
        raise DamagedTraceError(journal.name, "holds invalid steps") from error


def has_unknown_columns(journal: FrameReader) -> bool:
    """Whether a later release wrote this journal, with more for each token than `read_journal` returns."""
    with suppress(DamagedTraceError, *_MALFORMED):
        headers = (header for header, _ in map(_split, journal.contents()))
        return any(header.tokens.keys() - _DTYPES.keys() for header in headers)
    return False


def _decode_format_1(batch: pa.RecordBatch) -> tuple[Steps, int]:
    keys = flat_values(batch["keys"])
    tokens = {name: flat_values(batch[name]) for name in _DTYPES if len(keys) and not batch[name].null_count}
    for name in tokens.keys() & _TOP_PADDING.keys():
        tokens[name] = tokens[name].reshape(len(keys), -1)

    *columns, prompts = batch["starts"].flatten().flatten()
    steps = Steps(
        list(map(Start, *(column.to_pylist() for column in columns))),
        [prompt.tobytes() for prompt in lists_of(prompts)],
        [End(**end) for end in batch["ends"].flatten().to_pylist()],
        runs_of(keys, flat_values(batch["versions"])),
        tokens,
    )
    return steps, batch["stored"][0].as_py()


class Assembly:
    """Sorts steps into rollouts, for the live writer and for the reader of an unfinished trace.

    Its methods take rollouts' keys, in ascending order.
    """

    def __init__(self, parts: Sequence[Steps]) -> None:
        self._starts: dict[int, Start] = {}
        self._prompts: dict[int, bytes] = {}
        for part in parts:
            for start, prompt in zip(part.starts, part.prompts, strict=True):
                self._starts[start.key] = start
                self._prompts[start.key] = prompt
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
        return Steps(
            [self._starts[key] for key in keys],
            [self._prompts[key] for key in keys],
            [self._ends[key] for key in keys if key in self._ends],
            runs[:, :_PART].astype(np.int32),
            self._gather(runs),
        )

    def batch(self, keys: list[int]) -> pa.RecordBatch:
        """A rollout that has no end is partial."""
        ends = [self._ends.get(key) or End.partial(key) for key in keys]
        runs, owners = self._runs_of(keys)

        # Each run's position in its rollout, and then only the tokens that were delivered.
        before = offsets_of(runs[:, _SIZE])[:-1]
        positions = before - before[np.searchsorted(owners, owners)]
        limits = np.array([end.length for end in ends], np.int64)
        runs[:, _SIZE] = np.minimum(runs[:, _SIZE], limits[owners] - positions)
        delivered = runs[:, _SIZE] > 0
        runs, owners, positions = runs[delivered], owners[delivered], positions[delivered]

        lengths = np.bincount(owners, runs[:, _SIZE], len(keys)).astype(np.int64)
        tokens = self._gather(runs)
        prompts = [self._prompts[key] for key in keys]

        columns = _columns([self._starts[key] for key in keys], _STARTS) | _columns(ends, _ENDS)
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
            tokens[name] = np.frombuffer(joined, _DTYPES[name]).reshape(runs[:, _SIZE].sum(), *arrays[0].shape[1:])
        return tokens


def _runs_by_key(parts: list[Steps]) -> Array:
    """Each rollout's runs stay in the order in which they were sampled."""
    edges = offsets_of(np.array([len(part.runs) for part in parts], np.int64))
    runs = np.empty((edges[-1], 5), np.int64)
    for number, part in enumerate(parts):
        rows = runs[edges[number] : edges[number + 1]]
        rows[:, :_PART] = part.runs
        rows[:, _PART] = number
        rows[:, _FIRST] = offsets_of(part.runs[:, _SIZE])[:-1]
    return runs.take(np.argsort(runs[:, _KEY], kind="stable"), axis=0)


def _equally_wide(parts: list[dict[str, Array]]) -> dict[str, list[Array]]:
    """Each column's arrays, with top-k padded to the widest."""
    parts = parts or [{name: np.empty(0, _DTYPES[name]) for name in ("token_ids", "logprobs")}]
    columns = {name: [part[name] for part in parts] for name in parts[0] if name not in _TOP_PADDING}
    if width := max(part["top_ids"].shape[1] if "top_ids" in part else 0 for part in parts):
        columns |= {name: [_padded(part, name, width) for part in parts] for name in _TOP_PADDING}
    return columns


def _padded(tokens: dict[str, Array], name: str, width: int) -> Array:
    top = tokens.get(name, np.empty((len(tokens["token_ids"]), 0), _DTYPES[name]))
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
