"""The reference: transformers, and a full-vocabulary log-softmax after temperature, as a trainer computes it.

This file says which model is loaded, and what is asked of it. It needs no torch.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from rolltape.replayer.job import Job
from rolltape.replayer.reports import Reporter
from rolltape.traces.errors import RolltapeError

SETTINGS = ["attn_implementation", "dtype", "head_dtype", "hf_overrides", "revision", "tokenizer", "trust_remote_code"]
# Never taken from a trace. The dtype is the reference's own choice, and the other two can name code to download.
_USERS_OWN = {"dtype", "attn_implementation", "trust_remote_code"}
# Before hf_overrides, vLLM took these as arguments of their own.
_OLD_OVERRIDES = ["rope_scaling", "rope_theta"]
# vLLM arguments that change what the model computes. The others choose kernels, schedule work or shape the replies.
_CHANGES_THE_MODEL = re.compile(
    r"quantization(_config)?|(kv_cache|mamba_\w*cache|lora|override_attention)_dtype|calculate_kv_scales"
    r"|disable_sliding_window|long_lora_scaling_factors|masked_token_ids|hf_config_path|model_weights"
)


@dataclass(frozen=True)
class ModelSettings:
    """The names are vLLM's where it has one, so that one `--set` means the same on every engine."""

    model: str
    revision: str | None = None
    tokenizer: str | None = None
    dtype: str = "auto"
    head_dtype: str | None = None
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    attn_implementation: str | None = None  # None: transformers' default for the architecture
    # Other weights for the same model: a full checkpoint, or a LoRA adapter.
    checkpoint: str | None = None


@dataclass(frozen=True)
class Excerpt:
    """The start of a rollout, with its prompt."""

    ids: tuple[int, ...]
    first: int  # the index of the first generated token
    temperature: float


@dataclass(frozen=True)
class NoiseJob:
    """Asks for the same logprobs in each of several dtypes."""

    model: ModelSettings
    dtypes: list[str]
    excerpts: list[Excerpt]


def run(job: Job, reporter: Reporter) -> None:
    settings = settings_of(job, reporter)
    # Only now: torch takes seconds to import, and the rest of this package is also used where there is none.
    from rolltape.replayer.backends.reference.replay import replay

    replay(job, settings, reporter)


def settings_of(job: Job, reporter: Reporter) -> ModelSettings:
    if job.mode == "free":
        raise RolltapeError("transformers only scores the recorded tokens. Use --mode forced, or a vLLM engine.")
    if unknown := sorted(set(job.settings) - set(SETTINGS)):
        raise RolltapeError(f"transformers has no setting {', '.join(unknown)}. It takes {', '.join(SETTINGS)}.")
    if not isinstance(job.settings.get("hf_overrides", {}), dict):
        raise RolltapeError('hf_overrides must be a JSON object, such as {"rope_theta": 10000}.')
    if not isinstance(job.settings.get("attn_implementation") or "", str):
        raise RolltapeError("attn_implementation must be a name, such as sdpa or eager.")

    changed = [name for name, value in job.carried.items() if value not in (None, False, "auto")]
    if lacking := sorted(filter(_CHANGES_THE_MODEL.fullmatch, changed)):
        reporter.not_reproduced(f"the engine arguments that transformers does not take ({', '.join(lacking)})")
    return model_settings(job.model, job.carried, job.settings)


def model_settings(model: str, carried: dict[str, Any], given: dict[str, Any]) -> ModelSettings:
    """From a trace's arguments, which have been through `carry_over`, and the user's own settings, which win."""
    arguments = {name: value for name, value in carried.items() if name not in _USERS_OWN} | given
    values = {name: value for name, value in arguments.items() if name in SETTINGS and value is not None}
    overrides = {name: carried[name] for name in _OLD_OVERRIDES if carried.get(name)} | values.pop("hf_overrides", {})
    if "head_dtype" in overrides:
        values.setdefault("head_dtype", overrides.pop("head_dtype"))
    return ModelSettings(model, hf_overrides=overrides, **values)
