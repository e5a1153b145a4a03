"""Which model the reference loads, and how."""

from dataclasses import dataclass, field
from typing import Any

from rolltape.replayer.job import Job, Reporter
from rolltape.traces.errors import RolltapeError

SETTINGS = ["dtype", "head_dtype", "hf_overrides", "revision", "tokenizer", "trust_remote_code"]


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
    if unknown := sorted(set(job.settings) - {*SETTINGS, "model"}):
        raise RolltapeError(f"transformers has no setting {', '.join(unknown)}. It takes {', '.join(SETTINGS)}.")
    if not isinstance(job.settings.get("hf_overrides", {}), dict):
        raise RolltapeError('hf_overrides must be a JSON object, such as {"rope_theta": 10000}.')
    values = {name: value for name, value in job.carried.items() if name in SETTINGS and name != "trust_remote_code"}
    recorded = values.pop("hf_overrides", None)
    overrides = {name: value for name, value in recorded.items() if is_inert(name)} if type(recorded) is dict else {}
    lacking = sorted(set(job.carried) - {*SETTINGS, "model"}) + ["hf_overrides"] * ((recorded or {}) != overrides)
    if lacking:
        reporter.not_reproduced(f"the engine arguments that transformers does not take ({', '.join(lacking)})")
    overrides |= job.settings.get("hf_overrides", {})
    if "head_dtype" in overrides:
        values["head_dtype"] = overrides.pop("head_dtype")
    return ModelSettings(**{"model": job.model} | values | job.settings | {"hf_overrides": overrides})


def is_inert(name: str) -> bool:
    """Whether an entry of a model's configuration may be taken from a trace: some name code to load."""
    return not name.startswith("_") and not any(
        word in name for word in ("implementation", "kernel", "auto_map", "architectures", "_config", "model_type")
    )
