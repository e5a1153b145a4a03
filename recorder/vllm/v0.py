"""Records the V0 engine, whose scheduler, sequences and first worker all live in one process."""

import copy
import weakref
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from math import inf
from pathlib import Path
from time import time
from typing import Any, NamedTuple

from rolltape.recorder.hooks import around, observe
from rolltape.recorder.options import RecordOptions
from rolltape.recorder.vllm.recorder import Recorder
from rolltape.recorder.vllm.sampling import GRAMMAR_KEY
from rolltape.recorder.worker.rpc import Workers

# In a forced replay, a token's logprobs carry one more entry under this id: the entropy, with the pick as its rank.
FORCED_ENTRY = -1


def has_v0() -> bool:
    """Without importing vLLM. Later releases keep V0's class names for V1, but not its scheduler."""
    package = find_spec("vllm")
    folders = (package and package.submodule_search_locations) or []
    return any(Path(folder, "core", "scheduler.py").exists() for folder in folders)


def install() -> None:
    if not has_v0():
        return
    from vllm.engine.llm_engine import LLMEngine
    from vllm.sequence import Sequence

    # With VLLM_USE_V1=1 in the environment, vLLM puts V1's class under this name.
    if LLMEngine.__module__.startswith("vllm.v1."):
        return

    observe(LLMEngine, "_create_sequence_group_with_sampling", after=_created)
    observe(Sequence, "append_token_id", before=_appending)
    V0Recorder.hook_calls(LLMEngine)

    asynchronous = import_module("vllm.engine.async_llm_engine")
    for module in (asynchronous, import_module("vllm.engine.multiprocessing.client")):
        if hasattr(module, "build_guided_decoding_logits_processor_async"):
            around(module, "build_guided_decoding_logits_processor_async", _keeping_grammar)


def _created(group: Any, engine: Any, request_id: str, seq: Any, sampling_params: Any, *_: Any, **__: Any) -> None:
    if recorder := V0Recorder.of(engine):
        recorder.admit(group, sampling_params)


def _appending(sequence: Any, token_id: int, logprobs: dict[int, Any], *_: Any, **__: Any) -> None:
    if recorder := getattr(sequence, "rolltape_recorder", lambda: None)():
        try:
            recorder.append(sequence, token_id, logprobs)
        except Exception as error:
            recorder.recording.fail(error)


async def _keeping_grammar(original: Callable[..., Any], sampling_params: Any, *args: Any, **kwargs: Any) -> Any:
    grammar = sampling_params.guided_decoding
    built = await original(sampling_params, *args, **kwargs)
    if grammar is not None:
        built.extra_args = (built.extra_args or {}) | {GRAMMAR_KEY: grammar}
    return built


def _undo_processors(params: Any) -> None:
    """V0 turns a bias and allowed ids into code, in the caller's own object, so they are read back from that code."""
    processors, params.logits_processors = params.logits_processors or [], []
    for processor in processors:
        kind = getattr(processor, "func", type(processor))
        if kind.__name__ == "logit_bias_logits_processor":
            params.logit_bias = processor.args[0]
        elif kind.__name__ == "AllowedTokenIdsLogitsProcessor":
            params.allowed_token_ids = sorted(processor.allowed_ids or (~processor.mask).nonzero()[:, 0].tolist())
        elif not kind.__module__.startswith(("vllm.model_executor.guided_decoding", "vllm.logits_process")):
            params.logits_processors.append(processor)


def _why_unreplayable(group: Any) -> str | None:
    if getattr(group.first_seq.data, "prompt_embeds", None) is not None:
        return "prompt embeddings"
    return "multimodal input" if group.multi_modal_data else None


def first_worker_of(engine: Any) -> Workers:
    """Not by RPC: while requests run, V0's other workers sit in a loop that answers none."""
    worker = engine.model_executor.driver_worker

    def call(method: Any, args: tuple[Any, ...]) -> list[Any]:
        return [getattr(worker, method)(*args) if isinstance(method, str) else method(worker, *args)]

    return Workers(call, hold_whole_model=engine.vllm_config.parallel_config.world_size == 1)


class _SampledToken(NamedTuple):
    handle: int
    token_ids: list[int]  # itself, then the top-k
    logprobs: list[float]
    rank: int


class V0Recorder(Recorder):
    @staticmethod
    def _config_of(engine: Any) -> Any:
        return engine.vllm_config

    def _tokenizer(self) -> Any:
        return self.engine.tokenizer and self.engine.get_tokenizer()

    @staticmethod
    def _guard_sampling(engine: Any, options: RecordOptions) -> None:
        """V0 computes logprobs in every step, asked or not, so its ranks already do the same."""

    def _shares_thread_with_program(self) -> bool:
        """The engines that serve step by themselves, and are reached through calls."""
        return type(self.engine).__name__ != "_AsyncLLMEngine" and not self.engine.process_request_outputs_callback

    def _workers(self) -> Workers:
        return first_worker_of(self.engine)

    def _effects(self) -> list[str]:
        return []

    def _hook_scheduler(self) -> None:
        self._sampled: list[_SampledToken] = []

        self.observe(self.engine, "reset_prefix_cache", after=self._cache_reset)
        self.observe(self.engine, "_process_model_outputs", after=self._flush)
        for scheduler in self.engine.scheduler:
            self.observe(scheduler, "schedule", before=self._scheduling, after=self._scheduled)
            self.observe(scheduler, "free_seq", after=self._freed)
        if hasattr(worker := self.engine.model_executor.driver_worker, "execute_method"):
            self.observe(worker, "execute_method", before=self._executing, after=self._executed)

    def admit(self, group: Any, asked: Any) -> None:
        """`asked` still has the grammar that the engine has turned into code."""
        try:
            sequence = group.first_seq
            resolved = copy.copy(group.sampling_params)
            resolved.guided_decoding = asked.guided_decoding
            _undo_processors(resolved)

            prompt = sequence.prompt_token_ids
            rollout = self.recording.admit(sequence.seq_id, group, time(), prompt, resolved, _why_unreplayable(group))
            if rollout:
                # The worker needs the engine's own parameters, with their code, and our number of logprobs.
                logprobs = (rollout.params or resolved).logprobs
                rollout.params = copy.copy(group.sampling_params)
                rollout.params.logprobs = logprobs
                # Weakly, since a finished sequence can outlive its engine.
                sequence.rolltape_recorder = weakref.ref(self)
                sequence.rolltape_asked = group.sampling_params.logprobs

            if group.lora_request:
                self.recording.weights.adapter_requested(group.lora_request, reloads=False)
        except Exception as error:
            self.recording.fail(error, unadmitted=group.first_seq.seq_id not in self.recording.open_rollouts)

    def append(self, sequence: Any, token_id: int, logprobs: dict[int, Any]) -> None:
        forced = logprobs.pop(FORCED_ENTRY, None)
        if rollout := self.recording.open_rollouts.get(sequence.seq_id):
            self.recording.start(rollout, sequence.data.get_num_cached_tokens())

            # The sampled token is listed even when it is outside the top-k.
            outside = len(logprobs) > rollout.params.logprobs
            top = sorted((entry.rank, token) for token, entry in logprobs.items() if token != token_id or not outside)
            tokens = [token_id, *(token for _, token in top[: rollout.top_k])]
            values = [logprobs[token].logprob for token in tokens]
            if forced:
                tokens.append(forced.rank)
                values.append(forced.logprob)
            self._sampled.append(_SampledToken(sequence.seq_id, tokens, values, logprobs[token_id].rank))

        # The client gets no more of them than it asked for.
        asked = sequence.rolltape_asked
        if asked is not None and len(logprobs) > asked:
            for token in [token for token, entry in logprobs.items() if token != token_id and entry.rank > asked]:
                del logprobs[token]

    def _flush(self, *_: Any, **__: Any) -> None:
        sampled, self._sampled = self._sampled, []
        if not sampled:
            return

        handles, tokens, values, ranks = zip(*sampled, strict=True)
        width = max(map(len, tokens))
        token_ids = [row + [-1] * (width - len(row)) for row in tokens]
        logprobs = [row + [-inf] * (width - len(row)) for row in values]

        self.recording.step(handles, self.recording.weights.version, token_ids, logprobs, ranks)
        if self.recording.active:
            self.recording.weights.after_step()

    def _scheduling(self) -> None:
        self._flush()
        self._running = sum(len(scheduler.running) + len(scheduler.swapped) for scheduler in self.engine.scheduler)

    def _scheduled(self, result: Any) -> None:
        inputs, outputs, _ = result
        if inputs and self.recording.active:
            self._before_step(self._running)

        for metadata, scheduled in zip(inputs, outputs.scheduled_seq_groups, strict=True):
            rollout = self.recording.open_rollouts.get(scheduled.seq_group.first_seq.seq_id)
            # Only the worker sees these parameters, so a client that asked for no logprobs gets none.
            if rollout and hasattr(metadata, "sampling_params"):
                metadata.sampling_params = rollout.params

        for group in outputs.ignored_seq_groups:
            self._freed(None, group.first_seq)

    def _freed(self, _: Any, sequence: Any) -> None:
        if sequence.is_finished():
            self._flush()
            reason = sequence.status.get_finished_reason(sequence.status)
            self.recording.end(sequence.seq_id, sequence.get_output_len(), reason)
            self.recording.flush_if_idle()
        else:
            self.recording.preempted(sequence.seq_id, sequence.get_output_len())

    def _executing(self, method: Any, *_: Any, **__: Any) -> None:
        if method != "execute_model":
            self.before_call()

    def _executed(self, _: Any, method: Any, *args: Any, **kwargs: Any) -> None:
        if method != "execute_model":
            self.after_call(method, args, kwargs)
