"""Locks that a child process can inherit, so that one stays held until an orphaned child has gone too."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(path: Path, when_taken: Callable[[], None] = lambda: None, shared: bool = False) -> Iterator[int]:
    """Yields the lock's descriptor. If another process holds it, calls `when_taken`, which may raise, and waits."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            when_taken()
            fcntl.flock(descriptor, kind)
        yield descriptor
    finally:
        os.close(descriptor)
