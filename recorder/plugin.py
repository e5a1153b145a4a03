"""The entry point that vLLM calls in each of its processes. It has to load in a Python that is too old for the rest."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

# `rolltape record` sets these two: a folder through which it hears from the command, and its own Python.
STATUS_VARIABLE = "ROLLTAPE_STATUS"
PYTHON_VARIABLE = "ROLLTAPE_PYTHON"
LOADED_FILE = "loaded"
FAILURE_FILE = "failure"
# What rolltape imports inside an engine's environment beyond what engines bring, with the oldest version that serves.
NEEDED = {"msgspec": "0.18", "pyarrow": "17", "zstandard": "0.22"}

_installed = False


def register() -> None:
    if os.environ.get("ROLLTAPE_RECORD"):
        install()


def install() -> None:
    """Hooks whichever engine generations this vLLM has. vLLM would only log a failure, so this says it plainly."""
    global _installed
    if _installed:
        return
    _installed = True
    try:
        if sys.version_info < (3, 11):  # noqa: UP036
            raise RuntimeError(f"{sys.executable} is Python {sys.version.split()[0]}. Run vLLM on 3.11 or later.")
        if os.environ.get(PYTHON_VARIABLE) and lacking(_installed_versions()):
            _borrow_packages()
        from rolltape.recorder.options import RecordOptions
        from rolltape.recorder.vllm import settings as arguments
        from rolltape.recorder.vllm import v0, v1

        RecordOptions.from_environment()
        v0.install()
        v1.install()
        arguments.install()
        _tell_launcher(LOADED_FILE, "")
    except Exception as error:
        give_up(f"this engine is NOT being recorded: {error}")


def is_installed() -> bool:
    return _installed


def give_up(message: str) -> None:
    """`rolltape record` hears of it too, and stops a job that has not recorded anything yet."""
    print(f"rolltape: {message}", file=sys.stderr, flush=True)
    _tell_launcher(FAILURE_FILE, message)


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


def _tell_launcher(name: str, text: str) -> None:
    if folder := os.environ.get(STATUS_VARIABLE):
        # It may be on another machine.
        with suppress(OSError), Path(folder, name).open("a") as file:
            file.write(text + "\n")
