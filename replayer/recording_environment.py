"""The environment in which `rolltape record` runs a command."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from rolltape.replayer.environments import prepare
from rolltape.traces.errors import RolltapeError


def recording_variables(spec: str | None, program: str, say: Callable[[str], None]) -> dict[str, str]:
    """Without a SPEC, rolltape is lent to the environment that the program belongs to, if that has vLLM."""
    if spec:
        return prepare(spec, say).variables()
    try:
        return prepare(str(Path(shutil.which(program) or program).with_name("python")), say).variables()
    except (RolltapeError, ValueError):
        # A script or a launcher, which may well start a vLLM that has rolltape installed.
        return dict(os.environ)
