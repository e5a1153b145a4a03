"""Runs a command with the recorder on, and makes sure that it records something."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from rolltape.recorder.options import RecordOptions
from rolltape.recorder.plugin import PYTHON_VARIABLE
from rolltape.recorder.status import FAILURE_FILE, LOADED_FILE, STATUS_VARIABLE, warn
from rolltape.recorder.writing.process import FINISH_SECONDS
from rolltape.recorder.writing.queue import CLOSE_SECONDS
from rolltape.recorder.writing.writer import FINISHING_FILE
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.storage.layout import WRITER_PREFIX
from rolltape.traces.storage.manifest import create_trace, is_trace
from rolltape.traces.storage.output import check_output, replacing

_POLL_SECONDS = 0.5
# For a job to release its GPUs, once it has been told to stop.
_STOP_SECONDS = 10.0
# A trainer takes about this long to get to its engine. Each reminder doubles the time to the next.
FIRST_REMINDER_SECONDS = 300.0
# Listing a process's libraries takes milliseconds, and a job may have hundreds of processes.
_SEARCH_SECONDS = 3.0

_VLLMS_KERNELS = re.compile(r"(/.*)/vllm/_\w*C\w*\.[\w.-]*so$", re.M)
_KEEP = "Have it keep the ROLLTAPE_ variables and PYTHONPATH, as in PYTHONPATH=yours:$PYTHONPATH"


class NothingRecordedError(RolltapeError):
    def __init__(self, message: str, command_code: int) -> None:
        super().__init__(message)
        self.command_code = command_code


def record_command(
    command: list[str], variables: dict[str, str], options: RecordOptions, force: bool, log: IO[str] | None = None
) -> int:
    """Returns the command's exit code. A trace that `force` replaces is put back if nothing gets recorded."""
    trace = options.trace
    check_output(trace, force)
    if not shutil.which(command[0], path=variables.get("PATH")):
        raise RolltapeError(f"cannot run {command[0]}: no such program. Put the command after --.")

    with replacing(trace, lambda: is_trace(trace) and _holds_anything(Trace(trace, salvage=True))):
        create_trace(trace)
        code, problem = _run(command, variables | options.environment(), trace, log)
        recorded = _settled(trace)
        if not _holds_anything(recorded):
            raise NothingRecordedError(f"nothing was recorded: {problem or _why_nothing(recorded, code)}", code)
    return code


def _holds_anything(trace: Trace) -> bool:
    return bool(trace.rollout_count or trace.dropped)


def _run(command: list[str], variables: dict[str, str], trace: Path, log: IO[str] | None) -> tuple[int, str | None]:
    """The exit code, and what kept the recorder from working, if that is known."""
    with tempfile.TemporaryDirectory(prefix="rolltape-") as status:
        variables = variables | {STATUS_VARIABLE: status, PYTHON_VARIABLE: sys.executable}
        with subprocess.Popen(command, env=variables, stdout=log, stderr=log) as process, _passing_signals_to(process):
            watch = Watch(trace, Path(status), process.pid)
            while True:
                with suppress(subprocess.TimeoutExpired):
                    code = process.wait(_POLL_SECONDS)
                    return code if code >= 0 else 128 - code, watch.failure()
                if problem := watch.problem():
                    _stop(process.pid)
                    raise NothingRecordedError(f"the command was stopped, since it could not be recorded: {problem}", 0)


@contextmanager
def _passing_signals_to(process: subprocess.Popen[bytes]) -> Iterator[None]:
    def forward(number: int, _: object) -> None:
        process.send_signal(number)

    # A terminal sends Ctrl-C to the command too, and a second one would cut its shutdown short.
    on_interrupt = (lambda *_: None) if _in_foreground() else forward
    handlers = {signal.SIGTERM: forward, signal.SIGHUP: forward, signal.SIGINT: on_interrupt}

    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _stop(command: int) -> None:
    """With all that it started: a shell passes no signal on."""
    processes = _processes_of(command)
    for sent in (signal.SIGTERM, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(sent)
        processes = psutil.wait_procs(processes, _STOP_SECONDS)[1]


def _in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty") as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _settled(trace: Path) -> Trace:
    """An engine core can outlive the command by a moment, and its writing process by as long as the disk takes."""
    began = time.monotonic()
    while True:
        is_finishing = any(trace.glob(f"*/{FINISHING_FILE}"))
        opened = Trace(trace, salvage=True)
        patience = FINISH_SECONDS if is_finishing else CLOSE_SECONDS
        if opened.finished or time.monotonic() - began > patience:
            return opened
        time.sleep(0.2)


def _why_nothing(trace: Trace, code: int) -> str:
    if code:
        return f"the command failed with exit code {code}."
    if trace.sources:
        return "the engine had no request that the sampling rate kept."
    return f"no vLLM engine served a request with the recorder attached. Check that the command starts one. {_KEEP}."


class Watch:
    """Follows a command until its first engine records, so that nobody learns only at the end that none did."""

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
        return next(filter(None, map(_out_of_reach, _processes_of(self._command))), None)

    def failure(self) -> str | None:
        with suppress(FileNotFoundError):
            return (self._status / FAILURE_FILE).read_text().strip().partition("\n")[0]
        return None


def _processes_of(command: int) -> list[psutil.Process]:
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
            return f"the command started vLLM (process {process.pid}) without the {lost} that it was given. {_KEEP}."
    return None
