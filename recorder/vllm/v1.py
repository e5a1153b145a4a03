"""Records the V1 engine at its scheduler, which every front end and both model runners go through."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from time import time
from typing import Any

from rolltape.recorder.hooks import around, observe
from rolltape.recorder.options import RecordOptions
from rolltape.recorder.vllm import effects, stop_strings
from rolltape.recorder.vllm.recorder import Recorder
from rolltape.recorder.vllm.recording import Recording, ReplayMode, asking_for_logprobs
from rolltape.recorder.worker import kernels
from rolltape.recorder.worker.rpc import Workers, runs_in_lockstep, workers_of


def install() -> None:
    from vllm.v1.engine.core import EngineCore, EngineCoreProc
    from vllm.v1.executor.abstract import Executor

    loads_plugins = "load_general_plugins" in EngineCore.__init__.__code__.co_names
    V1Recorder.attach_on(EngineCore, "add_request")
    observe(EngineCore, "shutdown", before=_close)
    if hasattr(EngineCore, "set_weight_version"):
        observe(EngineCore, "set_weight_version", before=_label)
    V1Recorder.hook_calls(EngineCore)
    around(Executor, "determine_available_memory", _reserve_memory)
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


def _reserve_memory(original: Callable[[Any], list[int]], executor: Any) -> list[int]:
    available = original(executor)
    # If this fails, the engine starts all the same, and `effects_on` says what is not reserved.
    with suppress(Exception):
        if os.environ.get("ROLLTAPE_RECORD") or effects.IS_REPLAY in os.environ:
            return effects.reserve_memory(executor, available)
    return available


def _close(core: Any, *_: Any, **__: Any) -> None:
    if adapter := V1Recorder.attached(core):
        adapter.recording.close()


def _label(core: Any, weight_version: str) -> None:
    if adapter := V1Recorder.of(core):
        adapter.recording.weights.label(weight_version)


class Asker:
    """Keeps the recorder's wish for logprobs from changing what an engine samples. Every rank of torchrun has one."""

    def __init__(self, engine: Any) -> None:
        self.top_k = 0
        self.effects: list[str] = []
        self._scheduler, config = engine.scheduler, engine.scheduler.vllm_config
        self._in_lockstep = runs_in_lockstep(config)
        self._keeps_fused_sampler = effects.leaves_fused_sampler(config)
        if self._keeps_fused_sampler and workers_of(engine.model_executor, config).run(kernels.keep_fused_sampler):
            self.effects.append("Requests that asked for no logprobs are sampled without vLLM's fused sampler.")
        if self._keeps_fused_sampler or self._in_lockstep:
            observe(self._scheduler, "schedule", after=self._scheduled)

    @classmethod
    def of(cls, engine: Any) -> "Asker":
        if not hasattr(engine, "rolltape_asker"):
            engine.rolltape_asker = cls(engine)
        asker: Asker = engine.rolltape_asker
        return asker

    def _scheduled(self, output: Any, *_: Any, **__: Any) -> None:
        # Every rank asks for every request, whatever the first goes on to keep, and even once it has stopped.
        for new in output.scheduled_new_reqs if self._in_lockstep else ():
            if params := new.sampling_params:
                new.sampling_params = asking_for_logprobs(params, self.top_k)[1] or params
        if self._keeps_fused_sampler:
            asked = (self._scheduler.requests[name].sampling_params for name in output.num_scheduled_tokens)
            output.rolltape_unasked = not any(map(_wants_logprobs, asked))


def _wants_logprobs(params: Any) -> bool:
    return bool(params and (params.logprobs is not None or getattr(params, "logprob_token_ids", None)))


class V1Recorder(Recorder):
    @staticmethod
    def _config(engine: Any) -> Any:
        return engine.scheduler.vllm_config

    def _tokenizer(self) -> Any:
        return getattr(self.engine.structured_output_manager, "tokenizer", None)

    @classmethod
    def _follow_first_rank(cls, engine: Any, settings: RecordOptions) -> None:
        Asker.of(engine).top_k = settings.top_k

    def _shares_thread_with_program(self) -> bool:
        return not hasattr(self.engine, "run_busy_loop")

    def _workers(self) -> Workers:
        return workers_of(self.engine.model_executor, self._config(self.engine))

    def _effects(self) -> list[str]:
        return effects.effects_on(self.engine.model_executor, self._config(self.engine)) + Asker.of(self.engine).effects

    def _begin(self, settings: RecordOptions, replay: ReplayMode) -> Recording:
        if not replay:
            Asker.of(self.engine).top_k = settings.top_k
        return super()._begin(settings, replay)

    def _hook(self) -> None:
        self._scheduler = scheduler = self.engine.scheduler
        self._rows: list[str] = []
        self._updating = False
        # Requests are admitted together before the next step, which costs less than one by one.
        self._arrivals: list[tuple[Any, float]] = []
        # Ends wait for their step's tokens, which the scheduler hands out only afterwards.
        self._ends: list[tuple[str, int, str, bool]] = []
        self._last_ends = self._ends[:]
        self.observe(scheduler, "reset_prefix_cache", after=self._cache_reset)
        around(scheduler, "finish_requests", self._finish_requests)
        if hasattr(scheduler, "_preempt_request"):
            self.observe(scheduler, "_preempt_request", before=self._preempted)
        else:
            self.observe(scheduler.kv_cache_manager, "free", before=self._preempted)
        # These run for every step or request, so they go without the cost of a general wrapper.
        self._vllm_add, scheduler.add_request = scheduler.add_request, self._add
        self._vllm_free, scheduler._free_request = scheduler._free_request, self._free
        self._vllm_schedule, scheduler.schedule = scheduler.schedule, self._schedule
        self._vllm_update, scheduler.update_from_output = scheduler.update_from_output, self._update

    def _add(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._vllm_add(request, *args, **kwargs)
        self._arrivals.append((request, time()))
        return result

    def _admit_arrivals(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        for request, arrived in arrivals:
            try:
                request_id, params = request.request_id, request.sampling_params
                # A pooling request samples nothing, and a streaming session's later inputs are not new requests.
                is_new = params is not None and self._scheduler.requests.get(request_id) is request
                if is_new and not (params.max_tokens == 1 and self._only_prefills(params)):
                    prompt = request.prompt_token_ids or []
                    self.recording.admit(request_id, request, arrived, prompt, params, _why_unreplayable(request))
            except Exception as error:
                self.recording.fail(error, unadmitted=1)

    def _only_prefills(self, params: Any) -> bool:
        """With disaggregated prefill, this engine's one token is thrown away, and another samples the rollout."""
        transfer = (params.extra_args or {}).get("kv_transfer_params") or {}
        role = getattr(self._config(self.engine).kv_transfer_config, "kv_role", None)
        return bool(transfer.get("do_remote_decode")) or role == "kv_producer"

    def _schedule(self, *args: Any, **kwargs: Any) -> Any:
        running = len(self._scheduler.running)
        if self._arrivals:
            self._admit_arrivals()
        output = self._vllm_schedule(*args, **kwargs)
        recording = self.recording
        try:
            if output.scheduled_new_reqs:
                self._start(output.scheduled_new_reqs)
            if output.total_num_scheduled_tokens and recording.active:
                self._before_step(running)
            # Stamped now: with asynchronous scheduling, an update can come before this step's output is collected.
            output.rolltape_version = recording.weights.version
        except Exception as error:
            recording.fail(error)
        return output

    def _start(self, scheduled: list[Any]) -> None:
        recording = self.recording
        for new in scheduled:
            if flight := recording.flights.get(new.req_id):
                # Only the worker sees these parameters, so the client still gets exactly what it asked for.
                new.sampling_params = flight.params or new.sampling_params
                recording.start(flight, new.num_computed_tokens)
            if (lora := new.lora_request) and recording.active:
                recording.weights.adapter_requested(lora, getattr(lora, "load_inplace", False))

    def _update(self, scheduler_output: Any, model_runner_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._updating = True
        replies = self._vllm_update(scheduler_output, model_runner_output, *args, **kwargs)
        self._updating, recording = False, self.recording
        try:
            if recording.flights:
                self._record_tokens(replies, scheduler_output, model_runner_output)
            if scheduler_output.total_num_scheduled_tokens and recording.active:
                recording.weights.step_ended()
            if self._ends:
                self._record_ends()
            if not recording.flights:
                recording.rest_if_idle()
        except Exception as error:
            recording.fail(error)
        return replies

    def _record_tokens(self, replies: Any, scheduled: Any, sampled: Any) -> None:
        replies = replies.values() if isinstance(replies, dict) else (replies,)
        count = 0
        for reply in replies:
            count += len(reply.outputs)
        logprobs, rows = sampled.logprobs, sampled.req_ids
        if not count or logprobs is None:
            if any(name in self.recording.flights for name, _ in _delivered(replies)):
                raise NotImplementedError("the engine computed no logprobs for a recorded request")
            return
        # Nearly always, each request still in the engine got the one token in its row.
        if (
            (count != len(rows) and count != len(rows) - self._rows_past_their_end(rows))
            or len(logprobs[0]) != len(rows)
            or scheduled.scheduled_spec_decode_tokens
        ):
            rows = self._delivered_rows(replies, sampled)
        elif rows == self._rows:
            rows = self._rows
        else:
            rows = self._rows = list(rows)
        self.recording.step(rows, scheduled.rolltape_version, logprobs[0], logprobs[1], logprobs[2])

    def _rows_past_their_end(self, rows: list[str]) -> int:
        """Asynchronous scheduling samples once more for a request that has just ended."""
        names = (end[0] for end in self._last_ends)
        return sum(name in rows and name not in self.recording.flights for name in names)

    def _delivered_rows(self, replies: Any, sampled: Any) -> list[str | None]:
        """Leaves out what the scheduler discarded: samples from partial prefills, rejected drafts, stale steps."""
        first_rows = getattr(sampled.logprobs, "cu_num_generated_tokens", None)
        rows: list[str | None] = [None] * len(sampled.logprobs[0])
        row_of = {name: row for row, name in enumerate(sampled.req_ids)}
        for name, count in _delivered(replies):
            row = row_of[name]
            if first_rows:
                rows[first_rows[row] : first_rows[row] + count] = [name] * count
            elif count == 1:
                rows[row] = name
            elif name in self.recording.flights:
                raise NotImplementedError("this vLLM gives no logprobs for speculative tokens")
        return rows

    def _free(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            params, reason = request.sampling_params, _finish_reason(request.status)
            self._ends.append((request.request_id, request.num_output_tokens, reason, bool(params and params.stop)))
        except Exception as error:
            self.recording.fail(error)
        return self._vllm_free(request, *args, **kwargs)

    def _record_ends(self) -> None:
        self._last_ends, self._ends = self._ends, []
        for request_id, length, reason, stops_on_text in self._last_ends:
            if (end := self.recording.end(request_id, length, reason)) and stops_on_text:
                self.recording.keep_correctable(request_id, end)

    def _finish_requests(self, original: Callable[..., Any], request_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(request_ids, Iterable) and not isinstance(request_ids, str):
            request_ids = list(request_ids)
        self._admit_arrivals()
        result = original(request_ids, *args, **kwargs)
        try:
            if self._ends and not self._updating:
                self._record_ends()
            for request_id, length in stop_strings.notes_in(request_ids):
                self.recording.correct_end(request_id, length, "stop")
            if not self._updating:
                self.recording.rest_if_idle()
        except Exception as error:
            self.recording.fail(error)
        return result

    def _preempted(self, request: Any, *_: Any, **__: Any) -> None:
        if not request.is_finished():
            self.recording.preempted(request.request_id, request.num_output_tokens)


@cache
def _finish_reason(status: Any) -> str:
    """vLLM spells it out through several Python calls."""
    return str(status.get_finished_reason(status))


def _delivered(replies: Any) -> list[tuple[str, int]]:
    """How many tokens each request got, if any."""
    return [(o.request_id, len(o.new_token_ids)) for reply in replies for o in reply.outputs if o.new_token_ids]


def _why_unreplayable(request: Any) -> str | None:
    if getattr(request, "mm_features", None) or getattr(request, "mm_inputs", None):
        return "multimodal input"
    if getattr(request, "prompt_embeds", None) is not None:
        return "prompt embeddings"
    return "streaming input" if getattr(request, "resumable", False) else None
