"""The environment in which `rolltape record` runs a command."""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rolltape.replayer.environments import prepare
from rolltape.replayer.environments.overlay import overlay
from rolltape.traces.errors import RolltapeError


def recording_variables(spec: str | None, program: str, say: Callable[[str], None]) -> dict[str, str]:
    """Without a SPEC, rolltape is lent to the program's own Python, or else to whichever one the program starts."""
    if spec:
        return prepare(spec, say).variables()
    if python := _python_of(Path(shutil.which(program) or program)):
        # One without vLLM may be a launcher.
        with suppress(RolltapeError, ValueError):
            return prepare(str(python), say).variables()
    path = os.pathsep.join(filter(None, [str(overlay()), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path}


def _python_of(program: Path) -> Path | None:
    """For a Python, or one of its scripts, such as torchrun."""
    if re.fullmatch(r"python[\d.]*", program.name):
        return program
    with suppress(OSError), program.open("rb") as file:
        if re.match(rb"#!.*python", file.readline(1024)):
            return program.with_name("python")
    return None
