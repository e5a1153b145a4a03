"""Which model the reference loads, and how."""

import re
from dataclasses import dataclass, field
from typing import Any

from rolltape.replayer.job import Job, Reporter
from rolltape.traces.errors import RolltapeError

SETTINGS = ["dtype", "head_dtype", "hf_overrides", "revision", "tokenizer", "trust_remote_code"]
# vLLM arguments that only size or schedule the engine, so that nothing is lost without them.
_CAPACITY = re.compile(r"enforce_eager|max_.*|gpu_memory_utilization|swap_space|seed|block_size|.*_parallel_size")


@dataclass(frozen=True)
class ModelSettings:
    """The names are vLLM's, so that one `--set` means the same on every engine."""

    model: str
    revision: str | None = None
    tokenizer: str | None = None
    dtype: str = "auto"
    head_dtype: str | None = None
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    # Other weights for the same model: a full checkpoint, or a LoRA adapter.
    checkpoint: str | None = None


def settings_of(job: Job, reporter: Reporter) -> ModelSettings:
    if job.mode == "free":
        raise RolltapeError("transformers only scores the recorded tokens. Use --mode forced, or a vLLM engine.")
    if unknown := sorted(set(job.settings) - set(SETTINGS)):
        raise RolltapeError(f"transformers has no setting {', '.join(unknown)}. It takes {', '.join(SETTINGS)}.")
    if not isinstance(job.settings.get("hf_overrides", {}), dict):
        raise RolltapeError('hf_overrides must be a JSON object, such as {"rope_theta": 10000}.')
    if lacking := sorted(name for name in job.carried if name not in SETTINGS and not _CAPACITY.fullmatch(name)):
        reporter.not_reproduced(f"the engine arguments that transformers does not take ({', '.join(lacking)})")
    return known_settings(job.model, job.carried | {"trust_remote_code": False} | job.settings)


def known_settings(model: str, arguments: dict[str, Any]) -> ModelSettings:
    """From vLLM arguments, of which those from a trace have been through `carry_over`."""
    values = {name: value for name, value in arguments.items() if name in SETTINGS and value is not None}
    overrides = dict(values.pop("hf_overrides", {}))
    if "head_dtype" in overrides:
        values.setdefault("head_dtype", overrides.pop("head_dtype"))
    return ModelSettings(model, hf_overrides=overrides, **values)
