"""Logs a trainer's logprobs and rewards as a trace that pairs with the engine's recording."""

import atexit
import json
import logging
import math
import os
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from rolltape.recorder.trainer.batch import Batch, Logged, Tensor, unpad
from rolltape.recorder.trainer.index import Claims, Index, choose
from rolltape.traces.dtypes import dtype_name
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.storage import manifest
from rolltape.traces.storage.layout import TRAINER
from rolltape.traces.writer import TraceWriter

TICK_SECONDS = 0.5
# A recorder writes at least once a second. Pairing sooner could take an earlier step's equal rollout.
SETTLE_SECONDS = 2.0
# How long a rollout may take to appear: network file systems cache for up to a minute.
PATIENCE_SECONDS = 90.0
CLOSING_SECONDS = 10.0
# The thread shares the interpreter with the training loop, and rests in proportion to its work.
_BUSY_SHARE = 0.05

UNRECORDED = "no recorded rollout has the trainer's tokens"
REPEATED = "the trainer logged them more than once"
FAILED = "the trainer's log could not be written"
_REMEDIES = {
    UNRECORDED: "Check that completion_mask marks exactly the sampled tokens, and that every engine records here.",
    REPEATED: "Log each rollout once, from one rank of each tensor-parallel group.",
    FAILED: "Make room on its disk, or make it writable.",
}

_logger = logging.getLogger("rolltape")


class TrainerLog:
    """Each rank makes its own. They all write to `recording`/trainer, in a background thread.

    `recording` defaults to the trace of the `rolltape record` that runs this process. `dtype` is the one that the
    trainer computes in, and sets the noise floor.
    """

    def __init__(self, recording: str | os.PathLike[str] | None = None, *, dtype: object = None) -> None:
        recording = _find(recording)
        self.path = recording / TRAINER
        self._writer = TraceWriter(self.path, Engine(name=TRAINER, dtype=dtype_name(str(dtype or "")) or None))
        # Evaluation and filtered groups are recorded but never trained on, which is no divergence.
        manifest.update_manifest(self.path, replay={"mode": TRAINER, "source": str(recording), "subset": True})

        self._index = Index(recording)
        self._claims = Claims(self.path)
        self._waiting = deque[Logged]()
        self._dropped = Counter[str]()
        self._warned: set[str] = set()

        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rolltape-trainer-log", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def add(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        completion_mask: Tensor,
        logprobs: Tensor,
        *,
        position_ids: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        rewards: Tensor | None = None,
        entropies: Tensor | None = None,
        engine_logprobs: Tensor | None = None,
        weight_version: int | None = None,
        last_columns: bool = False,
    ) -> None:
        """Logs a batch. `input_ids` holds prompts and completions: padded on either side, packed, or as rows.

        `attention_mask` is None if nothing is padded. `position_ids` or `cu_seqlens` part packed sequences.
        `completion_mask` marks the tokens that the engine generated. It, `logprobs`, `entropies` and
        `engine_logprobs` line up with the *end* of `input_ids`, so they may leave the prompt out. Where padding makes
        that doubtful, the batch is refused, unless `last_columns` says that it is so.

        `rewards` has one value a sequence, or is read at each completion's last token. `engine_logprobs` serve only to
        tell equal completions apart. `weight_version` is the trainer's.
        """
        if self._closing.is_set():
            raise RolltapeError("this TrainerLog is closed. Make a new one.")
        if weight_version is not None and not 0 <= weight_version < 2**31:
            raise RolltapeError(f"weight_version must be from 0 to {2**31 - 1}, not {weight_version}.")

        batch = Batch(
            input_ids,
            attention_mask,
            completion_mask,
            logprobs,
            entropies=entropies,
            engine_logprobs=engine_logprobs,
            position_ids=position_ids,
            rewards=rewards,
            cu_seqlens=cu_seqlens,
            last_columns=last_columns,
        )
        unpadded = list(unpad(batch, time.time()))
        for logged in unpadded:
            logged.rollout.set_version(weight_version)
        self._waiting.extend(unpadded)

    def close(self) -> None:
        """Waits a few seconds at most for the recorder to catch up. Runs by itself when the process exits."""
        if self._closing.is_set():
            return
        self._closing.set()
        atexit.unregister(self.close)
        self._thread.join()

        while self._waiting:
            self._pair(CLOSING_SECONDS)
            time.sleep(TICK_SECONDS if self._waiting else 0)

        try:
            self._writer.close()
        except OSError as error:
            self._warn(FAILED, f"{self.path} is left unfinished: {error}. {_REMEDIES[FAILED]}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self) -> None:
        took = 0.0
        while not self._closing.wait(max(TICK_SECONDS, took / _BUSY_SHARE)):
            started = time.thread_time()
            if self._waiting and time.time() - self._waiting[0].time >= SETTLE_SECONDS:
                self._pair(PATIENCE_SECONDS)
            took = time.thread_time() - started

    def _pair(self, patience: float) -> None:
        now = time.time()
        try:
            self._index.refresh()
        except (OSError, RolltapeError) as error:
            # On a network file system, a journal that is replaced in mid-read goes stale.
            if now - self._waiting[0].time <= patience:
                return
            self._warn("unreadable", f"{str(error).rstrip('.')}. Check that this machine can read the recording.")

        batch = [self._waiting.popleft() for _ in range(len(self._waiting))]
        later: list[Logged] = []
        dropped = Counter[str]()
        stored_before = self._writer.stored
        try:
            with self._claims.exclusively():
                for logged in batch:
                    is_all_there = self._index.finished and self._closing.is_set()
                    age = math.inf if is_all_there else now - logged.time
                    if age < SETTLE_SECONDS:
                        later.append(logged)
                    elif reason := self._claim(logged, last_try=age > patience):
                        if age > patience:
                            dropped[reason] += 1
                        else:
                            later.append(logged)
            self._store()
        except (OSError, RolltapeError) as error:
            # Training goes on. The trace says what it lacks.
            self._warn(FAILED, f"{self.path} lacks rollouts: {FAILED}: {str(error).rstrip('.')}. {_REMEDIES[FAILED]}")
            stored = self._writer.stored - stored_before
            dropped[FAILED] += len(batch) - len(later) - dropped.total() - stored

        self._waiting.extendleft(reversed(later))
        self._count(+dropped)

    def _claim(self, logged: Logged, last_try: bool) -> str | None:
        """Writes it under the id of the recorded rollout that it means, or returns why there is none."""
        twins = self._index.twins(logged, self._claims)
        candidates = self._index.near(logged) if last_try and not twins else twins
        recorded = choose(logged, candidates, self._claims)
        if not recorded:
            return REPEATED if twins else UNRECORDED

        self._claims.take(recorded.id)
        sampling = json.loads(recorded.sampling)
        self._writer.add(replace(logged.rollout, id=recorded.id, group=recorded.group, sampling=sampling))
        return None

    def _store(self) -> None:
        self._writer.flush()
        engine = self._index.engine
        if self._writer.engine.model != engine.model:
            self._writer.engine = replace(self._writer.engine, model=engine.model, tokenizer=engine.tokenizer)
            self._writer.write_description()

    def _count(self, dropped: Counter[str]) -> None:
        for reason in dropped:
            self._warn(reason, f"{self.path} lacks rollouts: {reason}. {_REMEDIES[reason]}")
        if dropped:
            self._dropped += dropped
            with suppress(OSError):
                self._writer.write_dropped(dict(self._dropped))

    def _warn(self, kind: str, message: str) -> None:
        """Once for each kind, since every step would repeat it. The trace keeps the counts."""
        if kind not in self._warned:
            self._warned.add(kind)
            _logger.warning("rolltape: %s", message)


def _find(recording: str | os.PathLike[str] | None) -> Path:
    if recording is None:
        if not os.environ.get("ROLLTAPE_RECORD"):
            raise RolltapeError("nothing is being recorded. Run under `rolltape record`, or give the trace's path.")
        # The engine may not have started yet.
        path = Path(os.environ["ROLLTAPE_RECORD"]).expanduser().absolute()
        manifest.create_trace(path)
        return path

    if not manifest.is_trace(Path(recording)):
        raise RolltapeError(f"there is no trace at {recording}. Start the recording first, on a shared file system.")
    return Path(recording).absolute()
