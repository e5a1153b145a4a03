"""What network file systems and mounted object stores do otherwise than a disk."""

import errno
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from rolltape.traces.errors import RolltapeError
from rolltape.traces.storage.layout import DRAFT_PREFIX

Result = TypeVar("Result")

_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EINVAL)
_STALE_PAUSES = (0, 0.05, 0.2, 1)  # seconds


def draft_in(folder: Path) -> Path:
    return folder / f"{DRAFT_PREFIX}{uuid.uuid4().hex}"


def check_file_system(folder: Path) -> None:
    """Tries what writing will need, so that a mount which lacks it is refused before any work is done."""
    first, second = draft_in(folder), draft_in(folder)
    try:
        first.write_bytes(b"1")
        with _needing("change a file that has been written", folder), first.open("r+b") as file:
            file.write(b"2")
        with _needing("rename a file", folder):
            first.replace(second)
    except OSError as error:
        # The probe's name would mean nothing to the user.
        raise OSError(error.errno, error.strerror, str(folder)) from None
    finally:
        for probe in (first, second):
            with suppress(OSError):
                probe.unlink()


@contextmanager
def _needing(ability: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        raise RolltapeError(
            f"the file system of {folder} cannot {ability} ({os.strerror(error.errno)}), as is usual for a mounted "
            "object store. Write to a disk or a network file system, and copy the result there afterwards."
        ) from error


def again_if_stale(read: Callable[[], Result]) -> Result:
    """On NFS, reading a file fails if another machine replaces it meanwhile. The new one is whole."""
    for pause in _STALE_PAUSES:
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause)
    return read()
