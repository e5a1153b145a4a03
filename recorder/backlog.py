"""What the engine's thread hands to the writing thread: plain records, converted to Arrow in bulk.

The engine's thread reaches our code with cold caches, where each call costs several times what it does in a loop.
So it only copies bytes, and all that can wait is done here.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rolltape.traces.columns import Array
from rolltape.traces.journal import ENDS, STARTS, Steps

_read_start = attrgetter(*(field.name for field in list(STARTS)[:-1]))
_UNRECORDED = np.int32(-1).tobytes()
# How many handles that are not in flight are remembered as such, at least.
_SPARE_HANDLES = 1024


@dataclass(slots=True)
class Flight:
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
    params: Any = None  # what the worker samples with: the client's, asking for the logprobs that the recording needs
    lora: str | None = None
    cache_salt: str | None = None
    unreplayable: str | None = None
    id: str | None = None  # None: numbered by writer and key
    cached_tokens: int | None = None
    reward: float | None = None
    started: bool = False
    finish_reason: str | None = None  # overrides the engine's
    preempted_at: list[int] | None = None


# A row per token: whose it is, the weight version, int32 ids and float32 logprobs as [rows, 1 + top_k] with the
# sampled token first, and int32 ranks. A row whose handle is not in flight is left out.
Step = tuple[Sequence[Hashable], int, bytes, bytes, bytes | None]


class End(NamedTuple):
    key: int
    length: int
    finish_reason: str
    preempted_at: list[int] | None


class Backlog:
    """Takes the records in the order in which they happened."""

    def __init__(self) -> None:
        self._keys = defaultdict[Hashable, bytes](lambda: _UNRECORDED)  # int32
        self._handles: dict[int, Hashable] = {}
        self._last_rows: Sequence[Hashable] | None = None
        self._last_keys = b""
        self.clear()

    def clear(self) -> None:
        self.starts: list[Flight] = []
        self.ends: list[End] = []
        self._steps: list[Step] = []
        self._row_keys: list[bytes] = []
        if len(self._keys) > 2 * len(self._handles) + _SPARE_HANDLES:
            for handle in self._keys.keys() - self._handles.values():
                del self._keys[handle]

    def __bool__(self) -> bool:
        return bool(self.starts or self._steps or self.ends)

    def add(self, record: Flight | Step | End) -> None:
        if isinstance(record, Flight):
            self.starts.append(record)
            self._keys[record.handle] = record.key.to_bytes(4, "little")
            self._handles[record.key] = record.handle
            self._last_rows = None
        elif isinstance(record, End):
            self.ends.append(record)
            if record.key in self._handles:
                self._keys.pop(self._handles.pop(record.key), None)
                self._last_rows = None
        else:
            if record[0] is not self._last_rows:
                self._last_rows = record[0]
                # Twice as quick as a loop. The extra item makes it give a tuple for one row too.
                self._last_keys = b"".join(itemgetter(None, *record[0])(self._keys)[1:])
            self._steps.append(record)
            self._row_keys.append(self._last_keys)

    def to_steps(self, writer: int, forced: bool) -> Steps:
        """In a `forced` replay, a step's last column holds the engine's own pick and the entropy."""
        return Steps(self._starts(writer), pa.array(self.ends, ENDS), self._tokens(forced))

    def _starts(self, writer: int) -> pa.StructArray:
        for flight in self.starts:
            flight.id = flight.id or f"{writer}-{flight.key}"
            flight.time = round(flight.time, 3)
        return pa.array([(*_read_start(f), np.frombuffer(f.prompt, np.int32)) for f in self.starts], STARTS)

    def _tokens(self, forced: bool) -> dict[str, Array]:
        if not self._steps:
            return Steps.empty().tokens
        rows, versions, token_ids, logprobs, ranks = zip(*self._steps, strict=True)
        counts = list(map(len, rows))
        all_ids, all_logprobs = _stack(token_ids, counts, np.int32(-1)), _stack(logprobs, counts, np.float32(-np.inf))
        keys = _joined(self._row_keys, np.int32)
        tokens = {
            "keys": keys,
            "versions": np.repeat(np.array(versions, np.int32), counts),
            "token_ids": all_ids[:, 0],
            "logprobs": all_logprobs[:, 0],
        }
        top = slice(1, -1 if forced else None)
        if all_ids[:, top].size:
            tokens |= {"top_ids": all_ids[:, top], "top_logprobs": all_logprobs[:, top]}
        if forced:
            tokens |= {"picked_ids": all_ids[:, -1], "entropies": all_logprobs[:, -1]}
        if ranks[0] is not None:
            tokens["ranks"] = _joined(ranks, np.int32)
        # Sorted now, while the steps fit in the processor's cache.
        order = _recorded_by_rollout(keys)
        return {name: values.take(order, axis=0) for name, values in tokens.items()}


def _recorded_by_rollout(keys: Array) -> Array:
    # numpy radix-sorts 16-bit integers, many times faster than wider ones. Keys that share those bits stay mixed,
    # each in its own order, which is all that a journal requires.
    order = np.argsort(keys.astype(np.uint16), kind="stable")
    return order if keys.min() >= 0 else order[keys[order] >= 0]


def _joined(parts: Sequence[bytes], dtype: Any) -> Array:
    return np.frombuffer(b"".join(parts), dtype)


def _stack(steps: Sequence[bytes], counts: list[int], padding: np.number[Any]) -> Array:
    """A step is as wide as the most top-k that any of its clients asked for."""
    widths = {len(step) // (4 * count) for step, count in zip(steps, counts, strict=True)}
    if len(widths) > 1:
        arrays = (np.frombuffer(s, padding.dtype).reshape(count, -1) for s, count in zip(steps, counts, strict=True))
        steps = [np.pad(a, ((0, 0), (0, max(widths) - a.shape[1])), constant_values=padding).tobytes() for a in arrays]
    return _joined(steps, padding.dtype).reshape(-1, max(widths))
