"""Runs a command with the recorder on, and makes sure that it recorded something."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from rolltape.recorder.settings import Settings
from rolltape.recorder.tape import CLOSE_SECONDS
from rolltape.traces.errors import RolltapeError
from rolltape.traces.manifest import create_trace, is_trace
from rolltape.traces.output import check_output, replacing
from rolltape.traces.reader import Trace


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
        code = _run(command, variables | settings.environment(), log)
        if not _holds_anything(recorded := _settled(trace)):
            raise NothingRecordedError(_why_nothing(recorded, code), code)
    return code


class NothingRecordedError(RolltapeError):
    def __init__(self, message: str, command_code: int) -> None:
        super().__init__(message)
        self.command_code = command_code


def _holds_anything(trace: Trace) -> bool:
    return bool(trace.rollout_count or trace.dropped)


def _run(command: list[str], variables: dict[str, str], log: IO[str] | None) -> int:
    with subprocess.Popen(command, env=variables, stdout=log, stderr=log) as process:

        def forward(number: int, _: object) -> None:
            process.send_signal(number)

        # A terminal sends Ctrl-C to the command too, and a second one would cut its shutdown short.
        on_interrupt = (lambda *_: None) if _in_foreground() else forward
        handlers = {signal.SIGTERM: forward, signal.SIGHUP: forward, signal.SIGINT: on_interrupt}
        previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        code = process.wait()
        for number, handler in previous.items():
            signal.signal(number, handler)
    return code if code >= 0 else 128 - code


def _in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty") as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _settled(trace: Path) -> Trace:
    """An engine core can outlive the command by a moment."""
    deadline = time.monotonic() + CLOSE_SECONDS / 2
    while not (opened := Trace(trace, salvage=True)).finished and time.monotonic() < deadline:
        time.sleep(0.2)
    return opened


def _why_nothing(trace: Trace, code: int) -> str:
    if code:
        return f"nothing was recorded: the command failed with exit code {code}."
    if trace.sources:
        return "nothing was recorded: the engine had no request that the sampling rate kept."
    return (
        "nothing was recorded: no vLLM engine served a request with the recorder attached. Check that the command "
        "starts vLLM itself, that --engine names the environment it runs in, and that it keeps PYTHONPATH, "
        "ROLLTAPE_RECORD and VLLM_PLUGINS."
    )
