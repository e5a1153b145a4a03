"""Runs one task's worker, and sees to it that no engine outlives this process."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from rolltape.replayer import worker
from rolltape.replayer.driver.output import WRITING_LOCK
from rolltape.replayer.driver.plan import Task
from rolltape.replayer.environments import prepare
from rolltape.replayer.job import save
from rolltape.replayer.reports import Attempt, Message, Reporter
from rolltape.traces.errors import RolltapeError
from rolltape.traces.secrets import scrub
from rolltape.traces.storage.access import private
from rolltape.traces.storage.cache import cache_root
from rolltape.traces.storage.layout import REPORTS_FOLDER
from rolltape.traces.storage.locks import locked

POLL_SECONDS = 0.25
# A killed worker that is stuck in the GPU's driver may never end.
_EXIT_SECONDS = 60.0
# Leads the engine's process group, and ends the group when its input closes, which happens even on our SIGKILL.
_WATCHDOG = 'trap "" TERM; read _; kill -TERM 0; sleep 1; kill -KILL 0'
_EXCEPTION = re.compile(r"\b(\w*(?:Error|Exception): .+|Value error, .+)")
_RELAYED = re.compile("See root cause|See stack trace|EngineDeadError|validation errors? for")


@dataclass(frozen=True)
class Crash:
    """An engine that died. Unlike an error that a back end names, it may not happen again."""

    task: Task
    message: str
    was_ready: bool
    raised: bool = False  # it ended in an exception, not by a signal


def run_task(task: Task, tick: Callable[[], None] = lambda: None) -> Crash | None:
    python, variables = sys.executable, dict(os.environ)
    if not task.job.server:
        environment = prepare(task.engine)
        python, variables = str(environment.python), environment.variables()
        if environment.is_cpu_build:
            # Compiling for a CPU takes minutes and a C++ compiler.
            task = replace(task, job=replace(task.job, carried={"enforce_eager": True} | task.job.carried))
    # A replay that is started from a recorded shell must not land in that recording.
    variables.pop("ROLLTAPE_RECORD", None)

    job = task.job
    reporter = Reporter(Path(job.output) / REPORTS_FOLDER / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.jsonl")
    task.report(reporter)

    # Not in the trace: the job and the engine's log may hold credentials.
    (cache_root() / "logs").mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=cache_root() / "logs"))
    job_file, log, attempt = folder / "job.json", folder / "engine.log", Attempt(reporter.path)
    save(job, job_file)

    command = [python, "-P", "-m", worker.__name__, str(job_file), str(reporter.path)]
    code = None
    try:
        with supervised(command, variables, log, Path(job.output) / WRITING_LOCK) as process:
            while code is None and not attempt.fatal:
                with suppress(subprocess.TimeoutExpired):
                    code = process.wait(POLL_SECONDS)
                attempt.read()
                tick()
    finally:
        job_file.unlink()
        if not code or attempt.fatal:
            shutil.rmtree(folder)

    if attempt.fatal:
        raise RolltapeError(attempt.fatal)
    if not code:
        return None
    if attempt.ready:
        reporter.send(Message("crashed"))
    when = "died" if attempt.ready else "failed to start"
    return Crash(task, f"the engine {when}: {last_words(log, code)}\nIts log is {log}", attempt.ready, code > 0)


@contextmanager
def supervised(
    command: list[str], variables: dict[str, str], log: Path, lock_file: Path
) -> Iterator[subprocess.Popen[bytes]]:
    with (
        locked(lock_file, shared=True) as lock,
        open(log, "wb", opener=private) as file,
        subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG],
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            pass_fds=[lock],
            process_group=0,
        ) as watchdog,
    ):
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=variables, process_group=watchdog.pid
        )
        try:
            yield process
        finally:
            os.killpg(watchdog.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
            os.killpg(watchdog.pid, signal.SIGKILL)
            process.wait()
            _wait_for_group(watchdog.pid)


def _wait_for_group(group: int) -> None:
    """Tensor-parallel workers hold their GPUs' memory until they are gone, and the next engine needs it."""

    def is_left(process: psutil.Process) -> bool:
        with suppress(OSError, psutil.Error):
            # A zombie whose other threads still run has not given anything back.
            has_ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
            return os.getpgid(process.pid) == group and not has_ended
        return False

    deadline = time.monotonic() + _EXIT_SECONDS
    while any(map(is_left, psutil.process_iter())) and time.monotonic() < deadline:
        time.sleep(0.05)


def last_words(log: Path, code: int) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2**18))
        lines = re.sub(r"\x1b\[[\d;]*m", "", file.read().decode(errors="replace")).splitlines()
    if code < 0:
        hint = ", which the system sends when memory runs out" if code == -signal.SIGKILL else ""
        return f"it was ended by signal {-code} ({signal.strsignal(-code)}){hint}."

    raised = [found[1] for line in lines if (found := _EXCEPTION.search(line))]
    # The front end only relays that the engine core has failed; the core's own exception comes before that.
    causes = [text for text in raised if not _RELAYED.search(text)] or raised
    return str(scrub(causes[-1]))[:500] if causes else f"it exited with code {code}."
