"""Fits the recording's arguments and the user's settings to the vLLM at hand."""

import dataclasses
import difflib
import os
import re
from collections.abc import Iterable
from importlib import metadata
from typing import Any

from rolltape.recorder.arguments import VLLMS_CHOICE
from rolltape.recorder.describe import CHOSE_GENERATION, ENGINE_VARIABLES
from rolltape.recorder.v0 import has_v0
from rolltape.replayer.job import Job
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError

# These sample several tokens in one step, and forcing replaces one at a time.
_MULTI_TOKEN = ("speculative_config", "num_scheduler_steps")
_FLOAT32 = ("float32", "fp32", "float")


def set_variables(job: Job) -> None:
    """Before vLLM is imported."""
    for name, value in carried_variables(job.recorded, metadata.version("vllm") if has_v0() else None).items():
        os.environ.setdefault(name, value)
    for name, value in job.settings.items():
        if name.isupper():
            os.environ[name] = str(int(value) if isinstance(value, bool) else value)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


def carried_variables(recorded: Engine, version_with_v0: str | None) -> dict[str, str]:
    """An upgrade keeps a job's environment, so the recording's variables carry over."""
    carried = {name: recorded.config.get(f"env.{name}") for name in ENGINE_VARIABLES}
    # Another release makes its own choice of V0 or V1, and one that has lost V0 refuses to start with this variable.
    was_chosen = recorded.config.get(CHOSE_GENERATION)
    if not version_with_v0 or (was_chosen and _release(version_with_v0) != _release(recorded.version)):
        del carried["VLLM_USE_V1"]
    elif was_chosen:
        carried[VLLMS_CHOICE] = carried["VLLM_USE_V1"]
    # A plain word only: anything with a dot could name code.
    return {
        name: value for name, value in carried.items() if isinstance(value, str) and value.replace("_", "").isalnum()
    }


def _release(version: str | None) -> list[str]:
    return re.findall(r"\d+", version or "")[:3]


def fit_arguments(job: Job) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments that this vLLM takes, and those of the recording that it cannot."""
    from vllm import EngineArgs, __version__, envs

    fields = {field.name: field for field in dataclasses.fields(EngineArgs)}
    for name in job.settings:
        known = [*envs.environment_variables, "VLLM_BATCH_INVARIANT"] if name.isupper() else [*fields, "head_dtype"]
        if name not in known:
            raise RolltapeError(f"--set {name}: vLLM {__version__} has no such setting.{_suggestion(name, known)}")
        if name in _MULTI_TOKEN and job.mode == "forced":
            raise RolltapeError(f"--set {name}: tokens cannot be forced through it. Use --mode free.")
    fitted, lost = {}, {}
    for name, value in job.carried.items():
        if (name not in fields and name != "head_dtype") or (name in _MULTI_TOKEN and job.mode != "free"):
            lost[name] = value
        elif isinstance(value, dict) and dataclasses.is_dataclass(nested := _nested_type(name)):
            members = {member.name for member in dataclasses.fields(nested)}
            fitted[name] = {key: item for key, item in value.items() if key in members}
            lost |= {f"{name}.{key}": item for key, item in value.items() if key not in members}
        else:
            fitted[name] = value
    return fitted | {name: value for name, value in job.settings.items() if not name.isupper()}, lost


def take_head_dtype(arguments: dict[str, Any]) -> bool:
    """Removes both spellings of the head's precision, and says whether it is float32."""
    overrides = dict(arguments.get("hf_overrides") or {})
    dtype = arguments.pop("head_dtype", overrides.pop("head_dtype", None))
    if "hf_overrides" in arguments:
        arguments["hf_overrides"] = overrides
    if dtype not in (None, "model", "bfloat16", "float16", *_FLOAT32):
        raise RolltapeError(f"--set head_dtype={dtype}: it is either float32 or model.")
    return dtype in _FLOAT32


def _nested_type(name: str) -> Any:
    import vllm.config

    return getattr(vllm.config, name.title().replace("_", ""), None)


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else " The settings are its engine arguments."
