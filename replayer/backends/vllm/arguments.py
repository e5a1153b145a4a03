"""Fits the recording's arguments and the user's settings to the vLLM at hand."""

import dataclasses
import difflib
import os
import re
from collections.abc import Iterable
from importlib import metadata
from typing import Any

from rolltape.recorder.vllm.effects import IS_REPLAY
from rolltape.recorder.vllm.settings import CHOSE_GENERATION, VLLMS_CHOICE
from rolltape.recorder.vllm.v0 import has_v0
from rolltape.recorder.worker.kernels import chooses_kernels, kernel_variables
from rolltape.replayer.job import Job
from rolltape.replayer.reports import Reporter
from rolltape.traces.dtypes import dtype_name
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError

# Forcing replaces one token a step, in a sampler that sees the whole batch. Scoring reads every row of a prefill.
_SEVERAL_TOKENS = {"speculative_config", "num_scheduler_steps"}
_UNUSABLE_IN = {
    "forced": {*_SEVERAL_TOKENS, "enable_batch_sharded_sampling"},
    "score": {"enable_batch_sharded_sampling", "kv_sharing_fast_prefill"},
    "free": set(),
}


def set_variables(job: Job, reporter: Reporter) -> None:
    """Before vLLM is imported."""
    for name, value in carried_variables(job.recorded, metadata.version("vllm") if has_v0() else None).items():
        os.environ.setdefault(name, value)
    for name, value in job.settings.items():
        if name.isupper():
            os.environ[name] = str(int(value) if isinstance(value, bool) else value)
    os.environ.update({"VLLM_ENABLE_V1_MULTIPROCESSING": "0", IS_REPLAY: "1"})

    recorded = _recorded_variables(job.recorded)
    changed = {name: os.environ.get(name) for name in recorded if os.environ.get(name) != recorded[name]}
    changed |= {name: value for name, value in kernel_variables().items() if name not in recorded}
    if changed:
        shown = (f"{name} unset" if value is None else f"{name}={value}" for name, value in sorted(changed.items()))
        reporter.condition(f"Variables that differ from the recording's: {', '.join(shown)}.")


def carried_variables(recorded: Engine, version_with_v0: str | None) -> dict[str, str]:
    """An upgrade keeps a job's environment, so the recording's variables carry over."""
    carried = {name: value for name, value in _recorded_variables(recorded).items() if chooses_kernels(name)}
    # Another release makes its own choice of V0 or V1, and one that has lost V0 refuses to start with this variable.
    was_chosen = recorded.config.get(CHOSE_GENERATION)
    if not version_with_v0 or (was_chosen and _release(version_with_v0) != _release(recorded.version)):
        carried.pop("VLLM_USE_V1", None)
    elif was_chosen and "VLLM_USE_V1" in carried:
        carried[VLLMS_CHOICE] = carried["VLLM_USE_V1"]
    # Plain words only: anything with a dot could name code.
    return {name: value for name, value in carried.items() if re.fullmatch(r"[\w,]+", value)}


def _recorded_variables(recorded: Engine) -> dict[str, str]:
    found = {name[4:]: value for name, value in recorded.config.items() if name.startswith("env.")}
    return {name: value for name, value in found.items() if isinstance(value, str) and re.fullmatch(r"\w+", name)}


def _release(version: str | None) -> list[str]:
    return re.findall(r"\d+", version or "")[:3]


def fit_arguments(job: Job) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments that this vLLM takes, and those of the recording that it cannot."""
    from vllm import EngineArgs, __version__, envs

    fields = {field.name: field for field in dataclasses.fields(EngineArgs)}
    for name in job.settings:
        known = [*envs.environment_variables, "VLLM_BATCH_INVARIANT"] if name.isupper() else [*fields, "head_dtype"]
        # Triton's, torch's and NCCL's are not on vLLM's list.
        if name not in known and (name.startswith("VLLM_") or not chooses_kernels(name)):
            raise RolltapeError(f"--set {name}: vLLM {__version__} has no such setting.{_suggestion(name, known)}")
        if name in _UNUSABLE_IN[job.mode] and job.settings[name]:
            raise RolltapeError(f"--set {name}: --mode {job.mode} cannot work with it. Use --mode free.")

    fitted, lost = {}, {}
    # Speculation plays no part in a prefill.
    unusable = _UNUSABLE_IN[job.mode] | (_SEVERAL_TOKENS if job.mode == "score" else set())
    for name, value in job.carried.items():
        if (name not in fields and name != "head_dtype") or (name in unusable and value):
            lost[name] = value
        elif isinstance(value, dict) and dataclasses.is_dataclass(nested := _nested_type(name)):
            members = {member.name for member in dataclasses.fields(nested)}
            fitted[name] = {key: item for key, item in value.items() if key in members}
            lost |= {f"{name}.{key}": item for key, item in value.items() if key not in members}
        else:
            fitted[name] = value

    lost = {name: value for name, value in lost.items() if name.partition(".")[0] not in job.settings}
    return fitted | {name: value for name, value in job.settings.items() if not name.isupper()}, lost


def take_head_dtype(arguments: dict[str, Any]) -> bool:
    """Removes both spellings of the head's precision, and says whether it is float32."""
    overrides = dict(arguments.get("hf_overrides") or {})
    dtype = arguments.pop("head_dtype", overrides.pop("head_dtype", None))
    if "hf_overrides" in arguments:
        arguments["hf_overrides"] = overrides

    name = "model" if dtype is None else dtype_name(str(dtype))
    if name not in ("model", "bfloat16", "float16", "float32"):
        raise RolltapeError(f"--set head_dtype={dtype}: it is either float32 or model.")
    return name == "float32"


def _nested_type(name: str) -> Any:
    import vllm.config

    return getattr(vllm.config, name.title().replace("_", ""), None)


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else " The settings are its engine arguments."
