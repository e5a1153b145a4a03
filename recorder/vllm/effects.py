"""What asking for logprobs does to a V1 engine. What can be prevented is, and the rest is put into words."""

import os
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from rolltape.recorder.hooks import observe
from rolltape.recorder.vllm.sampling import asking_for_logprobs, wants_logprobs
from rolltape.recorder.worker.kernels import keep_fused_sampler
from rolltape.recorder.worker.rpc import runs_in_lockstep, workers_of

# Model Runner V1 keeps one float32 copy of the logits for logprobs, and three in a speculative step.
_COPIES, _SPECULATIVE_COPIES = 1, 3
_FLOAT32_BYTES = 4
# The KV cache keeps room for this many of the longest requests, so that the engine starts whenever it would have.
_LONGEST_REQUESTS = 2

# A replay sets this variable, since it asks for logprobs too.
IS_REPLAY = "ROLLTAPE_REPLAY"
BY_HAND = (
    "The program steps the engine itself, and could write to the weights between any two steps. "
    "They are fingerprinted before each, which slows the engine. LLM.generate and AsyncLLM avoid that."
)


class SamplingGuard:
    """Keeps the recorder's wish for logprobs from changing what an engine samples. Every rank of torchrun has one."""

    def __init__(self, engine: Any) -> None:
        self.top_k = 0
        self.effects: list[str] = []
        self._scheduler = engine.scheduler

        config = engine.scheduler.vllm_config
        self._in_lockstep = runs_in_lockstep(config)
        # This runner leaves its fused sampler in a step that needs processed logprobs.
        self._keeps_fused = _uses_runner_v2(config) and str(config.model_config.logprobs_mode).startswith("processed")

        if self._keeps_fused:
            failure = workers_of(engine.model_executor, config).run(keep_fused_sampler)
            if failure:
                self.effects.append("Requests that asked for no logprobs are sampled without vLLM's fused sampler.")
        if self._keeps_fused or self._in_lockstep:
            observe(self._scheduler, "schedule", after=self._scheduled)

    @classmethod
    def of(cls, engine: Any) -> "SamplingGuard":
        if not hasattr(engine, "rolltape_guard"):
            engine.rolltape_guard = cls(engine)
        guard: SamplingGuard = engine.rolltape_guard
        return guard

    def _scheduled(self, output: Any, *_: Any, **__: Any) -> None:
        # Every rank asks for every request, whatever the first goes on to keep, and even once it has stopped.
        for new in output.scheduled_new_reqs if self._in_lockstep else ():
            if params := new.sampling_params:
                new.sampling_params = asking_for_logprobs(params, self.top_k)[1] or params

        if self._keeps_fused:
            asked = (self._scheduler.requests[name].sampling_params for name in output.num_scheduled_tokens)
            output.rolltape_unasked = not any(map(wants_logprobs, asked))


def logprob_bytes(config: Any) -> int:
    """What vLLM's own profile of memory leaves out. Model Runner V2 computes logprobs without a copy."""
    if _uses_runner_v2(config):
        return 0

    scheduler, speculation = config.scheduler_config, config.speculative_config
    rows = min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens)
    rows *= _SPECULATIVE_COPIES * (1 + speculation.num_speculative_tokens) if speculation else _COPIES
    return int(rows * config.model_config.get_vocab_size() * _FLOAT32_BYTES)


def reserve_memory(determine_available: Callable[[Any], list[int]], executor: Any) -> list[int]:
    """From the bytes that each worker has free, to those that its KV cache may take."""
    available = determine_available(executor)
    # If this fails, the engine starts all the same, and `effects_on` says what is not reserved.
    with suppress(Exception):
        if os.environ.get("ROLLTAPE_RECORD") or IS_REPLAY in os.environ:
            return _less_logprobs(executor, available)
    return available


def _less_logprobs(executor: Any, available: list[int]) -> list[int]:
    config = executor.vllm_config
    if config.device_config.device_type == "cpu" or _has_fixed_cache(config) or not logprob_bytes(config):
        return available

    longest = (
        sum(layer.max_memory_usage_bytes(config) for layer in layers.values())
        for layers in executor.get_kv_cache_specs()
    )
    spare = min(room - _LONGEST_REQUESTS * needed for room, needed in zip(available, longest, strict=True))

    executor.rolltape_reserved = max(0, min(logprob_bytes(config), spare))
    return [room - executor.rolltape_reserved for room in available]


def effects_on(executor: Any, config: Any) -> list[str]:
    """A sentence for each way in which a recorded V1 engine differs, as far as its configuration tells."""
    effects = []
    needed, reserved = logprob_bytes(config), getattr(executor, "rolltape_reserved", 0)
    if reserved:
        effects.append(f"The KV cache is {reserved / 2**20:,.0f} MiB smaller, to leave room for logprobs.")
    if needed > reserved and config.device_config.device_type != "cpu":
        effects.append(
            f"Logprobs can take up to {(needed - reserved) / 2**20:,.0f} MiB of device memory that is not reserved. "
            "If it runs out, lower max_num_seqs."
        )

    if config.speculative_config and _logprobs_stop_speculation():
        effects.append(
            "This vLLM does not speculate for a request with logprobs, so recorded ones decode without it. "
            "Record a share of them with --rate, or upgrade vLLM."
        )

    if os.environ.get("VLLM_USE_RUST_FRONTEND") == "auto":
        effects.append(
            "With a plugin installed, VLLM_USE_RUST_FRONTEND=auto gives the Python front end. Use 1 instead."
        )
    return effects


def _uses_runner_v2(config: Any) -> bool:
    return bool(getattr(config, "use_v2_model_runner", os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1"))


def _has_fixed_cache(config: Any) -> bool:
    """The user has then done the sums, and gets the cache that they asked for."""
    cache = config.cache_config
    return bool(getattr(cache, "kv_cache_memory_bytes", None) or cache.num_gpu_blocks_override)


def _logprobs_stop_speculation() -> bool:
    return any(name.startswith("is_spec_decode_") for name in vars(import_module("vllm.v1.spec_decode.utils")))
