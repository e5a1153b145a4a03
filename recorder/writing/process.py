"""Hosts a writer in a process that shares neither the engine's GIL nor its crashes, and ends when the engine does.

The engine can leave a mark in memory that the two share. If it ends with one set, the writer gets to `finish(mark)`.
"""

import mmap
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

Result = TypeVar("Result")

# A job scheduler sends these to every process of a job, and the engine may still have rollouts to hand over.
_ENGINES_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# As they are when the plugin loads: vLLM may then pin the engine's thread, whose children would compete for its core.
_CORES = os.sched_getaffinity(0) if sys.platform == "linux" else None
NO_MARK = 0
# Long enough for a network file system to sync; a disk that takes longer has stalled.
FINISH_SECONDS = 60.0
_MARK_BYTES = 8
_HANGUP = (EOFError, OSError, pickle.UnpicklingError)


class WriterProcessError(Exception):
    """The process is gone, or its writer raised something other than an OSError."""


class _Channel:
    """Pickles straight into a socket. So a long message frees the GIL as it goes, and needs no second copy."""

    def __init__(self, end: socket.socket, shared: int) -> None:
        self.mark = memoryview(mmap.mmap(shared, _MARK_BYTES)).cast("q")
        end.setblocking(True)
        self.socket = end
        self._incoming = end.makefile("rb")
        self.write = end.sendall

    def send(self, message: object) -> None:
        pickle.dump(message, self)

    def receive(self) -> Any:
        return pickle.load(self._incoming)

    def close(self) -> None:
        """Takes no lock of the reader's, which a thread that a fork left behind may hold."""
        self.mark = memoryview(bytearray(_MARK_BYTES)).cast("q")
        if (descriptor := self.socket.detach()) >= 0:
            os.close(descriptor)


_channels = WeakSet[_Channel]()
# A trainer may begin a new trace at every step, and should not wait for a new process each time.
_idle: list[_Channel] = []


class WriterProcess:
    """Belongs to the thread that creates it."""

    def __init__(self, writer: object) -> None:
        # Some programs restore this signal's default, under which a dead process would kill them.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        if _CORES:
            with suppress(OSError):  # the job has been moved to other cores
                os.sched_setaffinity(0, _CORES)

        self._released = False
        try:
            self._channel = _idle.pop()
            self.pid: int = self._exchange(writer)
        except (IndexError, WriterProcessError):
            self._channel = _spawn()
            self.pid = self._exchange(writer)

    def call(self, method: Callable[..., Result], *arguments: object) -> Result:
        reply: Result | Exception = self._exchange((method, arguments))
        if isinstance(reply, Exception):
            raise reply if isinstance(reply, OSError) else WriterProcessError(reply)
        return reply

    def mark(self, value: int) -> None:
        """From any thread, without waiting."""
        if not self._released:
            self._channel.mark[0] = value

    def release(self) -> None:
        """Discards the writer, and keeps the process for the next one."""
        self.mark(NO_MARK)
        self._released = True
        with suppress(OSError):
            self._channel.send(None)
            _idle.append(self._channel)

    def _exchange(self, message: object) -> Any:
        try:
            self._channel.send(message)
            return self._channel.receive()
        except Exception as error:
            self._channel.close()  # half a message may be in it
            raise WriterProcessError(f"its writing process has ended ({error!r})") from None


def _spawn() -> _Channel:
    near, far = socket.socketpair()
    shared = os.memfd_create("rolltape")
    os.ftruncate(shared, _MARK_BYTES)
    channel = _Channel(near, shared)
    _channels.add(channel)

    # Ray and trainers extend sys.path at run time. numpy would start a thread for each core.
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    variables = os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}

    with far:
        try:
            subprocess.run(
                [sys.executable, "-P", "-m", __name__, str(far.fileno()), str(shared)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=variables,
                pass_fds=[far.fileno(), shared],
                start_new_session=True,
            )
        except OSError as error:
            raise WriterProcessError(f"its writing process could not be started: {error}") from None
        finally:
            os.close(shared)
    return channel


def _disown() -> None:
    """A forked child that kept a channel open would keep the writing process alive."""
    _idle.clear()
    for channel in _channels:
        channel.close()


def _serve(channel: _Channel) -> None:
    writer = channel.receive()
    channel.send(os.getpid())

    try:
        for method, arguments in iter(channel.receive, None):
            try:
                reply = method(writer, *arguments)
            except Exception as error:
                reply = error if isinstance(error, OSError) else RuntimeError(str(error))
            channel.send(reply)
    except _HANGUP:
        if channel.mark[0] != NO_MARK:
            writer.finish(channel.mark[0])
        raise


def _exit_on_hangup(channel: _Channel) -> None:
    """Even in the middle of a write: once the engine is gone, others may seal or replace its trace."""
    watch = select.poll()
    watch.register(channel.socket, select.POLLHUP)
    watch.poll()
    if channel.mark[0] != NO_MARK:
        time.sleep(FINISH_SECONDS)
    os._exit(0)


def _main(descriptor: int, shared: int) -> None:
    for number in _ENGINES_SIGNALS:
        signal.signal(number, signal.SIG_IGN)

    # Ray kills an actor's children before the actor's exit handlers run, so the work is left to a grandchild.
    if os.fork():
        os._exit(0)

    channel = _Channel(socket.socket(fileno=descriptor), shared)
    threading.Thread(target=_exit_on_hangup, args=(channel,), daemon=True).start()
    with suppress(*_HANGUP):
        while True:
            _serve(channel)


os.register_at_fork(after_in_child=_disown)

if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
