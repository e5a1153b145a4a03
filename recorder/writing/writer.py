"""What goes through the queue, and the writer that turns it into a trace in the writing process.

The engine's thread reaches our code with cold caches, where each call costs several times what it does in a loop.
So it only copies bytes, and all that can wait is done here, in batches.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import accumulate, repeat
from math import ceil
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace

from rolltape.recorder.options import MAX_TOP_K
from rolltape.traces.columns import Array
from rolltape.traces.engine import Engine, Event
from rolltape.traces.format.journal import End, Start, Steps, runs_of
from rolltape.traces.writer import BATCH_TOKENS, LiveWriter

# In a writer's folder while it is being finished, which can go on after its engine has ended.
FINISHING_FILE = ".finishing"

_read_start = attrgetter(*Start._fields)
_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
_NOT_RECORDED = -1
# The sampled token, the top-k, and a forced replay's extra column.
_WIDEST_STEP = MAX_TOP_K + 2


class OpenRollout(Struct, gc=False):
    """A rollout between its arrival and its end. It is queued when the engine begins to work on it."""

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
    unreplayable: str | None = None
    lora: str | None = None
    cache_salt: str | None = None
    id: str | None = None  # None: numbered by writer and key
    cached_tokens: int | None = None
    reward: float | None = None
    started: bool = False
    finish_reason: str | None = None  # overrides the engine's
    preempted_at: list[int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Without `params`, for which the writing process would import vLLM."""
        return OpenRollout, astuple(replace(self, params=None))


class StepOutput(Struct, gc=False):
    """What one step sampled, a row for each token."""

    handles: Sequence[Hashable]  # whose each row is; one that names no open rollout is left out
    weight_version: int
    token_ids: bytes  # int32 [rows, 1 + top_k], the sampled token first
    logprobs: bytes  # float32, in the same shape
    ranks: bytes | None  # int32 [rows]


def copy_step(handles: Sequence[Hashable], version: int, token_ids: Any, logprobs: Any, ranks: Any) -> StepOutput:
    """From lists, or from arrays of any dtype, whose memory the engine may reuse or share."""
    token_ids, logprobs = np.asarray(token_ids, _INT32), np.asarray(logprobs, _FLOAT32)
    if token_ids.size > _WIDEST_STEP * len(handles):
        token_ids, logprobs = token_ids[:, : MAX_TOP_K + 1], logprobs[:, : MAX_TOP_K + 1]
    if ranks is not None:
        ranks = np.asarray(ranks, _INT32).tobytes()
    return StepOutput(handles, version, token_ids.tobytes(), logprobs.tobytes(), ranks)


# None of these may hold one of vLLM's or torch's classes.
QueueItem = OpenRollout | StepOutput | End | Event


class StepBatch:
    """Gathers items in the order in which they happened, and sorts their tokens by rollout."""

    def __init__(self) -> None:
        self._key_of: dict[Hashable, int] = {}
        self._handle_of: dict[int, Hashable] = {}
        self.events: list[Event] = []
        self.clear()

    def clear(self) -> None:
        self._starts: list[OpenRollout] = []
        self._steps: list[StepOutput] = []
        self._ends: list[End] = []
        self._row_keys: list[Array] = []

    def __bool__(self) -> bool:
        return bool(self._starts or self._steps or self._ends)

    def add(self, item: QueueItem) -> None:
        match item:
            case OpenRollout():
                # Upwards, so that it stays after a cache reset that came just before it.
                item.time = ceil(item.time * 1000) / 1000
                self._starts.append(item)
                self._key_of[item.handle] = item.key
                self._handle_of[item.key] = item.handle
            case StepOutput():
                self._steps.append(item)
                keys = map(self._key_of.get, item.handles, repeat(_NOT_RECORDED))
                self._row_keys.append(np.fromiter(keys, np.int32, len(item.handles)))
            case End():
                self._ends.append(item)
                if item.key in self._handle_of:
                    self._key_of.pop(self._handle_of.pop(item.key), None)
            case Event():
                self.events.append(item)

    def to_steps(self, writer: int, forced: bool) -> Steps:
        for rollout in self._starts:
            rollout.id = rollout.id or f"{writer}-{rollout.key}"
        starts = [Start._make(_read_start(rollout)) for rollout in self._starts]
        prompts = [rollout.prompt for rollout in self._starts]
        if not self._steps:
            return Steps(starts, prompts, self._ends[:])

        keys = np.concatenate(self._row_keys)
        # A radix sort, which numpy has only for 16 bits, halves this process's time. Keys that share those bits stay
        # mixed, each in its own order, which is all that a journal requires.
        order = keys.astype(np.uint16).argsort(kind="stable")
        order = order[keys[order] != _NOT_RECORDED]

        counts = [len(step.handles) for step in self._steps]
        versions = np.repeat([step.weight_version for step in self._steps], counts)
        tokens = {name: values.take(order, axis=0) for name, values in self._columns(counts, forced).items()}
        return Steps(starts, prompts, self._ends[:], runs_of(keys[order], versions[order]), tokens)

    def _columns(self, counts: list[int], forced: bool) -> dict[str, Array]:
        """In a `forced` replay, a step's last column holds the engine's own pick and the entropy."""
        ids = _stack([step.token_ids for step in self._steps], counts, np.int32(-1))
        logprobs = _stack([step.logprobs for step in self._steps], counts, np.float32(-np.inf))
        columns = {"token_ids": ids[:, 0], "logprobs": logprobs[:, 0]}

        top = slice(1, -1 if forced else None)
        if ids[:, top].size:
            columns |= {"top_ids": ids[:, top], "top_logprobs": logprobs[:, top]}
        if forced:
            columns |= {"picked_ids": ids[:, -1], "entropies": logprobs[:, -1]}
        if ranks := [step.ranks for step in self._steps if step.ranks]:
            columns["ranks"] = _stack(ranks, counts, np.int32(0))[:, 0]
        return columns


def _stack(copies: list[bytes], counts: list[int], padding: np.number[Any]) -> Array:
    """A step is as wide as the most top-k that any of its clients asked for, so narrower ones are padded."""
    steps = [np.frombuffer(copy, padding.dtype).reshape(count, -1) for copy, count in zip(copies, counts, strict=True)]
    width = max(step.shape[1] for step in steps)

    stacked = np.full((sum(counts), width), padding)
    for step, end in zip(steps, accumulate(counts), strict=True):
        stacked[end - len(step) : end, : step.shape[1]] = step
    return stacked


class StepWriter:
    """A method that raises OSError has lost nothing: the next call writes what this one could not."""

    def __init__(self, trace: Path, forced: bool, batch_tokens: int = BATCH_TOKENS) -> None:
        self._trace = trace.absolute()
        self._forced = forced
        self._batch_tokens = batch_tokens
        self._batch = StepBatch()
        self._received = 0
        self._closed = False

    def open(self) -> Path:
        """Gives this engine's directory in the trace."""
        self._live = LiveWriter(self._trace, Engine(), self._batch_tokens)
        return self._live.writer.path

    def describe(self, engine: Engine) -> None:
        self._live.writer.engine = engine
        self._live.writer.write_description()

    def append(self, items: list[QueueItem], position: int) -> bool:
        """Takes the queue as far as `position`, and says whether it is time for `store_ended`."""
        self._received = position
        for item in items:
            self._batch.add(item)

        self._live.writer.add_events(self._batch.events)
        self._batch.events.clear()

        if self._batch:
            self._live.append(self._batch.to_steps(self._live.writer.number, self._forced))
            self._batch.clear()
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
        """The engine has ended while it was idle, with its queue at `position`."""
        if position == self._received and not self._closed:
            self.append([], position)
            self.close()
