"""Starts vLLM in this process, and changes its weights."""

import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rolltape.recorder import plugin
from rolltape.recorder.arguments import publish
from rolltape.recorder.describe import logprobs_mode
from rolltape.recorder.probe import Facts, probe
from rolltape.replayer import identity
from rolltape.replayer.job import Job, Reporter
from rolltape.replayer.vllm_backend import weights
from rolltape.replayer.vllm_backend.arguments import fit_arguments, set_variables, take_head_dtype
from rolltape.replayer.vllm_backend.schedulers import Scheduler, V0Scheduler
from rolltape.replayer.vllm_backend.timeline import Timeline
from rolltape.traces.errors import RolltapeError
from rolltape.traces.identity import tokenizer_digest


class LiveEngine:
    def __init__(self, llm: Any, job: Job, timeline: Timeline) -> None:
        self.front = llm.llm_engine
        self.is_v0 = not hasattr(self.front, "engine_core")
        self.core = self.front if self.is_v0 else self.front.engine_core.engine_core
        self.config = self.front.vllm_config
        self.scheduler = V0Scheduler(self.core.scheduler[0]) if self.is_v0 else Scheduler(self.core.scheduler)
        self.tokenizer = None if self.config.model_config.skip_tokenizer_init else llm.get_tokenizer()
        self.version = timeline.versions[0]
        self._job = job
        self._timeline = timeline
        self._adapter_links = tempfile.TemporaryDirectory()
        self._adapters: dict[str, Any] = {}

    def on_workers(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The first worker's result."""
        if self.is_v0:
            self.core.model_executor.stop_remote_worker_execution_loop()
        return self.core.model_executor.collective_rpc(function, args=arguments)[0]

    def facts(self) -> Facts:
        facts: Facts = self.on_workers(probe)
        return facts

    def switch_to(self, version: int) -> None:
        old, self.version = self.version, version
        if self._timeline.checkpoint(version) != self._timeline.checkpoint(old):
            self.on_workers(weights.load_checkpoint, weights.checkpoint_files(self._timeline.checkpoint(version)))
        if adapter := self._timeline.adapter(version):
            for lora in self._adapters.values():
                Path(lora.lora_path).unlink()
                Path(lora.lora_path).symlink_to(Path(adapter).resolve())
                self.front.remove_lora(lora.lora_int_id)
        self.check_weights()

    def lora_request(self, recorded: dict[str, Any]) -> Any:
        """Through a link, so that an update can swap the adapter under rollouts in flight."""
        from vllm.lora.request import LoRARequest

        name = str(recorded.get("name"))
        if name not in self._adapters:
            folder = Path(self._timeline.adapter(self.version) or str(recorded.get("path")))
            if not (folder / "adapter_model.safetensors").is_file():
                raise ValueError(f"its LoRA adapter is not at {folder}; name it with --weights")
            number = len(self._adapters) + 1
            link = Path(self._adapter_links.name) / str(number)
            link.symlink_to(folder.resolve())
            self._adapters[name] = LoRARequest(name, number, str(link))
        return self._adapters[name]

    def check_weights(self) -> None:
        facts, in_float16 = self.facts(), str(self.config.model_config.dtype) == "torch.float16"
        checkpoint = self._timeline.checkpoint(self.version)
        identity.check_weights(
            self._job, self.version, checkpoint, in_float16, facts.weights_digest, facts.part_digests
        )


def start_engine(job: Job, timeline: Timeline, reporter: Reporter) -> LiveEngine:
    set_variables(job)
    fitted, lost = fit_arguments(job)
    plugin.install()
    without_tokenizer = bool(job.recorded.config.get("model_config.skip_tokenizer_init"))
    defaults = {"tokenizer": job.model, "skip_tokenizer_init": without_tokenizer}
    arguments: dict[str, Any] = defaults | fitted | {"model": timeline.checkpoint(timeline.versions[0])}
    float32_head = take_head_dtype(arguments)
    if float32_head and weights.has_float32_head():
        arguments["hf_overrides"] = arguments.get("hf_overrides", {}) | {"head_dtype": "float32"}
    if len(set(map(timeline.checkpoint, timeline.versions))) > 1:
        weights.keep_reloadable()
    if job.mode == "score" and not _can_limit_cache_hits():
        arguments["enable_prefix_caching"] = False

    engine = LiveEngine(_construct(arguments), job, timeline)
    publish(engine.config, fitted | {"model": job.model})
    if float32_head and not weights.has_float32_head():
        engine.on_workers(weights.use_float32_head)
    if engine.tokenizer:
        name = engine.config.model_config.tokenizer
        identity.check_tokenizer(job, name, tokenizer_digest(engine.tokenizer.get_vocab()))
    engine.check_weights()
    if lost.get("logprobs_mode") == logprobs_mode(engine.config, "V0" if engine.is_v0 else None):
        del lost["logprobs_mode"]
    for name, value in lost.items():
        reporter.not_reproduced(f"the engine argument {name}={value}")
    return engine


def _construct(arguments: dict[str, Any]) -> Any:
    from vllm import LLM, __version__

    try:
        return LLM(**arguments)
    except (ValueError, TypeError, OSError) as error:
        raise RolltapeError(f"vLLM {__version__} could not start: {str(error)[:800]}") from error


def _can_limit_cache_hits() -> bool:
    from vllm.v1.request import Request

    return "block_hasher" in inspect.signature(Request).parameters
