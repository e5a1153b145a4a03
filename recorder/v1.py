"""Records the V1 engine at its scheduler, which every front end and both model runners go through."""

import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import repeat
from time import perf_counter
from typing import Any

import numpy as np

from rolltape.recorder import stop_strings
from rolltape.recorder.adapter import Adapter
from rolltape.recorder.hooks import around, observe
from rolltape.recorder.probe import Facts, probe
from rolltape.recorder.recording import Flight
from rolltape.traces.columns import Array

_UNRECORDED, _GONE = -1, -2
_CORRECTABLE_ENDS = 4096


def install() -> None:
    from vllm.v1.engine.core import EngineCore, EngineCoreProc

    loads_plugins = "load_general_plugins" in EngineCore.__init__.__code__.co_names
    observe(EngineCore, "add_request", before=lambda core, *_, **__: V1Adapter.of(core))
    observe(EngineCore, "shutdown", before=_close)
    if hasattr(EngineCore, "set_weight_version"):
        observe(EngineCore, "set_weight_version", before=_label)
    V1Adapter.hook_calls(EngineCore)
    stop_strings.install()
    if not loads_plugins:
        global _run_engine_core
        _run_engine_core, EngineCoreProc.run_engine_core = EngineCoreProc.run_engine_core, staticmethod(run_engine_core)


_run_engine_core: Callable[..., None]


def run_engine_core(*args: Any, **kwargs: Any) -> None:
    """0.8's engine core loads no plugins. A spawned one imports this function to run it, and so gets the hooks."""
    from rolltape.recorder import plugin

    plugin.install()
    _run_engine_core(*args, **kwargs)


def _close(core: Any, *_: Any, **__: Any) -> None:
    if adapter := V1Adapter.attached(core):
        adapter.recording.close()


def _label(core: Any, weight_version: str) -> None:
    if adapter := V1Adapter.of(core):
        adapter.recording.weights.label(weight_version)


class V1Adapter(Adapter):
    @staticmethod
    def _config(engine: Any) -> Any:
        return engine.scheduler.vllm_config

    def _tokenizer(self) -> Any:
        return getattr(self.engine.structured_output_manager, "tokenizer", None)

    def _probe(self, known_fingerprint: int | None) -> Facts:
        facts: Facts = self.engine.model_executor.collective_rpc(probe, args=(known_fingerprint,))[0]
        return facts

    def _hook(self) -> None:
        self._scheduler = scheduler = self.engine.scheduler
        self._keys: dict[str, int] = {}
        self._keys_of = self.recording.flights
        self._last_rows: tuple[list[str], Array, int] | None = None
        self._recently_ended = OrderedDict[str, Flight]()
        self.observe(scheduler, "add_request", after=self._added)
        self.observe(scheduler, "schedule", before=self._scheduling, after=self._scheduled)
        self.observe(scheduler, "update_from_output", after=self._stepped)
        self.observe(scheduler, "reset_prefix_cache", after=self._cache_reset)
        around(scheduler, "finish_requests", self._finish_requests)
        if hasattr(scheduler, "_preempt_request"):
            self.observe(scheduler, "_preempt_request", before=self._preempted)
        else:
            self.observe(scheduler.kv_cache_manager, "free", before=self._preempted)

    def _added(self, _: Any, request: Any) -> None:
        request_id, params = request.request_id, request.sampling_params
        # A pooling request samples nothing, and a streaming session's later inputs are not new requests.
        if params is None or self._scheduler.requests.get(request_id) is not request:
            return
        prompt = request.prompt_token_ids or []
        flight = self.recording.admit(request_id, request, prompt, params, _why_unreplayable(request))
        self._keys[request_id] = flight.key if flight else _UNRECORDED
        self._last_rows = None

    def _scheduling(self, *_: Any, **__: Any) -> None:
        self._began, self._running = perf_counter(), len(self._scheduler.running)

    def _scheduled(self, output: Any, *_: Any, **__: Any) -> None:
        recording = self.recording
        for new in output.scheduled_new_reqs:
            if flight := recording.flights.get(new.req_id):
                # Only the worker sees these parameters, so the client still gets exactly what it asked for.
                new.sampling_params = flight.params
                recording.start(flight, new.num_computed_tokens)
            if new.lora_request and recording.active:
                recording.weights.adapter_loaded(new.lora_request, getattr(new.lora_request, "load_inplace", False))
        if output.total_num_scheduled_tokens and recording.active:
            recording.weights.before_step(self._began, self._running)
        # Stamped now: with asynchronous scheduling, an update can come before this step's output is collected.
        output.rolltape_version = recording.weights.version

    def _stepped(self, replies: Any, scheduler_output: Any, model_runner_output: Any) -> None:
        recording = self.recording
        if recording.flights:
            by_client = replies.values() if isinstance(replies, dict) else [replies]
            self._record_tokens([reply.outputs for reply in by_client], scheduler_output, model_runner_output)
        if self._scheduler.finished_req_ids:
            self._end_finished()
        if scheduler_output.total_num_scheduled_tokens:
            recording.weights.step_ended()

    def _record_tokens(self, delivered: list[list[Any]], scheduled: Any, sampled: Any) -> None:
        count = sum(map(len, delivered))
        if not count or sampled.logprobs is None:
            flights = self.recording.flights
            if any(output.new_token_ids and output.request_id in flights for batch in delivered for output in batch):
                raise NotImplementedError("the engine computed no logprobs for a recorded request")
            return
        token_ids, logprobs, ranks = sampled.logprobs[:3]
        keys, expected = self._row_keys(sampled.req_ids)
        # Nearly always, each request still in the engine got the one token in its row.
        if count != expected or len(token_ids) != len(keys) or scheduled.scheduled_spec_decode_tokens:
            keys = self._delivered_keys(delivered, sampled)
        self.recording.step(keys, scheduled.rolltape_version, token_ids, logprobs, ranks)

    def _row_keys(self, request_ids: list[str]) -> tuple[Array, int]:
        """The key of each row's rollout, and how many of the rows' requests the engine still has."""
        self._forget_unrecorded()
        if not self._last_rows or request_ids != self._last_rows[0]:
            found = list(map(self._keys.get, request_ids, repeat(_GONE)))
            # struct converts a list several times faster than numpy does.
            keys = np.frombuffer(struct.pack(f"{len(found)}i", *found), np.int32)
            self._last_rows = (list(request_ids), keys, len(found) - (keys == _GONE).tobytes().count(1))
        return self._last_rows[1:]

    def _forget_unrecorded(self) -> None:
        """After a recording has let go of its rollouts, or another has begun, their keys must not be used again."""
        if self._keys_of is not self.recording.flights:
            self._keys_of = flights = self.recording.flights
            self._keys = {name: flights[name].key if name in flights else _UNRECORDED for name in self._keys}
            self._recently_ended.clear()
            self._last_rows = None

    def _delivered_keys(self, delivered: list[list[Any]], sampled: Any) -> Array:
        """Leaves out what the scheduler discarded: samples from partial prefills, rejected drafts, stale steps."""
        first_rows = getattr(sampled.logprobs, "cu_num_generated_tokens", None) or range(len(sampled.req_ids))
        first_row_of = dict(zip(sampled.req_ids, first_rows, strict=False))
        keys = [_UNRECORDED] * len(sampled.logprobs[0])
        for outputs in delivered:
            for output in outputs:
                if (count := len(output.new_token_ids)) and output.request_id in self.recording.flights:
                    row = first_row_of[output.request_id]
                    if count > 1 and isinstance(first_rows, range):
                        raise NotImplementedError("this vLLM gives no logprobs for speculative tokens")
                    keys[row : row + count] = [self._keys[output.request_id]] * count
        return np.array(keys, np.int32)

    def _end_finished(self) -> None:
        for request_id in self._scheduler.finished_req_ids:
            current = self._scheduler.requests.get(request_id)
            # An id can be in use again already.
            if (current and not current.is_finished()) or self._keys.pop(request_id, None) is None:
                continue
            self._last_rows = None
            if flight := self.recording.flights.get(request_id):
                request, flight.request = flight.request, None
                self.recording.end(request_id, request.num_output_tokens, str(request.get_finished_reason()))
                if request.sampling_params.stop:
                    self._recently_ended[request_id] = flight
                    if len(self._recently_ended) > _CORRECTABLE_ENDS:
                        self._recently_ended.popitem(last=False)

    def _finish_requests(self, original: Callable[..., Any], request_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(request_ids, Iterable) and not isinstance(request_ids, str):
            request_ids = list(request_ids)
        result = original(request_ids, *args, **kwargs)
        try:
            self._end_finished()
            self._forget_unrecorded()
            for request_id, length in stop_strings.notes_in(request_ids):
                if flight := self._recently_ended.pop(request_id, None):
                    self.recording.correct_end(flight, length, "stop")
        except Exception as error:
            self.recording.fail(error)
        return result

    def _preempted(self, request: Any, *_: Any, **__: Any) -> None:
        if not request.is_finished():
            self.recording.preempted(request.request_id, request.num_output_tokens)


def _why_unreplayable(request: Any) -> str | None:
    if getattr(request, "mm_features", None) or getattr(request, "mm_inputs", None):
        return "multimodal input"
    if getattr(request, "prompt_embeds", None) is not None:
        return "prompt embeddings"
    return "streaming input" if getattr(request, "resumable", False) else None
