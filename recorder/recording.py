"""One engine's recording: the part that is the same for every vLLM generation. Runs on the engine's thread."""

import copy
import hashlib
import itertools
import json
import multiprocessing.util
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rolltape.recorder.backlog import End, Start, Step
from rolltape.recorder.describe import describe
from rolltape.recorder.hooks import warn
from rolltape.recorder.probe import Facts
from rolltape.recorder.sampling import SamplingEncoder
from rolltape.recorder.settings import MAX_TOP_K, Settings
from rolltape.recorder.tape import CLOSE_SECONDS, Tape
from rolltape.recorder.weights import WeightVersions, describe_adapter
from rolltape.traces.columns import Array
from rolltape.traces.engine import Event
from rolltape.traces.schema import PARTIAL

_ANY_LENGTH = 2**31 - 1


@dataclass(slots=True)
class Flight:
    """A rollout between its arrival and its end."""

    key: int
    start: Start | None  # until it is on the tape
    top_k: int
    params: Any  # what the worker samples with: the client's, asking for the logprobs that the recording needs
    request: Any
    finish_reason: str | None = None  # overrides the engine's
    preempted_at: list[int] | None = None


class Recording:
    def __init__(
        self, settings: Settings, config: Any, probe: Callable[[int | None], Facts], tokenizer: Any, forced: bool
    ) -> None:
        from vllm import SamplingParams

        self.settings = settings
        self.flights: dict[Any, Flight] = {}
        # A replay sets this, to give each rollout the identity of the one that it repeats.
        self.on_admit: Callable[[Flight], None] | None = None
        self.tape = Tape(settings, forced)
        self.weights = WeightVersions(
            probe,
            self.event,
            on_first_step=lambda facts: self.tape.describe_later(partial(describe, config, facts, tokenizer)),
            caches_prefixes=bool(config.cache_config.enable_prefix_caching),
        )
        self._sampling = SamplingEncoder(SamplingParams)
        self._keys = itertools.count()
        self._last_prompt: tuple[Any, array[int], str] = (None, array("i"), "")
        self._stopped: str | None = None
        self._closed = False
        # Unlike atexit, this also runs in a multiprocessing child; and when the engine is collected.
        multiprocessing.util.Finalize(self, self.tape.close, exitpriority=100)

    def admit(self, handle: Any, request: Any, prompt: Any, params: Any, unreplayable: str | None) -> Flight | None:
        """Begins a rollout that the adapter will name by `handle`, unless it is not to be recorded."""
        if self._closed:
            return None
        key = next(self._keys)
        prompt_ids, group = self._prompt(prompt)
        # By prompt, so that a group is kept or left out whole, on every engine alike.
        if int(group, 16) >= self.settings.rate * 2**64:
            return None
        if refusal := self._stopped or self.tape.refusal or (self.tape.capped and "the trace reached its size cap"):
            self.tape.dropped[refusal] += 1
            return None
        top_k, sampled_with = self._asking_for_logprobs(params)
        lora = request.lora_request and json.dumps(describe_adapter(request.lora_request))
        start = Start(
            key=key,
            id=None,
            request_id=request.request_id,
            group=group,
            time=round(time.time(), 3),
            sampling=self._sampling.encode(params),
            seed=params.seed if params.seed is None or -(2**63) <= params.seed < 2**63 else None,
            lora=lora,
            cache_salt=_harmless_salt(getattr(request, "cache_salt", None)),
            cached_tokens=None,
            unreplayable=unreplayable,
            reward=None,
            top_k=top_k,
            prompt_token_ids=prompt_ids,
        )
        flight = self.flights[handle] = Flight(key, start, top_k, sampled_with, request)
        if self.on_admit:
            self.on_admit(flight)
        return flight

    def start(self, flight: Flight, cached_tokens: int | None) -> None:
        if start := flight.start:
            flight.start = None
            self.tape.put(start._replace(cached_tokens=cached_tokens), 4 * len(start.prompt_token_ids))

    def step(self, keys: Array, version: int, token_ids: Any, logprobs: Any, ranks: Any) -> None:
        """Copies one step's samples, a row per token: the engine may reuse or share their memory."""
        if refusal := self.tape.refusal:
            self._cut_short(refusal)
            return
        if len(token_ids[0]) > MAX_TOP_K + 2:
            token_ids, logprobs = (np.asarray(columns)[:, : MAX_TOP_K + 1] for columns in (token_ids, logprobs))
        token_ids, logprobs = np.array(token_ids, np.int32), np.array(logprobs, np.float32)
        ranks = np.array(ranks, np.int32) if self.settings.top_k else None
        self.tape.put(Step(keys, version, token_ids, logprobs, ranks), 2 * token_ids.nbytes + keys.nbytes)

    def preempted(self, handle: Any, position: int) -> None:
        if flight := self.flights.get(handle):
            flight.preempted_at = [*(flight.preempted_at or []), position]

    def end(self, handle: Any, length: int, reason: str) -> Flight | None:
        if flight := self.flights.pop(handle, None):
            self.start(flight, None)
            self.correct_end(flight, length, flight.finish_reason or reason)
        return flight

    def correct_end(self, flight: Flight, length: int, reason: str) -> None:
        self.tape.put(End(flight.key, length, reason, flight.preempted_at))

    def event(self, kind: str, **details: Any) -> None:
        if not self._closed and not self.tape.refusal:
            self.tape.put(Event(time.time(), kind, self.weights.version, details))

    def fail(self, error: Exception) -> None:
        """A fault in a hook stops the recording, never the engine. What it costs is counted in the trace."""
        if not self._stopped:
            warn(f"this engine is NOT being recorded any more: {error!r}")
            self._stopped = f"the recorder failed ({type(error).__name__})"
            self._cut_short(self._stopped)

    @property
    def active(self) -> bool:
        return not (self._closed or self._stopped)

    @property
    def failure(self) -> str | None:
        return self._stopped or self.tape.failure

    def close(self, timeout: float | None = CLOSE_SECONDS) -> None:
        """Rollouts still in flight stay in the trace as partial."""
        self._closed = True
        self.flights.clear()
        self.tape.close(timeout)

    def _cut_short(self, reason: str) -> None:
        """A rollout with a gap would be wrong, so those in flight end here."""
        for flight in self.flights.values():
            self.tape.dropped[reason] += 1
            if not flight.start:
                self.correct_end(flight, _ANY_LENGTH, PARTIAL)
        # A new dictionary, by which an adapter sees that the keys it has noted are void.
        self.flights = {}

    def _prompt(self, prompt: Any) -> "tuple[array[int], str]":
        """The ids and their digest. A group's rollouts arrive together, and comparing is quicker than converting."""
        if prompt != self._last_prompt[0]:
            ids = array("i", prompt)
            self._last_prompt = (copy.copy(prompt), ids, hashlib.sha256(ids).hexdigest()[:16])
        return self._last_prompt[1:]

    def _asking_for_logprobs(self, params: Any) -> tuple[int, Any]:
        """The top-k to record, and parameters that yield it. The client's own are never changed."""
        if getattr(params, "logprob_token_ids", None):
            return 0, params  # its extra columns are chosen tokens, not the likeliest
        asked = MAX_TOP_K if params.logprobs == -1 else params.logprobs
        if asked is not None and asked >= self.settings.top_k:
            return min(asked, MAX_TOP_K), params
        params = copy.copy(params)
        params.logprobs = self.settings.top_k
        return self.settings.top_k, params


def _harmless_salt(salt: str | None) -> str | None:
    """A salt can be a tenant's secret. Short numbers are weight versions, and a digest keeps the rest distinct."""
    if salt is None or (salt.isdigit() and len(salt) < 8):
        return salt
    return hashlib.sha256(salt.encode(errors="replace")).hexdigest()[:16]
