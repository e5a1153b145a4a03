"""Watches a command until its first engine records, so that nobody learns only at the end that none did."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from rolltape.recorder.hooks import warn
from rolltape.recorder.plugin import FAILURE_FILE, LOADED_FILE, STATUS_VARIABLE
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.schema import WRITER_PREFIX

# A trainer takes about this long to get to its engine. Each reminder doubles the time to the next.
FIRST_REMINDER_SECONDS = 300.0
# Listing a process's libraries takes milliseconds, and a job may have hundreds of processes.
_SEARCH_SECONDS = 3.0
_VLLMS_KERNELS = re.compile(r"(/.*)/vllm/_\w*C\w*\.[\w.-]*so$", re.M)
KEEP = "Have it keep the ROLLTAPE_ variables and PYTHONPATH, as in PYTHONPATH=yours:$PYTHONPATH"


class Watch:
    def __init__(self, trace: Path, status: Path, command: int) -> None:
        """`status` is the folder in which the plugin reports, and `command` a process id."""
        self._trace, self._status, self._command = trace, status, command
        self._began = self._next_search = time.monotonic()
        self._reminder_after = FIRST_REMINDER_SECONDS
        self._is_recording = False

    def problem(self) -> str | None:
        """Why nothing will be recorded. Once something has been, a fault is no reason to stop the job."""
        if self._is_recording:
            return None
        has_writer = any(self._trace.glob(f"{WRITER_PREFIX}*"))
        with suppress(RolltapeError):
            self._is_recording = has_writer and Trace(self._trace, salvage=True).token_count > 0
        if self._is_recording:
            return None
        if failure := self.failure():
            return failure
        if has_writer or (self._status / LOADED_FILE).exists():
            return None

        if (waited := time.monotonic() - self._began) > self._reminder_after:
            self._reminder_after *= 2
            warn(
                f"no engine has loaded the recorder in {waited / 60:.0f} minutes. One that runs in a container or on "
                f"another machine needs rolltape installed there, and ROLLTAPE_RECORD={self._trace.absolute()}."
            )
        if time.monotonic() < self._next_search:
            return None
        self._next_search = time.monotonic() + _SEARCH_SECONDS
        return next(filter(None, map(_out_of_reach, processes_of(self._command))), None)

    def failure(self) -> str | None:
        with suppress(FileNotFoundError):
            return (self._status / FAILURE_FILE).read_text().strip().partition("\n")[0]
        return None


def processes_of(command: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        root = psutil.Process(command)
        return [root, *root.children(recursive=True)]
    return []


def _out_of_reach(process: psutil.Process) -> str | None:
    """Whether it has loaded vLLM, after something between us and it took the recorder out of its environment."""
    with suppress(psutil.Error, OSError):
        kernels = _VLLMS_KERNELS.search(Path(f"/proc/{process.pid}/maps").read_text(errors="replace"))
        # A process that sets its title, as vLLM's and Ray's do, blanks the environment that others can read.
        if not kernels or not (variables := process.environ()):
            return None
        # This one has switched recording off on purpose, as a replay does.
        if STATUS_VARIABLE in variables and "ROLLTAPE_RECORD" not in variables:
            return None
        folders = [kernels[1], *variables.get("PYTHONPATH", "").split(os.pathsep)]
        has_plugin = any(any(Path(folder).glob("rolltape-*.dist-info")) for folder in folders if folder)
        if not (has_plugin and variables.get("ROLLTAPE_RECORD")):
            lost = "PYTHONPATH" if variables.get("ROLLTAPE_RECORD") else "ROLLTAPE_RECORD"
            return f"the command started vLLM (process {process.pid}) without the {lost} that it was given. {KEEP}."
    return None
