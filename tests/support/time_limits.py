"""Gives engine tests a longer time limit, and ends the processes of a test that runs past its limit."""

import os
import signal
import uuid
from contextlib import suppress

import psutil
import pytest

# Enough to build two engines on a busy machine. pyproject.toml has the limit of the other tests.
ENGINE_SECONDS = 1800
# Inherited by every process that this one starts, so it also finds those whose parent has died.
_MARK, _THIS_RUN = "STARTED_BY_PYTEST", uuid.uuid4().hex


def pytest_configure():
    os.environ[_MARK] = _THIS_RUN
    # vLLM and Ray rename their processes, which would otherwise overwrite the variables that psutil reads.
    os.environ["SPT_NOENV"] = "1"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("engine") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(ENGINE_SECONDS))


@pytest.hookimpl(wrapper=True)
def pytest_timeout_set_timer():
    """The processes end first, since a test that unwinds may wait for them."""
    result = yield
    fail_the_test = signal.getsignal(signal.SIGALRM)

    def on_alarm(*arguments):
        end_started_processes()
        fail_the_test(*arguments)

    if callable(fail_the_test):
        signal.signal(signal.SIGALRM, on_alarm)
    return result


def pytest_sessionfinish():
    end_started_processes()


def end_started_processes():
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(_MARK) == _THIS_RUN:
                process.kill()
