"""Finds the recorded rollout that a trainer means by its tokens, in a recording that may still grow.

Equal rollouts go to one rank each, so the ranks also share a list of those that are taken.
"""

import json
import sys
from collections import defaultdict, deque
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from rolltape.recorder.trainer.batch import Logged
from rolltape.traces.columns import Array, lists_of
from rolltape.traces.engine import Engine
from rolltape.traces.format.schema import PARTIAL
from rolltape.traces.reader import Trace
from rolltape.traces.storage.access import private
from rolltape.traces.storage.locks import locked

# The newest rollouts, which is where a trainer works. Bounds the memory of a long run.
REMEMBERED_ROLLOUTS = 500_000
# A shorter completion says too little about which prompt it answered.
_TELLING_TOKENS = 16
# Between the engine's machine and the trainer's.
_CLOCK_SKEW_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Recorded:
    id: str
    time: float
    group: str | None
    sampling: str
    logprob_sum: float
    keys: tuple[int, ...]


class Index:
    def __init__(self, recording: Path) -> None:
        self.engine = Engine()
        self.finished = False
        self._recording = recording
        self._snapshot: Trace | None = None
        self._by_key: defaultdict[int, list[Recorded]] = defaultdict(list)
        self._in_order = deque[Recorded]()
        self._known: set[tuple[str, int]] = set()  # each one's id and first key

    def refresh(self) -> None:
        trace = Trace(self._recording, salvage=True)
        for chunk, earlier in zip(trace.chunks, trace.chunk_numbers_in(self._snapshot), strict=True):
            if earlier is None:
                self._add(trace.read(chunk))

        self._snapshot = trace
        self.engine = trace.engine
        self.finished = not trace.may_grow

    def twins(self, logged: Logged, taken: Container[str]) -> list[Recorded]:
        """The rollouts with the same prompt and completion."""
        key = _key("whole", _digest(logged.rollout.prompt_token_ids), _digest(logged.rollout.token_ids))
        # A short answer recurs at every step. One taken rollout is enough to show that it was recorded.
        if same := self._by_key.get(key):
            same[1:] = [recorded for recorded in same[1:] if recorded.id not in taken]
        return self._begun_before(logged, [key])

    def near(self, logged: Logged) -> list[Recorded]:
        """Those that differ only in the prompt or in a last token, faults that a comparison should get to see."""
        prompt = _digest(logged.rollout.prompt_token_ids)
        tokens = logged.rollout.token_ids
        keys = [
            _key("all but last", prompt, _digest(tokens)),
            _key("whole", prompt, _digest(tokens[:-1])),
            _key("completion", _digest(tokens)),
        ]
        return self._begun_before(logged, keys)

    def _begun_before(self, logged: Logged, keys: list[int]) -> list[Recorded]:
        found = (recorded for key in keys for recorded in self._by_key.get(key, ()))
        return [recorded for recorded in found if recorded.time <= logged.time + _CLOCK_SKEW_SECONDS]

    def _add(self, batch: pa.RecordBatch) -> None:
        rows = batch.select(["id", "time", "group", "sampling", "finish_reason"]).to_pylist()
        arrays = (lists_of(batch[name]) for name in ("prompt_token_ids", "token_ids", "logprobs"))
        for row, prompt_ids, token_ids, logprobs in zip(rows, *arrays, strict=True):
            if row["finish_reason"] == PARTIAL:
                continue

            prompt = _digest(prompt_ids)
            completion = _digest(token_ids)
            keys = [_key("whole", prompt, completion), _key("all but last", prompt, _digest(token_ids[:-1]))]
            if len(token_ids) >= _TELLING_TOKENS:
                keys.append(_key("completion", completion))

            # A stop string can shorten a rollout that has been read already.
            if (row["id"], keys[0]) not in self._known:
                sampling = sys.intern(row["sampling"] or "{}")
                self._remember(
                    Recorded(row["id"], row["time"] or 0.0, row["group"], sampling, _sum(logprobs), tuple(keys))
                )

    def _remember(self, recorded: Recorded) -> None:
        self._known.add((recorded.id, recorded.keys[0]))
        self._in_order.append(recorded)
        for key in recorded.keys:
            self._by_key[key].append(recorded)

        if len(self._in_order) > REMEMBERED_ROLLOUTS:
            oldest = self._in_order.popleft()
            self._known.remove((oldest.id, oldest.keys[0]))
            for key in oldest.keys:
                if self._by_key[key] and self._by_key[key][0] is oldest:
                    del self._by_key[key][0]
                if not self._by_key[key]:
                    del self._by_key[key]


def choose(logged: Logged, candidates: list[Recorded], taken: Container[str]) -> Recorded | None:
    """Of equal rollouts: the one with the engine's logprobs, if given; then the last to begin before the logging.

    The trainer's own logprobs take no part, since choosing by them would hide a mismatch.
    """
    given = None if logged.engine_logprobs is None else _sum(logged.engine_logprobs)

    def distance(recorded: Recorded) -> tuple[float, bool, float]:
        gap = 0.0 if given is None else abs(recorded.logprob_sum - given)
        return gap, recorded.time > logged.time, abs(logged.time - recorded.time)

    return min((recorded for recorded in candidates if recorded.id not in taken), key=distance, default=None)


def _key(kind: str, *digests: int) -> int:
    return hash((kind, *digests))


def _digest(token_ids: Array) -> int:
    return hash(token_ids.tobytes())


def _sum(logprobs: Array) -> float:
    return float(np.add.reduce(logprobs, dtype=np.float64, where=np.isfinite(logprobs)))


class Claims:
    """The recorded rollouts that some rank has paired: a file of ids, one a line, that every rank appends to."""

    def __init__(self, trace: Path) -> None:
        self._path = trace / ".claims"
        self._read_bytes = 0
        self._taken: dict[str, None] = {}  # oldest first
        self._new: list[str] = []

    def __contains__(self, name: object) -> bool:
        return json.dumps(name) in self._taken

    def take(self, name: str) -> None:
        self._new.append(json.dumps(name))
        self._taken[self._new[-1]] = None

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        with locked(self._path.with_suffix(".lock")), open(self._path, "a+", opener=private) as file:
            file.seek(self._read_bytes)
            self._taken |= dict.fromkeys(file.read().splitlines())
            if len(self._taken) > 4 * REMEMBERED_ROLLOUTS:
                self._taken = dict.fromkeys(list(self._taken)[-2 * REMEMBERED_ROLLOUTS :])
            self._new = []

            yield

            # The line break comes first, in case a rank was killed in mid-line.
            file.write("".join(f"\n{line}" for line in self._new))
            file.flush()
            self._read_bytes = file.tell()
