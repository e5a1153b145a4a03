"""Records the V1 engine at its scheduler, which every front end and both model runners go through."""

from collections.abc import Callable, Iterable
from functools import cache
from time import time
from typing import Any

from msgspec import Struct

from rolltape.recorder.hooks import around, observe
from rolltape.recorder.options import RecordOptions
from rolltape.recorder.vllm import effects, stop_strings
from rolltape.recorder.vllm.effects import SamplingGuard
from rolltape.recorder.vllm.recorder import Recorder
from rolltape.recorder.worker.rpc import Workers, workers_of


def install() -> None:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.abstract import Executor

    V1Recorder.attach_on(EngineCore, "add_request")
    V1Recorder.hook_calls(EngineCore)
    observe(EngineCore, "shutdown", before=_close)
    if hasattr(EngineCore, "set_weight_version"):
        observe(EngineCore, "set_weight_version", before=_label)

    around(Executor, "determine_available_memory", effects.reserve_memory)
    stop_strings.install()


def _close(core: Any, *_: Any, **__: Any) -> None:
    if recorder := V1Recorder.attached(core):
        recorder.recording.close()


def _label(core: Any, weight_version: str) -> None:
    if recorder := V1Recorder.of(core):
        recorder.recording.weights.label(weight_version)


class _FinishedRequest(Struct, gc=False):
    request_id: str
    length: int
    reason: str
    has_stop_strings: bool


class V1Recorder(Recorder):
    @staticmethod
    def _config_of(engine: Any) -> Any:
        return engine.scheduler.vllm_config

    @staticmethod
    def _guard_sampling(engine: Any, options: RecordOptions) -> None:
        SamplingGuard.of(engine).top_k = options.top_k

    def _tokenizer(self) -> Any:
        return getattr(self.engine.structured_output_manager, "tokenizer", None)

    def _shares_thread_with_program(self) -> bool:
        return not hasattr(self.engine, "run_busy_loop")

    def _workers(self) -> Workers:
        return workers_of(self.engine.model_executor, self.config)

    def _effects(self) -> list[str]:
        return effects.effects_on(self.engine.model_executor, self.config) + SamplingGuard.of(self.engine).effects

    def _hook_scheduler(self) -> None:
        self._scheduler = scheduler = self.engine.scheduler
        self._last_rows: list[str] = []
        self._updating = False
        # Requests and their times. They are admitted together before the next step, which costs less than one by one.
        self._arrivals: list[tuple[Any, float]] = []
        # These wait for their step's tokens, which the scheduler hands out only afterwards.
        self._finished: list[_FinishedRequest] = []
        self._last_finished: list[_FinishedRequest] = []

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

    # A request arrives.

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
        role = getattr(self.config.kv_transfer_config, "kv_role", None)
        return bool(transfer.get("do_remote_decode")) or role == "kv_producer"

    # A step is scheduled.

    def _schedule(self, *args: Any, **kwargs: Any) -> Any:
        running = len(self._scheduler.running)
        if self._arrivals:
            self._admit_arrivals()
        scheduled = self._vllm_schedule(*args, **kwargs)

        recording = self.recording
        try:
            for new in scheduled.scheduled_new_reqs:
                self._start(new)
            if scheduled.total_num_scheduled_tokens and recording.active:
                self._before_step(running)
            # Stamped now: with asynchronous scheduling, an update can come before this step's output is collected.
            scheduled.rolltape_version = recording.weights.version
        except Exception as error:
            recording.fail(error)
        return scheduled

    def _start(self, new: Any) -> None:
        recording = self.recording
        if rollout := recording.open_rollouts.get(new.req_id):
            # Only the worker sees these parameters, so the client still gets exactly what it asked for.
            new.sampling_params = rollout.params or new.sampling_params
            recording.start(rollout, new.num_computed_tokens)
        if (lora := new.lora_request) and recording.active:
            recording.weights.adapter_requested(lora, getattr(lora, "load_inplace", False))

    def _preempted(self, request: Any, *_: Any, **__: Any) -> None:
        if not request.is_finished():
            self.recording.preempted(request.request_id, request.num_output_tokens)

    # Its tokens come back.

    def _update(self, scheduler_output: Any, model_runner_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._updating = True
        replies = self._vllm_update(scheduler_output, model_runner_output, *args, **kwargs)
        self._updating = False

        recording = self.recording
        try:
            if recording.open_rollouts:
                self._record_tokens(replies, scheduler_output, model_runner_output)
            if scheduler_output.total_num_scheduled_tokens and recording.active:
                recording.weights.after_step()
            if self._finished:
                self._record_ends()
            if not recording.open_rollouts:
                recording.flush_if_idle()
        except Exception as error:
            recording.fail(error)
        return replies

    def _record_tokens(self, replies: Any, scheduled: Any, sampled: Any) -> None:
        replies = replies.values() if isinstance(replies, dict) else (replies,)
        replied = 0
        for reply in replies:
            replied += len(reply.outputs)
        if not replied or sampled.logprobs is None:
            if any(name in self.recording.open_rollouts for name, _ in _delivered(replies)):
                raise NotImplementedError("the engine computed no logprobs for a recorded request")
            return
        token_ids, logprobs, ranks = sampled.logprobs[:3]

        # Nearly always, each request still in the engine got the one token in its row.
        rows = sampled.req_ids
        all_replied = replied == len(rows) or replied == len(rows) - self._rows_past_their_end(rows)
        if all_replied and len(token_ids) == len(rows) and not scheduled.scheduled_spec_decode_tokens:
            if rows != self._last_rows:
                self._last_rows = list(rows)
            rows = self._last_rows
        else:
            rows = self._delivered_rows(replies, sampled)

        self.recording.step(rows, scheduled.rolltape_version, token_ids, logprobs, ranks)

    def _rows_past_their_end(self, rows: list[str]) -> int:
        """Asynchronous scheduling samples once more for a request that has just ended."""
        names = (finished.request_id for finished in self._last_finished)
        return sum(name in rows and name not in self.recording.open_rollouts for name in names)

    def _delivered_rows(self, replies: Any, sampled: Any) -> list[str | None]:
        """Leaves out what the scheduler discarded: samples from partial prefills, rejected drafts, stale steps."""
        first_rows = getattr(sampled.logprobs, "cu_num_generated_tokens", None)
        row_of = {name: row for row, name in enumerate(sampled.req_ids)}

        rows: list[str | None] = [None] * len(sampled.logprobs[0])
        for name, count in _delivered(replies):
            row = row_of[name]
            if first_rows:
                rows[first_rows[row] : first_rows[row] + count] = [name] * count
            elif count == 1:
                rows[row] = name
            elif name in self.recording.open_rollouts:
                raise NotImplementedError("this vLLM gives no logprobs for speculative tokens")
        return rows

    # A request ends.

    def _free(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            reason = _finish_reason(request.status)
            stops = bool(request.sampling_params and request.sampling_params.stop)
            self._finished.append(_FinishedRequest(request.request_id, request.num_output_tokens, reason, stops))
        except Exception as error:
            self.recording.fail(error)
        return self._vllm_free(request, *args, **kwargs)

    def _record_ends(self) -> None:
        self._last_finished, self._finished = self._finished, []
        for one in self._last_finished:
            self.recording.end(one.request_id, one.length, one.reason, correctable=one.has_stop_strings)

    def _finish_requests(self, original: Callable[..., Any], request_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(request_ids, Iterable) and not isinstance(request_ids, str):
            request_ids = list(request_ids)
        self._admit_arrivals()
        result = original(request_ids, *args, **kwargs)

        try:
            if self._finished and not self._updating:
                self._record_ends()
            for request_id, length in stop_strings.notes_in(request_ids):
                self.recording.correct_end(request_id, length, "stop")
            if not self._updating:
                self.recording.flush_if_idle()
        except Exception as error:
            self.recording.fail(error)
        return result


@cache
def _finish_reason(status: Any) -> str:
    """vLLM spells it out through several Python calls."""
    return str(status.get_finished_reason(status))


def _delivered(replies: Any) -> list[tuple[str, int]]:
    """How many tokens each request got, if any."""
    outputs = (output for reply in replies for output in reply.outputs)
    return [(output.request_id, len(output.new_token_ids)) for output in outputs if output.new_token_ids]


def _why_unreplayable(request: Any) -> str | None:
    if getattr(request, "mm_features", None) or getattr(request, "mm_inputs", None):
        return "multimodal input"
    if getattr(request, "prompt_embeds", None) is not None:
        return "prompt embeddings"
    return "streaming input" if getattr(request, "resumable", False) else None
