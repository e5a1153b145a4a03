"""Finds the engine arguments that the user set, which only the front end knows."""

import dataclasses
import inspect
import json
import os
import sys
from typing import Any

from rolltape.recorder.hooks import observe
from rolltape.recorder.plain import plain
from rolltape.traces.secrets import scrub

_LATEST = "ROLLTAPE_ARGUMENTS"
# Where the user left VLLM_USE_V1 unset, vLLM writes its own choice there. This variable then holds that choice too.
VLLMS_CHOICE = "ROLLTAPE_VLLM_CHOSE_V1"
_by_config: dict[int, str] = {}


def install() -> None:
    from vllm import envs
    from vllm.engine.arg_utils import EngineArgs

    found: dict[int, dict[str, Any]] = {}

    # Before the call, since resolving the configuration writes defaults back into the arguments.
    def note(engine_args: Any, *_: Any, **__: Any) -> None:
        found[id(engine_args)] = _set_by_user(engine_args)

    def created(config: Any, engine_args: Any, *_: Any, **__: Any) -> None:
        publish(config, found.pop(id(engine_args)))

    observe(EngineArgs, "create_engine_config", before=note, after=created)
    if hasattr(envs, "set_vllm_use_v1"):
        observe(envs, "set_vllm_use_v1", after=_note_choice)


def publish(config: Any, arguments: dict[str, Any]) -> None:
    """vLLM's configuration rejects extra fields, but an engine core inherits the environment, even under spawn."""
    _by_config[id(config)] = os.environ[_LATEST] = json.dumps(scrub(arguments))


def arguments_of(config: Any) -> dict[str, Any]:
    return dict(json.loads(_by_config.get(id(config)) or os.environ.get(_LATEST, "{}")))


def vllm_chose_generation() -> bool:
    return os.environ.get(VLLMS_CHOICE, "") == os.environ.get("VLLM_USE_V1")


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
