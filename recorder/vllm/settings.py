"""Describes an engine in plain data: what the user set, and the configuration as vLLM resolved it.

Only the front end knows the user's arguments, so it publishes them for the engine core, which describes the engine.
"""

import dataclasses
import enum
import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

from rolltape.recorder.hooks import around, observe
from rolltape.recorder.worker.kernels import kernel_variables
from rolltape.recorder.worker.rpc import WorkerReport
from rolltape.traces.engine import Engine
from rolltape.traces.identity import tokenizer_digest
from rolltape.traces.secrets import scrub

_LATEST = "ROLLTAPE_ARGUMENTS"
# Where the user left VLLM_USE_V1 unset, vLLM writes its own choice there. This variable then holds that choice too.
VLLMS_CHOICE = "ROLLTAPE_VLLM_CHOSE_V1"
# Words and numbers: no path, address or JSON.
_PLAIN_VALUE = re.compile(r"[\w,+-]{1,200}")
_PACKAGES = ["torch", "transformers", "triton", "flashinfer-python", "flash-attn"]
CHOSE_GENERATION = "env.VLLM_USE_V1_was_unset"
_MAX_DEPTH = 32

_by_config: dict[int, str] = {}


# In the engine core: the description that goes into the trace.


def describe(config: Any, report: WorkerReport, tokenizer: Any, effects: Sequence[str] = ()) -> Engine:
    import vllm

    model = config.model_config
    arguments, variables = _users_settings(config)

    resolved = dotted(plain(config))
    resolved["model_config.head_dtype"] = report.head_dtype or plain(getattr(model, "head_dtype", model.dtype))
    resolved |= {f"worker.{name}": value for name, value in report.kernels.items()}
    resolved |= {f"env.{name}": value for name, value in variables.items()}
    if effects:
        resolved["recorder.effects"] = list(effects)
    if os.environ.get(VLLMS_CHOICE, "") == os.environ.get("VLLM_USE_V1"):
        resolved[CHOSE_GENERATION] = True

    # Offline, vLLM replaces a hub name with a path in the cache, which no other machine has.
    name = _hub_name(str(arguments.get("model", model.model)))
    return Engine(
        name="vllm",
        version=vllm.__version__,
        model=scrub(name),
        tokenizer=scrub(_hub_name(str(model.tokenizer))),
        dtype=plain(model.dtype),
        logprobs_mode=logprobs_mode(config, report.runner),
        device=report.device,
        runner=report.runner,
        tokenizer_digest=tokenizer_digest(tokenizer.get_vocab()) if hasattr(tokenizer, "get_vocab") else None,
        weights_digest=report.weights_digest,
        part_digests=report.part_digests,
        packages=_package_versions(),
        arguments=arguments,
        config=scrub(resolved),
    )


def logprobs_mode(config: Any, runner: str | None) -> str:
    if runner == "V0":
        return "processed_logprobs"
    return str(plain(getattr(config.model_config, "logprobs_mode", "raw_logprobs")))


def _users_settings(config: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """Arguments and variables. There are no arguments if the front end ran without the recorder."""
    published = _by_config.get(id(config)) or os.environ.get(_LATEST)
    arguments, variables = json.loads(published) if published else ({}, engine_variables())

    # vLLM may have chosen V0 or V1 since.
    if "VLLM_USE_V1" in os.environ:
        variables["VLLM_USE_V1"] = os.environ["VLLM_USE_V1"]
    return arguments, variables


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


# In the front end: what the user set.


def install() -> None:
    from vllm import envs
    from vllm.engine.arg_utils import EngineArgs

    found: dict[int, tuple[dict[str, Any], dict[str, str]]] = {}

    # Before the call, since resolving the configuration writes vLLM's own choices into both.
    def note(engine_args: Any, *_: Any, **__: Any) -> None:
        found[id(engine_args)] = _set_by_user(engine_args), engine_variables()

    def created(config: Any, engine_args: Any, *_: Any, **__: Any) -> None:
        publish(config, *found.pop(id(engine_args)))

    observe(EngineArgs, "create_engine_config", before=note, after=created)
    if hasattr(envs, "set_vllm_use_v1"):
        observe(envs, "set_vllm_use_v1", after=_note_choice)

    # With data_parallel_backend="ray", engine cores are actors that get only the variables on this list.
    for module in map(sys.modules.get, ("vllm.v1.engine.utils", "vllm.ray.ray_env")):
        if hasattr(module, "get_env_vars_to_copy"):
            around(module, "get_env_vars_to_copy", _with_our_variables)


def engine_variables() -> dict[str, str]:
    """Those that are set, of the ones that choose kernels or that vLLM compiles its model under."""
    from vllm import envs

    factors = envs.compile_factors() if hasattr(envs, "compile_factors") else ()
    found = {name: os.environ[name] for name in factors if name.startswith("VLLM_") and name in os.environ}
    return {name: value for name, value in (found | kernel_variables()).items() if _PLAIN_VALUE.fullmatch(value)}


def publish(config: Any, arguments: dict[str, Any], variables: dict[str, str]) -> None:
    """vLLM's configuration rejects extra fields, but an engine core inherits the environment, even under spawn."""
    _by_config[id(config)] = os.environ[_LATEST] = json.dumps(scrub([arguments, variables]))


def _with_our_variables(original: Callable[..., set[str]], *args: Any, **kwargs: Any) -> set[str]:
    return original(*args, **kwargs) | {name for name in os.environ if name.startswith("ROLLTAPE_")}


def _note_choice(*_: Any, **__: Any) -> None:
    os.environ[VLLMS_CHOICE] = os.environ["VLLM_USE_V1"]


def _set_by_user(engine_args: Any) -> dict[str, Any]:
    named = _named_explicitly()
    defaults = type(engine_args)()

    found = {}
    for field in dataclasses.fields(engine_args):
        value = getattr(engine_args, field.name)
        default = plain(getattr(defaults, field.name))
        changed: Any
        if dataclasses.is_dataclass(value) and not field.name.startswith("_"):
            changed = _changed_members(value, default)
        else:
            changed = plain(value) if field.name in named or plain(value) != default else None
        if changed is not None and changed != {}:
            found[field.name] = changed
    return found


def _changed_members(config: Any, default: Any) -> dict[str, Any]:
    if not isinstance(default, dict):
        default = {field.name: plain(field.default) for field in dataclasses.fields(config)}
        default = plain(type(config)()) if type(config).__name__ == "CompilationConfig" else default
    return {name: value for name, value in plain(config).items() if value != default.get(name)}


def _named_explicitly() -> set[str]:
    """A value that equals today's default still counts as set if the user wrote it: the next default may differ."""
    flags = [word[2:].split("=")[0].removeprefix("no-") for word in sys.argv if word.startswith("--")]
    names = {flag.replace("-", "_") for flag in flags} if "vllm" in sys.argv[0] else set()

    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_qualname == "LLM.__init__":
            names |= set(frame.f_locals.get("kwargs", ())) - {"disable_log_stats"}
        frame = frame.f_back
    return names


# From vLLM's objects to plain data.


def plain(value: Any, depth: int = 0) -> Any:
    """JSON-like data. Code and unknown objects are named, never printed: their repr may hold anything."""
    if isinstance(value, enum.Enum):
        value = value.value if isinstance(value.value, str | int) else value.name
    if depth < _MAX_DEPTH and getattr(value, "ndim", None) == 0:  # a number of numpy's or torch's
        return plain(value.item(), depth + 1)
    if value is None:
        return None

    for kind in (str, bool, int, float):
        if isinstance(value, kind):
            return kind(value)  # for a subclass, the writing process would import its module
    if isinstance(value, os.PathLike) or type(value).__name__ in ("dtype", "device"):
        return str(value).removeprefix("torch.")

    if depth < _MAX_DEPTH:
        if isinstance(value, list | tuple):
            return [plain(item, depth + 1) for item in value]
        if isinstance(value, set | frozenset):
            return sorted((plain(item, depth + 1) for item in value), key=str)
        if (members := _members(value)) is not None:
            return {str(name): plain(item, depth + 1) for name, item in members.items()}

    named = value if hasattr(value, "__qualname__") else type(value)
    return f"<{named.__module__}.{named.__qualname__}>"


def _members(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if hasattr(value, "to_diff_dict"):  # a transformers configuration
        return dict(value.to_dict())
    if dataclasses.is_dataclass(value) or type(value).__module__.startswith("vllm.config"):
        # These two hold the model's layers and tensors.
        skipped = ("_", "static_forward_context", "traced_files")
        return {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith(skipped)}
    return None


def dotted(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= dotted(value, f"{prefix}{name}.") if isinstance(value, dict) and value else {prefix + name: value}
    return flat
