"""What the engine's thread hands to the writing process: plain records, sorted in bulk.

The engine's thread reaches our code with cold caches, where each call costs several times what it does in a loop.
So it only copies bytes, and all that can wait is done here.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from math import ceil
from operator import attrgetter, floordiv, itemgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple, replace

from rolltape.traces.columns import Array
from rolltape.traces.engine import Engine, Event
from rolltape.traces.format.journal import STARTS, End, Steps, runs_of
from rolltape.traces.writer import BATCH_TOKENS, LiveWriter

_read_start = attrgetter(*(field.name for field in STARTS))
# How many handles that are not in flight are remembered as such, at least.
_SPARE_HANDLES = 1024


class OpenRollout(msgspec.Struct, gc=False):
    """A rollout between its arrival and its end. It goes on the tape when the engine begins to work on it."""

    handle: Hashable  # the engine's name for it, which may be used again after its end
    key: int
    request_id: str | None
    group: str | None
    time: float
    sampling: str
    seed: int | None
    top_k: int
    prompt: bytes  # int32
    params: Any = None  # what the worker samples with, if the client's ask for fewer logprobs than the recording needs
    lora: str | None = None
    cache_salt: str | None = None
    unreplayable: str | None = None
    id: str | None = None  # None: numbered by writer and key
    cached_tokens: int | None = None
    reward: float | None = None
    started: bool = False
    finish_reason: str | None = None  # overrides the engine's
    preempted_at: list[int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Without `params`, for which the writing process would import vLLM."""
        return OpenRollout, astuple(replace(self, params=None))


# A row per token: whose it is, the weight version, ids and logprobs as [rows, 1 + top_k] with the sampled token
# first, and ranks. Each array is its bytes and its dtype, which differs between model runners.
# A row whose handle is not in flight is left out.
_Dtype = np.dtype[Any]
StepOutput = tuple[Sequence[Hashable], int, bytes, _Dtype, bytes, _Dtype, bytes | None, _Dtype | None]
QueueItem = OpenRollout | StepOutput | End | Event


class StepBatch:
    """Takes the records in the order in which they happened."""

    def __init__(self) -> None:
        self._keys = defaultdict[Hashable, str](partial(_as_text, -1))
        self._handles: dict[int, Hashable] = {}
        self._last_rows: Sequence[Hashable] | None = None
        self._last_keys = ""
        self.events: list[Event] = []
        self.clear()

    def clear(self) -> None:
        self.starts: list[OpenRollout] = []
        self.ends: list[End] = []
        self._steps: list[StepOutput] = []
        self._row_keys: list[str] = []
        if len(self._keys) > 2 * len(self._handles) + _SPARE_HANDLES:
            for handle in self._keys.keys() - self._handles.values():
                del self._keys[handle]

    def __bool__(self) -> bool:
        return bool(self.starts or self._steps or self.ends)

    def add(self, record: QueueItem) -> None:
        if isinstance(record, End):
            self.ends.append(record)
            if record.key in self._handles:
                self._keys.pop(self._handles.pop(record.key), None)
                self._last_rows = None
        elif isinstance(record, tuple):
            if record[0] is not self._last_rows:
                self._last_rows = record[0]
                # Twice as quick as a loop, and text joins faster than bytes.
                self._last_keys = "".join(itemgetter(*record[0])(self._keys))
            self._steps.append(record)
            self._row_keys.append(self._last_keys)
        elif isinstance(record, OpenRollout):
            # Upwards, so that it stays after a cache reset that came just before it.
            record.time = ceil(record.time * 1000) / 1000
            self.starts.append(record)
            self._keys[record.handle] = _as_text(record.key)
            self._handles[record.key] = record.handle
            self._last_rows = None
        else:
            self.events.append(record)

    def to_steps(self, writer: int, forced: bool) -> Steps:
        """In a `forced` replay, a step's last column holds the engine's own pick and the entropy."""
        for flight in self.starts:
            flight.id = flight.id or f"{writer}-{flight.key}"
        starts, prompts = list(map(_read_start, self.starts)), [flight.prompt for flight in self.starts]
        if not self._steps:
            return Steps(starts, prompts, self.ends[:])
        return Steps(starts, prompts, self.ends[:], *self._runs_and_tokens(forced))

    def _runs_and_tokens(self, forced: bool) -> tuple[Array, dict[str, Array]]:
        rows, versions, ids, id_types, logprobs, logprob_types, ranks, rank_types = zip(*self._steps, strict=True)
        counts = list(map(len, rows))
        all_ids = _stack(ids, id_types, counts, np.int32(-1))
        all_logprobs = _stack(logprobs, logprob_types, counts, np.float32(-np.inf))
        keys = np.frombuffer("".join(self._row_keys).encode("latin-1"), np.int32)
        tokens = {"token_ids": all_ids[:, 0], "logprobs": all_logprobs[:, 0]}
        top = slice(1, -1 if forced else None)
        if all_ids[:, top].size:
            tokens |= {"top_ids": all_ids[:, top], "top_logprobs": all_logprobs[:, top]}
        if forced:
            tokens |= {"picked_ids": all_ids[:, -1], "entropies": all_logprobs[:, -1]}
        if ranks[0] is not None:
            tokens["ranks"] = _stack(ranks, rank_types, counts, np.int32(0))[:, 0]
        # Sorted now, while the steps fit in the processor's cache.
        order = _recorded_by_rollout(keys)
        updated = len(set(versions)) > 1
        runs = runs_of(keys.take(order), np.repeat(versions, counts).take(order) if updated else versions[0])
        return runs, {name: values.take(order, axis=0) for name, values in tokens.items()}


def _as_text(key: int) -> str:
    """The four bytes of an int32."""
    return key.to_bytes(4, "little", signed=True).decode("latin-1")


def _recorded_by_rollout(keys: Array) -> Array:
    # numpy radix-sorts 16-bit integers, many times faster than wider ones. Keys that share those bits stay mixed,
    # each in its own order, which is all that a journal requires.
    order = keys.astype(np.uint16).argsort(kind="stable")
    return order if keys.min() >= 0 else order[keys[order] >= 0]


def _stack(copies: Sequence[bytes], dtypes: Sequence[_Dtype], counts: list[int], padding: np.number[Any]) -> Array:
    """Gives the dtype of `padding`. A step is as wide as the most top-k that any of its clients asked for."""
    row_sizes = list(map(floordiv, map(len, copies), counts))
    if row_sizes.count(row_sizes[0]) == dtypes.count(dtypes[0]) == len(copies):
        return np.frombuffer(b"".join(copies), dtypes[0]).reshape(sum(counts), -1).astype(padding.dtype, copy=False)
    steps = zip(copies, dtypes, counts, strict=True)
    arrays = [np.frombuffer(copy, dtype).reshape(count, -1) for copy, dtype, count in steps]
    stacked = np.full((sum(counts), max(array.shape[1] for array in arrays)), padding)
    for array, end in zip(arrays, accumulate(counts), strict=True):
        stacked[end - len(array) : end, : array.shape[1]] = array
    return stacked


# Turns a tape's records into a trace. Runs in the writing process.


# In a writer's folder while it is being finished, which can go on after its engine has ended.
FINISHING_FILE = ".finishing"


class StepWriter:
    """A method that raises OSError has lost nothing: the next call writes what this one could not."""

    def __init__(self, trace: Path, forced: bool, batch_tokens: int = BATCH_TOKENS) -> None:
        self._trace = trace.absolute()
        self._forced = forced
        self._batch_tokens = batch_tokens
        self._backlog = StepBatch()
        self._received = 0
        self._closed = False

    def open(self) -> Path:
        """Gives this engine's directory in the trace."""
        self._live = LiveWriter(self._trace, Engine(), self._batch_tokens)
        return self._live.writer.path

    def describe(self, engine: Engine) -> None:
        self._live.writer.engine = engine
        self._live.writer.write_description()

    def append(self, records: list[QueueItem], position: int) -> bool:
        """Takes the tape as far as `position`, and says whether it is time for `store_ended`."""
        self._received = position
        for record in records:
            self._backlog.add(record)
        self._live.writer.add_events(self._backlog.events)
        self._backlog.events.clear()
        if self._backlog:
            self._live.append(self._backlog.to_steps(self._live.writer.number, self._forced))
            self._backlog.clear()
        return self._live.journal_is_full

    def store_ended(self) -> None:
        self._live.store_ended()

    def has_reached(self, size: int) -> bool:
        with suppress(FileNotFoundError):  # another writer has just replaced a file
            return sum(file.stat().st_size for file in self._trace.glob("*/*.zst")) >= size
        return False

    def close(self) -> None:
        finishing = self._live.writer.path / FINISHING_FILE
        finishing.touch()
        try:
            self._live.close()
            self._closed = True
        finally:
            finishing.unlink()

    def finish(self, position: int) -> None:
        """The engine has ended, with its tape whole at `position`."""
        if position == self._received and not self._closed:
            self.append([], position)
            self.close()
