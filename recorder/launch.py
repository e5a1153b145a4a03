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
from rolltape.traces import manifest
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.schema import MANIFEST_FILE


def record_command(
    command: list[str], variables: dict[str, str], settings: Settings, force: bool, log: IO[str] | None = None
) -> int:
    """Returns the command's exit code. A trace that `force` replaces is put back if nothing gets recorded."""
    trace = settings.trace
    manifest.check_output(trace, force)
    if not shutil.which(command[0], path=variables.get("PATH")):
        raise RolltapeError(f"cannot run {command[0]}: no such program. Put the command after --.")
    replaced = _set_aside(trace)
    manifest.create_trace(trace)
    try:
        code = _run(command, variables | settings.environment(), log)
    finally:
        recorded = _settled(trace)
        if not (recorded.rollout_count or recorded.dropped):
            _undo(trace, replaced)
        elif replaced:
            shutil.rmtree(replaced)
    if recorded.rollout_count or recorded.dropped:
        return code
    raise NothingRecordedError(_why_nothing(recorded, code), code)


class NothingRecordedError(RolltapeError):
    def __init__(self, message: str, command_code: int) -> None:
        super().__init__(message)
        self.command_code = command_code


def _set_aside(trace: Path) -> Path | None:
    return (
        trace.rename(trace.with_name(f"{trace.name}.replaced-{time.time_ns()}")) if manifest.is_trace(trace) else None
    )


def _undo(trace: Path, replaced: Path | None) -> None:
    """Leaves whatever else the command wrote there."""
    (trace / MANIFEST_FILE).unlink()
    for entry in manifest.own_entries(trace):
        if not entry.name.startswith("."):
            shutil.rmtree(entry)
    if replaced:
        for entry in replaced.iterdir():
            entry.rename(trace / entry.name)
        replaced.rmdir()
    with suppress(OSError):
        trace.rmdir()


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
