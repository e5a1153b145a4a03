"""Describes a running engine: versions, arguments, and the configuration as it was resolved."""

import os
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

from rolltape.recorder.arguments import settings_of, vllm_chose_generation
from rolltape.recorder.plain import dotted, plain
from rolltape.recorder.workers import Facts
from rolltape.traces.engine import Engine
from rolltape.traces.identity import tokenizer_digest
from rolltape.traces.secrets import scrub

_PACKAGES = ["torch", "transformers", "triton", "flashinfer-python", "flash-attn"]
CHOSE_GENERATION = "env.VLLM_USE_V1_was_unset"


def describe(config: Any, facts: Facts, tokenizer: Any, effects: Sequence[str] = ()) -> Engine:
    import vllm

    model = config.model_config
    resolved = dotted(plain(config))
    resolved["model_config.head_dtype"] = facts.head_dtype or plain(getattr(model, "head_dtype", model.dtype))
    resolved |= {f"worker.{name}": value for name, value in facts.kernels.items()}
    arguments, variables = settings_of(config)
    resolved |= {f"env.{name}": value for name, value in variables.items()}
    if effects:
        resolved["recorder.effects"] = list(effects)
    if vllm_chose_generation():
        resolved[CHOSE_GENERATION] = True
    # Offline, vLLM replaces a hub name with a path in the cache, which no other machine has.
    name = _hub_name(str(arguments.get("model", model.model)))
    return Engine(
        name="vllm",
        version=vllm.__version__,
        model=scrub(name),
        tokenizer=scrub(_hub_name(str(model.tokenizer))),
        dtype=plain(model.dtype),
        logprobs_mode=logprobs_mode(config, facts.runner),
        device=facts.device,
        runner=facts.runner,
        tokenizer_digest=tokenizer_digest(tokenizer.get_vocab()) if hasattr(tokenizer, "get_vocab") else None,
        weights_digest=facts.weights_digest,
        part_digests=facts.part_digests,
        packages=_package_versions(),
        arguments=arguments,
        config=scrub(resolved),
    )


def logprobs_mode(config: Any, runner: str | None) -> str:
    if runner == "V0":
        return "processed_logprobs"
    return str(plain(getattr(config.model_config, "logprobs_mode", "raw_logprobs")))


def _hub_name(model: str) -> str:
    folder, snapshot, _ = model.partition("/snapshots/")
    _, cached, name = folder.rpartition("/models--")
    return name.replace("--", "/") if snapshot and cached and os.environ.get("HF_HUB_OFFLINE") else model


def _package_versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
