"""One engine's recording: the part that is the same for every vLLM generation. Runs on the engine's thread."""

import copy
import hashlib
import itertools
import json
import multiprocessing.util
import struct
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from rolltape.recorder.hooks import REPORT, warn
from rolltape.recorder.options import MAX_TOP_K, RecordOptions
from rolltape.recorder.plugin import give_up
from rolltape.recorder.vllm.sampling import SamplingEncoder
from rolltape.recorder.vllm.settings import describe
from rolltape.recorder.vllm.weights import WeightVersions, describe_adapter
from rolltape.recorder.worker.rpc import WorkerReport
from rolltape.recorder.writing.queue import CLOSE_SECONDS, WriteQueue
from rolltape.recorder.writing.writer import OpenRollout
from rolltape.traces.engine import Event
from rolltape.traces.format.journal import End

_CORRECTABLE_ENDS = 4096
# The sampled token, the top-k, and a forced replay's extra column.
_WIDEST_STEP = MAX_TOP_K + 2
# From a worker in another process, each step's request ids are new strings.
_NEW_ROW_BYTES = 100

# A replay is written by the recorder too. None is a user's own engine.
ReplayMode = Literal["forced", "free"] | None


class Recording:
    def __init__(
        self,
        settings: RecordOptions,
        config: Any,
        probe: Callable[[], WorkerReport],
        tokenizer: Any,
        replay: ReplayMode,
    ) -> None:
        from vllm import SamplingParams

        self.settings = settings
        self.flights: dict[Any, OpenRollout] = {}
        # A replay sets this, to give each rollout the identity of the one that it repeats.
        self.on_admit: Callable[[OpenRollout, Any], None] | None = None
        self.tape = WriteQueue(settings, forced=replay == "forced", outlives_engine=not replay)
        self._describe = partial(describe, config, tokenizer=tokenizer)
        self._facts: WorkerReport | None = None
        self._effects: list[str] = []
        self.weights = WeightVersions(
            probe, self.event, self._describe_later, caches_prefixes=bool(config.cache_config.enable_prefix_caching)
        )
        self._sampling = SamplingEncoder(SamplingParams)
        self._keys = itertools.count()
        self._keeps_ranks = settings.top_k > 0
        self._correctable = OrderedDict[Any, End]()
        self._last_prompt: tuple[Any, bytes, str, bool] = (None, b"", "", False)
        self._last_rows: Sequence[Hashable] = ()
        self._stopped: str | None = None
        self._closed = False
        self.active = True  # neither closed nor stopped
        # Unlike atexit, this also runs in a multiprocessing child; and when the engine is collected.
        multiprocessing.util.Finalize(self, self.tape.close, exitpriority=100)

    def admit(
        self, handle: Any, request: Any, arrived: float, prompt: Any, params: Any, unreplayable: str | None
    ) -> OpenRollout | None:
        """Begins a rollout that the adapter will name by `handle`, unless it is not to be recorded."""
        if self._closed:
            return None
        key = next(self._keys)
        if prompt != self._last_prompt[0]:
            self._convert_prompt(prompt)
        _, prompt_ids, group, kept = self._last_prompt
        if not kept:
            return None
        if refusal := self._stopped or self.tape.refusal or (self.tape.capped and "the trace reached its size cap"):
            self.tape.drop(refusal)
            return None
        top_k, sampled_with = asking_for_logprobs(params, self.settings.top_k)
        seed = int(params.seed) if params.seed is not None and -(2**63) <= params.seed < 2**63 else None
        sampling = self._sampling.encode(params)
        flight = OpenRollout(handle, key, str(request.request_id), group, arrived, sampling, seed, top_k, prompt_ids)
        flight.params, flight.unreplayable = sampled_with, unreplayable
        if request.lora_request:
            flight.lora = json.dumps(describe_adapter(request.lora_request))
        if (salt := getattr(request, "cache_salt", None)) is not None:
            flight.cache_salt = _harmless_salt(salt)
        self.flights[handle] = flight
        if self.on_admit:
            self.on_admit(flight, request)
        return flight

    def start(self, flight: OpenRollout, cached_tokens: int | None) -> None:
        if not flight.started:
            flight.started, flight.cached_tokens = True, cached_tokens
            self.tape.put(flight, len(flight.prompt))

    def step(self, rows: Sequence[Hashable], version: int, token_ids: Any, logprobs: Any, ranks: Any) -> None:
        """Copies one step's samples, a row per token: the engine may reuse or share their memory.

        `rows` names each token's rollout, and must not change afterwards. Passing the same list again saves work.
        """
        if refusal := self.tape.refusal:
            self._cut_short(refusal)
            return
        if type(token_ids) is list:
            token_ids, logprobs, ranks = np.array(token_ids), np.array(logprobs), np.array(ranks)
        count = len(rows)
        if token_ids.size > _WIDEST_STEP * count:
            token_ids, logprobs = token_ids[:, : MAX_TOP_K + 1], logprobs[:, : MAX_TOP_K + 1]
        ids = token_ids.tobytes()
        size = 2 * len(ids) + count * (8 if rows is self._last_rows else _NEW_ROW_BYTES)
        self._last_rows = rows
        ranks, rank_type = (ranks.tobytes(), ranks.dtype) if self._keeps_ranks else (None, None)
        self.tape.put((rows, version, ids, token_ids.dtype, logprobs.tobytes(), logprobs.dtype, ranks, rank_type), size)

    def preempted(self, handle: Any, position: int) -> None:
        if flight := self.flights.get(handle):
            flight.preempted_at = [*(flight.preempted_at or []), position]

    def end(self, handle: Any, length: int, reason: str) -> End | None:
        if not (flight := self.flights.pop(handle, None)):
            return None
        if not flight.started:
            self.start(flight, None)
        self.tape.put(end := End(flight.key, length, flight.finish_reason or reason, flight.preempted_at))
        return end

    def keep_correctable(self, handle: Any, end: End) -> None:
        self._correctable[handle] = end
        if len(self._correctable) > _CORRECTABLE_ENDS:
            self._correctable.popitem(last=False)

    def correct_end(self, handle: Any, length: int, reason: str) -> None:
        if end := self._correctable.pop(handle, None):
            self.tape.put(end._replace(length=length, finish_reason=reason))

    def event(self, kind: str, **details: Any) -> None:
        if not self._closed and not self.tape.refusal:
            self.tape.put(Event(time.time(), kind, self.weights.version, details))

    def note_effect(self, effect: str) -> None:
        """Says once how recording changes this engine, and keeps that in the trace."""
        if effect not in self._effects:
            warn(effect)
            self._effects.append(effect)
            if self._facts:
                self._describe_later(self._facts)

    def rest_if_idle(self) -> None:
        if self.active and not self.flights:
            self.tape.rest()

    def fail(self, error: Exception, unadmitted: int = 0) -> None:
        """A fault in a hook stops the recording, never the engine. What it costs is counted in the trace."""
        if not self._stopped:
            give_up(f"this engine is NOT being recorded any more: {error!r}. {REPORT}")
            self._stopped, self.active = f"the recorder failed ({type(error).__name__})", False
            self._cut_short(self._stopped)
        if unadmitted:
            self.tape.drop(self._stopped, unadmitted)

    @property
    def failure(self) -> str | None:
        return self._stopped or self.tape.failure

    def close(self, timeout: float | None = CLOSE_SECONDS) -> None:
        """Rollouts still in flight stay in the trace as partial."""
        self._closed, self.active = True, False
        self.flights.clear()
        self.tape.close(timeout)

    def _describe_later(self, facts: WorkerReport) -> None:
        self._facts = facts
        self.tape.describe_later(partial(self._describe, facts, effects=self._effects[:]))

    def _cut_short(self, reason: str) -> None:
        """A rollout with a gap would be wrong, so those in flight end here."""
        for flight in self.flights.values():
            self.tape.cut_short(flight, reason)
        self.flights.clear()

    def _convert_prompt(self, prompt: Any) -> None:
        """A group's rollouts arrive together, and comparing their prompts is quicker than converting each."""
        # struct converts a list several times faster than array or numpy.
        ids = struct.Struct(f"{len(prompt)}i").pack(*prompt)
        group = hashlib.sha256(ids).hexdigest()[:16]
        # By prompt, so that a group is kept or left out whole, on every engine alike.
        self._last_prompt = (prompt[:], ids, group, int(group, 16) < self.settings.rate * 2**64)


def asking_for_logprobs(params: Any, top_k: int) -> tuple[int, Any]:
    """The top-k to record, and parameters that yield it if the client's do not. Those are never changed."""
    if getattr(params, "logprob_token_ids", None):
        return 0, None  # its extra columns are chosen tokens, not the likeliest
    asked = MAX_TOP_K if params.logprobs == -1 else params.logprobs
    if asked is not None and asked >= top_k:
        return int(asked) if asked < MAX_TOP_K else MAX_TOP_K, None
    params = copy.copy(params)
    params.logprobs = top_k
    return top_k, params


def _harmless_salt(salt: str) -> str:
    """A salt can be a tenant's secret. Short numbers are weight versions, and a digest keeps the rest distinct."""
    if salt.isdigit() and len(salt) < 8:
        return str(salt)
    return hashlib.sha256(salt.encode(errors="replace")).hexdigest()[:16]
