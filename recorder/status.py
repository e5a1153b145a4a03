"""Tells the user, and `rolltape record`, how recording goes. Like the plugin, it has to load in an old Python."""

import os
import sys
from contextlib import suppress
from pathlib import Path

# `rolltape record` names a folder here, and hears from the command through these two files in it.
STATUS_VARIABLE = "ROLLTAPE_STATUS"
LOADED_FILE = "loaded"
FAILURE_FILE = "failure"

REPORT = "Report this, with the release of vLLM."


def warn(message: str) -> None:
    print(f"rolltape: {message}", file=sys.stderr, flush=True)


def give_up(message: str) -> None:
    """`rolltape record` hears of it too, and stops a job that has not recorded anything yet."""
    warn(message)
    tell_launcher(FAILURE_FILE, message)


def tell_launcher(name: str, text: str = "") -> None:
    if folder := os.environ.get(STATUS_VARIABLE):
        # It may be on another machine.
        with suppress(OSError), Path(folder, name).open("a") as file:
            file.write(text + "\n")
