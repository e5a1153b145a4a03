"""Locks between processes, on any machines that share a file system. A killed holder leaves none held.

They are `flock`s. Where a mount has none, as many of Lustre's do not, they are leases: files beside the lock.
"""

import errno
import fcntl
import os
import random
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path

from rolltape.traces.storage.access import access_for_new, access_within
from rolltape.traces.storage.layout import MANIFEST_FILE

# A lease from another machine ends when it has missed several renewals, so that a slow server ends none.
RENEWAL_SECONDS = 5.0
LEASE_SECONDS = 30.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
# Two processes that ask for a lease at once both step back, so one conflict does not show that it is taken.
_TRIES_BEFORE_TAKEN = 4


@contextmanager
def locked(path: Path, when_taken: Callable[[], None] = lambda: None, shared: bool = False) -> Iterator[int]:
    """If another process holds the lock, calls `when_taken`, which may raise, and waits.

    Yields a descriptor. A child that inherits it keeps the lock held after this process has been killed.
    """
    when_taken = cache(when_taken)
    with ExitStack() as held:
        try:
            descriptor = _flock(path, when_taken, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
            held.callback(os.close, descriptor)
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            descriptor = held.enter_context(_leased(path, when_taken, shared))
        yield descriptor


@contextmanager
def exclusively(path: Path, when_taken: Callable[[], None] = lambda: None) -> Iterator[None]:
    """As `locked`, for a lock that no child inherits. It leaves no file behind."""
    with locked(path, when_taken):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _create(path: Path) -> int:
    """A trace's lock may be older than its manifest, and whoever may read the trace must be able to copy it."""
    access = access_within if (path.parent / MANIFEST_FILE).exists() else access_for_new
    return access(path.parent).open(path, os.O_RDWR | os.O_CREAT)


def _flock(path: Path, when_taken: Callable[[], None], kind: int) -> int:
    while True:
        with ExitStack() as unless_held:
            descriptor = _create(path)
            unless_held.callback(os.close, descriptor)
            try:
                try:
                    fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
                except BlockingIOError:
                    when_taken()
                    fcntl.flock(descriptor, kind)

                # The last holder may have removed the file, and a lock on that one keeps nobody out.
                if os.path.samestat(os.fstat(descriptor), _fresh_stat(path)):
                    unless_held.pop_all()
                    return descriptor
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise


@contextmanager
def _leased(path: Path, when_taken: Callable[[], None], shared: bool) -> Iterator[int]:
    """Each contender puts down its own file and then looks for the others', so at most one finds none."""
    lease = path.with_name(f"{path.name}~{'shared' if shared else 'exclusive'}~{uuid.uuid4().hex}")
    released = threading.Event()
    with ExitStack() as held:
        beacon = os.open(_beacon(lease), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        held.callback(os.close, beacon)
        held.callback(_remove, lease)
        with suppress(OSError):
            fcntl.flock(beacon, fcntl.LOCK_EX)

        rivals = f"{path.name}~{'exclusive~' if shared else ''}"
        for tries in count(1):
            os.close(_create(lease))
            # By the file system's clock, which the machines' own may not agree with.
            now = lease.stat().st_mtime
            others = [other for other in path.parent.iterdir() if other.name.startswith(rivals) and other != lease]
            if not any(_is_held(other, now) for other in others):
                break

            lease.unlink()
            if tries >= _TRIES_BEFORE_TAKEN:
                when_taken()
            # Not the module's own generator, which a trainer seeds alike on every rank.
            time.sleep(random.SystemRandom().uniform(0, min(0.02 * tries, 1)))

        held.callback(released.set)
        threading.Thread(target=_renew, args=(lease, released), name="rolltape-lease", daemon=True).start()
        yield beacon


def _beacon(lease: Path) -> Path:
    """A local file that the holder keeps locked. On its own machine, that shows at once whether it is alive."""
    return Path(tempfile.gettempdir()) / f"rolltape-{lease.name.rpartition('~')[2]}.lock"


def _is_held(lease: Path, now: float) -> bool:
    """Removes a lease that has ended."""
    try:
        with _beacon(lease).open("r+b") as beacon:
            fcntl.flock(beacon, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        try:
            if now - _fresh_stat(lease).st_mtime < LEASE_SECONDS:
                return True
        except PermissionError:
            return True
        except OSError:
            return False  # it has just been given back
    _remove(lease)
    return False


def _renew(lease: Path, released: threading.Event) -> None:
    while not released.wait(RENEWAL_SECONDS):
        with suppress(OSError):
            os.utime(lease)


def _remove(lease: Path) -> None:
    for file in (lease, _beacon(lease)):
        with suppress(OSError):
            file.unlink()


def _fresh_stat(path: Path) -> os.stat_result:
    """NFS answers `stat` from its cache, and asks the server when a file is opened."""
    with path.open("rb") as file:
        return os.fstat(file.fileno())
