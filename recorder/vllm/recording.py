"""One engine's recording into one trace, the same for every vLLM generation. Runs on the engine's thread."""

import hashlib
import itertools
import json
import multiprocessing.util
import struct
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from rolltape.recorder.options import RecordOptions
from rolltape.recorder.status import REPORT, give_up, warn
from rolltape.recorder.vllm.sampling import SamplingEncoder, asking_for_logprobs, seed_of
from rolltape.recorder.vllm.settings import describe
from rolltape.recorder.vllm.weights import WeightVersions, describe_adapter
from rolltape.recorder.worker.rpc import WorkerReport
from rolltape.recorder.writing.queue import CLOSE_SECONDS, WriteQueue
from rolltape.recorder.writing.writer import OpenRollout, copy_step
from rolltape.traces.engine import Event
from rolltape.traces.format.journal import End

_CORRECTABLE_ENDS = 4096
# From a worker in another process, each step's request ids are new strings.
_NEW_HANDLE_BYTES = 100

# A replay is written by the recorder too. None is a user's own engine.
ReplayMode = Literal["forced", "free"] | None


@dataclass
class _Prompt:
    token_ids: Sequence[int]
    packed: bytes  # int32
    group: str
    is_kept: bool


class Recording:
    def __init__(
        self, options: RecordOptions, config: Any, probe: Callable[[], WorkerReport], tokenizer: Any, replay: ReplayMode
    ) -> None:
        from vllm import SamplingParams

        self.active = True  # neither closed nor failed
        self.open_rollouts: dict[Any, OpenRollout] = {}  # by handle
        # A replay sets this, to give each rollout the identity of the one that it repeats.
        self.on_admit: Callable[[OpenRollout, Any], None] | None = None

        self.queue = WriteQueue(options, forced=replay == "forced", outlives_engine=not replay)
        # Unlike atexit, this also runs in a multiprocessing child; and when the engine is collected.
        multiprocessing.util.Finalize(self, self.queue.close, exitpriority=100)

        caches_prefixes = bool(config.cache_config.enable_prefix_caching)
        self.weights = WeightVersions(probe, self.event, self._describe_later, caches_prefixes)
        self._describe = partial(describe, config, tokenizer=tokenizer)
        self._report: WorkerReport | None = None
        self._effects: list[str] = []

        self._options = options
        self._sampling = SamplingEncoder(SamplingParams)
        self._keys = itertools.count()
        self._correctable = OrderedDict[Any, End]()
        self._last_prompt = self._convert_prompt([])
        self._last_handles: Sequence[Hashable] = ()
        self._failure: str | None = None
        self._closed = False

    def admit(
        self, handle: Any, request: Any, arrived: float, prompt_ids: Any, params: Any, unreplayable: str | None
    ) -> OpenRollout | None:
        """Begins a rollout that the engine will name by `handle`, unless it is not to be recorded."""
        if self._closed:
            return None
        key = next(self._keys)

        # A group's rollouts arrive together, and comparing their prompts is quicker than converting each.
        if prompt_ids != self._last_prompt.token_ids:
            self._last_prompt = self._convert_prompt(prompt_ids)
        prompt = self._last_prompt
        if not prompt.is_kept:
            return None
        if refusal := self._failure or self.queue.refusal or (self.queue.capped and "the trace reached its size cap"):
            self.queue.drop(refusal)
            return None

        top_k, workers_params = asking_for_logprobs(params, self._options.top_k)
        rollout = OpenRollout(
            handle,
            key,
            request_id=str(request.request_id),
            group=prompt.group,
            time=arrived,
            sampling=self._sampling.encode(params),
            seed=seed_of(params),
            top_k=top_k,
            prompt=prompt.packed,
            params=workers_params,
            unreplayable=unreplayable,
        )
        if request.lora_request:
            rollout.lora = json.dumps(describe_adapter(request.lora_request))
        if (salt := getattr(request, "cache_salt", None)) is not None:
            rollout.cache_salt = _harmless_salt(salt)

        self.open_rollouts[handle] = rollout
        if self.on_admit:
            self.on_admit(rollout, request)
        return rollout

    def start(self, rollout: OpenRollout, cached_tokens: int | None) -> None:
        if not rollout.started:
            rollout.started, rollout.cached_tokens = True, cached_tokens
            self.queue.put(rollout, len(rollout.prompt))

    def step(self, handles: Sequence[Hashable], version: int, token_ids: Any, logprobs: Any, ranks: Any) -> None:
        """Takes one step's samples, a row for each token.

        `handles` names each row's rollout, and must not change afterwards. Passing the same list again saves work.
        """
        if refusal := self.queue.refusal:
            self._cut_short(refusal)
            return

        step = copy_step(handles, version, token_ids, logprobs, ranks if self._options.top_k else None)
        handle_bytes = 8 if handles is self._last_handles else _NEW_HANDLE_BYTES
        self._last_handles = handles
        self.queue.put(step, 2 * len(step.token_ids) + handle_bytes * len(handles))

    def preempted(self, handle: Any, position: int) -> None:
        if rollout := self.open_rollouts.get(handle):
            rollout.preempted_at = [*(rollout.preempted_at or []), position]

    def end(self, handle: Any, length: int, reason: str, correctable: bool = False) -> None:
        rollout = self.open_rollouts.pop(handle, None)
        if not rollout:
            return
        if not rollout.started:
            self.start(rollout, cached_tokens=None)

        end = End(rollout.key, length, rollout.finish_reason or reason, rollout.preempted_at)
        self.queue.put(end)
        if correctable:
            self._correctable[handle] = end
            if len(self._correctable) > _CORRECTABLE_ENDS:
                self._correctable.popitem(last=False)

    def correct_end(self, handle: Any, length: int, reason: str) -> None:
        if end := self._correctable.pop(handle, None):
            self.queue.put(End(end.key, length, reason, end.preempted_at))

    def event(self, kind: str, **details: Any) -> None:
        if not self._closed and not self.queue.refusal:
            self.queue.put(Event(time.time(), kind, self.weights.version, details))

    def note_effect(self, effect: str) -> None:
        """Says once how recording changes this engine, and keeps that in the trace."""
        if effect not in self._effects:
            warn(effect)
            self._effects.append(effect)
            if self._report:
                self._describe_later(self._report)

    def flush_if_idle(self) -> None:
        if self.active and not self.open_rollouts:
            self.queue.mark_idle()

    def fail(self, error: Exception, unadmitted: int = 0) -> None:
        """A fault in a hook stops the recording, never the engine. What it costs is counted in the trace."""
        if not self._failure:
            give_up(f"this engine is NOT being recorded any more: {error!r}. {REPORT}")
            self.active = False
            self._failure = f"the recorder failed ({type(error).__name__})"
            self._cut_short(self._failure)
        if unadmitted:
            self.queue.drop(self._failure, unadmitted)

    @property
    def failure(self) -> str | None:
        return self._failure or self.queue.failure

    def close(self, timeout: float | None = CLOSE_SECONDS) -> None:
        """Rollouts still in flight stay in the trace as partial."""
        self._closed, self.active = True, False
        self.open_rollouts.clear()
        self.queue.close(timeout)

    def _describe_later(self, report: WorkerReport) -> None:
        self._report = report
        self.queue.describe_later(partial(self._describe, report, effects=self._effects[:]))

    def _cut_short(self, reason: str) -> None:
        """A rollout with a gap would be wrong, so those in flight end here."""
        for rollout in self.open_rollouts.values():
            self.queue.cut_short(rollout, reason)
        self.open_rollouts.clear()

    def _convert_prompt(self, token_ids: Sequence[int]) -> _Prompt:
        packed = struct.Struct(f"{len(token_ids)}i").pack(*token_ids)
        group = hashlib.sha256(packed).hexdigest()[:16]
        # By prompt, so that a group is kept or left out whole, on every engine alike.
        is_kept = int(group, 16) < self._options.rate * 2**64
        return _Prompt(token_ids[:], packed, group, is_kept)


def _harmless_salt(salt: str) -> str:
    """A salt can be a tenant's secret. Short numbers are weight versions, and a digest keeps the rest distinct."""
    if salt.isdigit() and len(salt) < 8:
        return str(salt)
    return hashlib.sha256(salt.encode(errors="replace")).hexdigest()[:16]
