"""Hosts an object in a process that shares neither the engine's GIL nor its crashes, and ends when the engine does."""

import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Generic, TypeVar
from weakref import WeakSet

Guest = TypeVar("Guest")
Result = TypeVar("Result")

# A job scheduler sends these to every process of a job, and the engine may still have rollouts to hand over.
_ENGINES_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_connections = WeakSet[Connection]()
# A trainer may begin a new trace at every step, and should not wait for a new process each time.
_idle: list[Connection] = []


class SidecarError(Exception):
    """The process is gone, or its guest raised something other than an OSError."""


class Sidecar(Generic[Guest]):
    """Belongs to the thread that creates it."""

    def __init__(self, guest: Guest) -> None:
        # Some programs restore this signal's default, under which a dead sidecar would kill them.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        self._connection = _take_idle() or _spawn()
        self.pid: int = self._exchange(guest)

    def call(self, method: Callable[..., Result], *arguments: object) -> Result:
        reply: Result | Exception = self._exchange((method, arguments))
        if isinstance(reply, Exception):
            raise reply if isinstance(reply, OSError) else SidecarError(reply)
        return reply

    def release(self) -> None:
        """Discards the guest, and keeps the process for the next one."""
        with suppress(OSError):
            self._connection.send(None)
            _idle.append(self._connection)

    def _exchange(self, message: object) -> Any:
        try:
            self._connection.send(message)
            return self._connection.recv()
        except (EOFError, OSError):
            raise SidecarError("its writing process has ended") from None


def _take_idle() -> Connection | None:
    with suppress(IndexError):
        while True:
            # An idle process says nothing, so a connection that can be read is a closed one.
            if not (connection := _idle.pop()).poll():
                return connection
    return None


def _spawn() -> Connection:
    near, far = Pipe()
    _connections.update([near, far])
    # Ray and trainers extend sys.path at run time. numpy would start a thread for each core.
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    variables = os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    with far:
        try:
            subprocess.run(
                [sys.executable, "-P", "-m", __name__, str(far.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=variables,
                pass_fds=[far.fileno()],
                start_new_session=True,
            )
        except OSError as error:
            raise SidecarError(f"its writing process could not be started: {error}") from None
    return near


def _disown() -> None:
    """A forked child that kept a connection open would keep the sidecar alive."""
    _idle.clear()
    for connection in _connections:
        connection.close()


def _serve(connection: Connection) -> None:
    guest = connection.recv()
    connection.send(os.getpid())
    for method, arguments in iter(connection.recv, None):
        try:
            reply = method(guest, *arguments)
        except Exception as error:
            reply = error if isinstance(error, OSError) else RuntimeError(str(error))
        connection.send(reply)


def _exit_on_hangup(descriptor: int) -> None:
    """Even in the middle of a write: once the engine is gone, others may seal or replace its trace."""
    watch = select.poll()
    watch.register(descriptor, select.POLLHUP)
    watch.poll()
    os._exit(0)


def _main(descriptor: int) -> None:
    for number in _ENGINES_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # Ray kills an actor's children before the actor's exit handlers run, so the work is left to a grandchild.
    if os.fork():
        os._exit(0)
    threading.Thread(target=_exit_on_hangup, args=(descriptor,), daemon=True).start()
    connection = Connection(descriptor)
    with suppress(EOFError, OSError):
        while True:
            _serve(connection)


os.register_at_fork(after_in_child=_disown)

if __name__ == "__main__":
    _main(int(sys.argv[1]))
