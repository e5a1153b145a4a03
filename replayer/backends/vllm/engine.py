"""Starts vLLM in this process, and changes its weights."""

import inspect
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rolltape.recorder import plugin
from rolltape.recorder.vllm.settings import describe, engine_variables, logprobs_mode, publish
from rolltape.recorder.vllm.v0 import first_worker_of
from rolltape.recorder.worker.rpc import WorkerReport, workers_of
from rolltape.replayer.backends import identity
from rolltape.replayer.backends.identity import report_engine
from rolltape.replayer.backends.vllm import weights
from rolltape.replayer.backends.vllm.arguments import fit_arguments, set_variables, take_head_dtype
from rolltape.replayer.backends.vllm.params import sampling_params
from rolltape.replayer.backends.vllm.schedulers import Scheduler, V0Scheduler
from rolltape.replayer.job import Job
from rolltape.replayer.options import list_settings
from rolltape.replayer.reports import Reporter
from rolltape.traces.dtypes import dtype_name
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.identity import tokenizer_digest

# The same request gives the same bits, but for kernels that add in any order: a step or two of bfloat16 logits.
_SAME_LOGPROBS = 0.3


@dataclass
class _LoadedAdapter:
    recorded: dict[str, Any]
    request: Any  # its path is a link, so that an update can swap the adapter under rollouts in flight
    folder: str | None = None
    version: int | None = None  # for which `folder` was looked up


class LiveEngine:
    def __init__(self, llm: Any, job: Job, version: int, reporter: Reporter) -> None:
        self.front = llm.llm_engine
        self.is_v0 = not hasattr(self.front, "engine_core")
        self.core = self.front if self.is_v0 else self.front.engine_core.engine_core
        self.config = self.front.vllm_config
        self.scheduler = V0Scheduler(self.core.scheduler[0]) if self.is_v0 else Scheduler(self.core.scheduler)
        self.tokenizer = None if self.config.model_config.skip_tokenizer_init else llm.get_tokenizer()
        self.version = version

        self._job = job
        self._reporter = reporter
        self._workers = first_worker_of(self.core) if self.is_v0 else workers_of(self.core.model_executor, self.config)
        self._adapter_links = tempfile.TemporaryDirectory()
        self._adapters: dict[str, _LoadedAdapter] = {}

    def on_workers(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The first result that is not empty, or else the first worker's."""
        if self.is_v0:
            self.core.model_executor.stop_remote_worker_execution_loop()
        results = self.core.model_executor.collective_rpc(function, args=arguments)
        return next(filter(None, results), results[0])

    def describe(self) -> Engine:
        """Tells the user too."""
        described = describe(self.config, self._worker_report(), self.tokenizer)
        report_engine(described, self._job, self._reporter)
        return described

    def harmless_tokens(self, count: int) -> list[int]:
        """Ordinary ones: special and masked tokens lie at the ends of a vocabulary."""
        middle = self.config.model_config.get_vocab_size() // 4
        return list(range(middle, middle + count))

    def sample(self, prompts: list[list[int]], values: dict[str, Any]) -> list[Any]:
        """Runs a few requests of our own on an idle engine, with tickets from 0 on."""
        for ticket, prompt in enumerate(prompts):
            params = sampling_params(values | {"ignore_eos": True}, ticket)
            self.front.add_request(f"trial-{ticket}", {"prompt_token_ids": prompt}, params)

        outputs: dict[str, Any] = {}
        while self.front.has_unfinished_requests():
            outputs |= {output.request_id: output.outputs[0] for output in self.front.step() if output.finished}
        # Asynchronous scheduling may have one more step under way.
        while getattr(self.core, "batch_queue", None):
            self.front.step()
        return [outputs[name] for name in sorted(outputs)]

    def check_reloading(self) -> None:
        """Before any rollout runs: a switch that went wrong would read as a divergence."""
        files = weights.checkpoint_files(self._job.checkpoint_at(self.version))
        before = self._likeliest_logprobs()
        problem = self.on_workers(weights.why_not_reloadable, files)
        if not problem and not np.allclose(before, self._likeliest_logprobs(), rtol=0, atol=_SAME_LOGPROBS):
            problem = "loading the same checkpoint again changed the logprobs"
        if problem:
            raise RolltapeError(
                f"this engine cannot switch checkpoints while it runs: {problem}. "
                "Replay one version at a time, with --weight-version N."
            )

    def switch_to(self, version: int) -> None:
        old, self.version = self._job.checkpoint_at(self.version), version
        checkpoint = self._job.checkpoint_at(version)
        if checkpoint != old:
            files = weights.checkpoint_files(checkpoint)
            if problem := self.on_workers(weights.load_checkpoint, files):
                raise RolltapeError(f"cannot load {checkpoint}: {problem}. Check --weights.")
        self.check_weights()

    def lora_request(self, recorded: dict[str, Any]) -> Any:
        """For a rollout's adapter, which from now on has the weights of the engine's version."""
        from vllm.lora.request import LoRARequest

        key = repr([recorded.get(name) for name in ("name", "id", "path")])
        if key not in self._adapters:
            number = len(self._adapters) + 1
            link = str(Path(self._adapter_links.name, str(number)))
            self._adapters[key] = _LoadedAdapter(recorded, LoRARequest(str(recorded.get("name")), number, link))
        if (adapter := self._adapters[key]).version != self.version:
            self._link(adapter)
        return adapter.request

    def check_weights(self) -> None:
        report = self._worker_report()
        in_float16 = dtype_name(str(self.config.model_config.dtype)) == "float16"
        checkpoint = self._job.checkpoint_at(self.version)
        digests = report.weights_digest, report.part_digests
        self._reporter.condition(identity.check_weights(self._job, self.version, checkpoint, in_float16, *digests))

    def _likeliest_logprobs(self) -> list[float]:
        (output,) = self.sample([self.harmless_tokens(8)], {"max_tokens": 1, "temperature": 0, "logprobs": 5})
        return sorted(entry.logprob for entry in output.logprobs[0].values())[-5:]

    def _link(self, adapter: _LoadedAdapter) -> None:
        folder = self._job.adapter_at(self.version, adapter.recorded)
        if not Path(folder, "adapter_model.safetensors").is_file():
            raise ValueError(f"its LoRA adapter is not at {folder}; name it with --weights")
        identity.check_adapter(self._job, self.version, adapter.recorded, folder)

        if folder != adapter.folder:
            link = Path(adapter.request.lora_path)
            link.unlink(missing_ok=True)
            link.symlink_to(Path(folder).resolve())
            if adapter.folder:
                self.front.remove_lora(adapter.request.lora_int_id)
        adapter.folder, adapter.version = folder, self.version

    def _worker_report(self) -> WorkerReport:
        if (report := self._workers.report()).failure:
            raise RolltapeError(f"the engine's weights cannot be read: {report.failure}.")
        return report


def start_engine(job: Job, versions: list[int], reporter: Reporter) -> LiveEngine:
    set_variables(job, reporter)
    fitted, lost = fit_arguments(job)
    plugin.install()

    without_tokenizer = bool(job.recorded.config.get("model_config.skip_tokenizer_init"))
    defaults = {"tokenizer": job.model, "skip_tokenizer_init": without_tokenizer}
    arguments: dict[str, Any] = defaults | fitted | {"model": job.checkpoint_at(versions[0])}

    float32_head = take_head_dtype(arguments)
    if float32_head and weights.has_float32_head():
        arguments["hf_overrides"] = arguments.get("hf_overrides", {}) | {"head_dtype": "float32"}
    switches = len(set(map(job.checkpoint_at, versions))) > 1
    if switches and weights.keep_reloadable():
        reporter.condition("Linear layers use torch's kernel, since this build's own cannot take another checkpoint.")
    if job.mode == "score" and not _can_limit_cache_hits():
        arguments["enable_prefix_caching"] = False
        reporter.condition("Prefix caching is off, since this release cannot score with it.")

    variables = engine_variables()
    engine = LiveEngine(_construct(arguments), job, versions[0], reporter)
    publish(engine.config, fitted | {"model": job.model}, variables)
    if float32_head and not weights.has_float32_head() and (problem := engine.on_workers(weights.use_float32_head)):
        raise RolltapeError(f"the head cannot be computed in float32: {problem}. Pass --set head_dtype=model.")
    if engine.tokenizer:
        name = engine.config.model_config.tokenizer
        identity.check_tokenizer(job, name, tokenizer_digest(engine.tokenizer.get_vocab()))
    engine.check_weights()
    if switches:
        engine.check_reloading()

    if lost.get("logprobs_mode") == logprobs_mode(engine.config, "V0" if engine.is_v0 else None):
        del lost["logprobs_mode"]
    for name, value in lost.items():
        reporter.not_reproduced(f"the engine argument {name}={value}")
    if lost:
        reporter.condition(f"Recorded arguments that this release or mode cannot take: {list_settings(lost)}.")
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
