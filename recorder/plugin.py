"""The entry point that vLLM calls in each of its processes. It has to load in a Python that is too old for the rest."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

# `rolltape record` names its own Python here.
PYTHON_VARIABLE = "ROLLTAPE_PYTHON"
# What rolltape imports inside an environment that it is lent to, with the oldest version that serves.
NEEDED = {"msgspec": "0.18", "pyarrow": "17", "zstandard": "0.22"}

_installed = False
_run_vllms_core: Callable[..., None]


def register() -> None:
    if os.environ.get("ROLLTAPE_RECORD"):
        install()


def install() -> None:
    """vLLM would only log a failure, so this says it plainly."""
    from rolltape.recorder import status

    global _installed
    if _installed:
        return
    _installed = True

    try:
        if sys.version_info < (3, 11):  # noqa: UP036
            raise RuntimeError(f"{sys.executable} is Python {sys.version.split()[0]}. Run vLLM on 3.11 or later.")
        if os.environ.get(PYTHON_VARIABLE) and lacking(_installed_versions()):
            _borrow_packages()
        _hook_vllm()
        status.tell_launcher(status.LOADED_FILE)
    except Exception as error:
        status.give_up(f"this engine is NOT being recorded: {error}")


def is_installed() -> bool:
    return _installed


def _hook_vllm() -> None:
    """Whichever engine generations this release has."""
    from rolltape.recorder.options import RecordOptions
    from rolltape.recorder.vllm import settings, v0, v1

    RecordOptions.from_environment()  # a bad value is reported now, and not at the first request
    v0.install()
    v1.install()
    settings.install()

    from vllm.v1.engine.core import EngineCore, EngineCoreProc

    if "load_general_plugins" not in EngineCore.__init__.__code__.co_names:
        global _run_vllms_core
        _run_vllms_core = EngineCoreProc.run_engine_core
        EngineCoreProc.run_engine_core = staticmethod(run_engine_core)


def run_engine_core(*args: object, **kwargs: object) -> None:
    """0.8's engine core loads no plugins. A spawned one imports this function to run it, and so gets the hooks."""
    install()
    _run_vllms_core(*args, **kwargs)


def lacking(versions: dict[str, str]) -> list[str]:
    """Requirements for those of NEEDED that an environment with these packages lacks."""
    from packaging.version import Version

    found = [f"{name}>={least}" for name, least in NEEDED.items() if Version(versions.get(name, "0")) < Version(least)]
    if Version(versions.get("numpy", "2")).major < 2:
        # Recent pyarrow fails on import beside numpy 1, and does not declare that.
        return [f"{needed},<21" if needed.startswith("pyarrow") else needed for needed in found]
    return found


def _installed_versions() -> dict[str, str]:
    from importlib import metadata

    return {name: found.version for name in NEEDED for found in list(metadata.distributions(name=name))[:1]}


def _borrow_packages() -> None:
    """Behind a script, `record` cannot know which Python will run vLLM. So that Python asks for what it lacks."""
    command = [os.environ[PYTHON_VARIABLE], "-P", "-m", "rolltape.replayer.environments.overlay", sys.executable]
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}

    done = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.strip())
    sys.path.insert(0, done.stdout.strip())
