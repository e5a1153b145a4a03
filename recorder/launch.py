"""Runs a command with the recorder on, and makes sure that it recorded something."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from rolltape.recorder.plugin import PYTHON_VARIABLE, STATUS_VARIABLE
from rolltape.recorder.scribe import FINISHING_FILE
from rolltape.recorder.settings import Settings
from rolltape.recorder.sidecar import FINISH_SECONDS
from rolltape.recorder.tape import CLOSE_SECONDS
from rolltape.recorder.watch import KEEP, Watch, processes_of
from rolltape.traces.errors import RolltapeError
from rolltape.traces.manifest import create_trace, is_trace
from rolltape.traces.output import check_output, replacing
from rolltape.traces.reader import Trace

_POLL_SECONDS = 0.5
# For a job to release its GPUs, once it has been told to stop.
_STOP_SECONDS = 10.0


def record_command(
    command: list[str], variables: dict[str, str], settings: Settings, force: bool, log: IO[str] | None = None
) -> int:
    """Returns the command's exit code. A trace that `force` replaces is put back if nothing gets recorded."""
    trace = settings.trace
    check_output(trace, force)
    if not shutil.which(command[0], path=variables.get("PATH")):
        raise RolltapeError(f"cannot run {command[0]}: no such program. Put the command after --.")
    with replacing(trace, lambda: is_trace(trace) and _holds_anything(Trace(trace, salvage=True))):
        create_trace(trace)
        code, problem = _run(command, variables | settings.environment(), trace, log)
        if not _holds_anything(recorded := _settled(trace)):
            raise NothingRecordedError(f"nothing was recorded: {problem or _why_nothing(recorded, code)}", code)
    return code


class NothingRecordedError(RolltapeError):
    def __init__(self, message: str, command_code: int) -> None:
        super().__init__(message)
        self.command_code = command_code


def _holds_anything(trace: Trace) -> bool:
    return bool(trace.rollout_count or trace.dropped)


def _run(command: list[str], variables: dict[str, str], trace: Path, log: IO[str] | None) -> tuple[int, str | None]:
    """The exit code, and what kept the recorder from working, if that is known."""
    with (
        tempfile.TemporaryDirectory(prefix="rolltape-") as status,
        subprocess.Popen(
            command, env=variables | {STATUS_VARIABLE: status, PYTHON_VARIABLE: sys.executable}, stdout=log, stderr=log
        ) as process,
    ):

        def forward(number: int, _: object) -> None:
            process.send_signal(number)

        # A terminal sends Ctrl-C to the command too, and a second one would cut its shutdown short.
        on_interrupt = (lambda *_: None) if _in_foreground() else forward
        handlers = {signal.SIGTERM: forward, signal.SIGHUP: forward, signal.SIGINT: on_interrupt}
        previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        watch = Watch(trace, Path(status), process.pid)
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    code = process.wait(_POLL_SECONDS)
                    return code if code >= 0 else 128 - code, watch.failure()
                if problem := watch.problem():
                    _stop(process.pid)
                    raise NothingRecordedError(f"the command was stopped, since it could not be recorded: {problem}", 0)
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def _stop(command: int) -> None:
    """With all that it started: a shell passes no signal on."""
    processes = processes_of(command)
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
        if opened.finished or time.monotonic() - began > (FINISH_SECONDS if is_finishing else CLOSE_SECONDS):
            return opened
        time.sleep(0.2)


def _why_nothing(trace: Trace, code: int) -> str:
    if code:
        return f"the command failed with exit code {code}."
    if trace.sources:
        return "the engine had no request that the sampling rate kept."
    return f"no vLLM engine served a request with the recorder attached. Check that the command starts one. {KEEP}."
