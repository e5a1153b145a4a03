"""Replays that a test interrupts."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def whole_rollouts(path):
    with suppress(RolltapeError):
        return sum(rollout.finish_reason != "partial" for rollout in Trace(path).rollouts())
    return 0


@contextmanager
def started(*arguments):
    command = [sys.executable, "-m", "rolltape", *map(str, arguments)]
    # A shell starts background jobs, such as these tests may be, with Ctrl-C ignored.
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def workers_of(driver):
    found = []
    for child in driver.children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * ("rolltape.replayer.worker" in child.cmdline())
    return found


def are_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))
