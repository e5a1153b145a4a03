"""Where a new trace or file goes.

One process writes to an output at a time. Only what rolltape wrote is ever replaced, and only once there is something
to show. What a killed process left is put right by the next one.
"""

import hashlib
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rolltape.traces.errors import RolltapeError
from rolltape.traces.storage.access import access_for_new
from rolltape.traces.storage.layout import (
    DRAFT_FOLDER,
    DRAFT_PREFIX,
    MANIFEST_FILE,
    REPORTS_FOLDER,
    SEALING_FOLDER,
    TRAINER,
    is_writer,
)
from rolltape.traces.storage.locks import exclusively
from rolltape.traces.storage.manifest import create_trace, is_trace, is_vacant
from rolltape.traces.storage.mounts import check_file_system, draft_in

_LOCK = ".lock"
_REPLACED = ".replaced"
_FILE_DRAFT = ".rolltape-draft-"


def check_output(path: Path, force: bool) -> None:
    """Refuses an output path that is taken. Even --force replaces only a trace."""
    if _was_killed_while_moving(path):
        with claimed(path, "command"):
            pass

    if not path.exists() or (path.is_dir() and is_vacant(path)):
        return
    if not is_trace(path):
        raise RolltapeError(f"{path} exists and is not a trace, so it is left alone. Choose another path.")
    if not force:
        raise RolltapeError(f"{path} already holds a trace. Choose another path, or pass --force to replace it.")

    # The trainer's trace goes as a whole; hidden files beside the trace stay where they are.
    for trace in (path, path / TRAINER) if is_trace(path / TRAINER) else (path,):
        visible = {entry for entry in trace.iterdir() if not entry.name.startswith(".")}
        if others := visible - set(_own_entries(trace)):
            raise RolltapeError(f"{min(others)} is not part of the trace that --force would replace. Move it first.")


@contextmanager
def claimed(path: Path, rival: str) -> Iterator[None]:
    """Makes the folder of a trace, and keeps other commands from writing one there. Removes it if it stays empty."""
    existed = path.exists()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        check_file_system(path)
        if not existed:
            access_for_new(path).grant_folder(path)
        with exclusively(path / _LOCK, lambda: _refuse(rival, path)):
            _recover(path)
            yield
    finally:
        if not existed:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def replacing(path: Path, worth_keeping: Callable[[], bool]) -> Iterator[None]:
    """Claims `path`, empties it of any trace for the block, and puts that back unless the new one is worth keeping."""
    with claimed(path, "command"), set_aside(path, worth_keeping):
        yield


@contextmanager
def set_aside(path: Path, worth_keeping: Callable[[], bool]) -> Iterator[None]:
    """As `replacing`, for a path that is already claimed."""
    if old := _own_entries(path):
        discard_replaced(path)
        (path / _REPLACED).mkdir(mode=0o700)
        try:
            _move(old, path / _REPLACED)
        except BaseException:
            _recover(path)
            raise

    try:
        yield
    finally:
        if worth_keeping():
            discard_replaced(path)
        else:
            _put_back(path)


def discard_replaced(path: Path) -> None:
    # Under its own name, half of it would be taken for something to put back.
    with suppress(FileNotFoundError):
        shutil.rmtree((path / _REPLACED).rename(draft_in(path)), ignore_errors=True)


@contextmanager
def new_trace(path: Path, force: bool = False) -> Iterator[Path]:
    """Yields a draft trace that takes the place of `path` only if the block succeeds."""
    check_output(path, force)
    folder = path.resolve()
    with _tidy_when_terminated(), claimed(folder, "command"):
        # Another command may have finished there since the first look.
        check_output(path, force)
        draft = folder / DRAFT_FOLDER
        try:
            create_trace(draft)
            yield draft
            # A recording that was started through the environment claims nothing.
            check_output(path, force)
            access_for_new(folder).grant_folder(folder)
            with set_aside(folder, lambda: is_trace(folder)):
                _move(list(draft.iterdir()), folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def new_file(output: Path, force: bool) -> Iterator[Path]:
    """Yields a draft, as private as a trace, that takes the place of `output` only if the block succeeds.

    The draft has the output's name, in lower case.
    """
    _check_file(output, force)
    target = output.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    check_file_system(target.parent)
    _remove_abandoned_drafts(target.parent)

    scratch = target.with_name(_FILE_DRAFT + hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16])
    with _tidy_when_terminated(), _scratch_folder(scratch, output):
        draft = scratch / output.name.lower()
        os.close(access_for_new(target.parent).open(draft, os.O_WRONLY | os.O_CREAT))
        yield draft
        _check_file(output, force)
        draft.replace(target)


def _check_file(output: Path, force: bool) -> None:
    if output.exists() and not output.is_file():
        raise RolltapeError(f"{output} exists and is not a file. Choose another path.")
    if trace := trace_holding(output):
        raise RolltapeError(f"{output} would overwrite a part of the trace {trace}. Choose another path.")
    if output.exists() and not force:
        raise RolltapeError(f"{output} exists. Choose another path, or pass --force to replace it.")


def trace_holding(file: Path) -> Path | None:
    """The trace that `file` is a part of."""
    file = file.resolve()
    part = file.parent if is_writer(file.parent.name) and file.exists() else file
    is_part = part.name == MANIFEST_FILE or is_writer(part.name)
    return part.parent if is_part and is_trace(part.parent) else None


@contextmanager
def _scratch_folder(scratch: Path, output: Path) -> Iterator[None]:
    with exclusively(scratch.with_suffix(_LOCK), lambda: _refuse("command", output)):
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            scratch.mkdir(mode=0o700)
            yield
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    for lock in folder.glob(f"{_FILE_DRAFT}*{_LOCK}"):
        with suppress(RolltapeError, OSError), _scratch_folder(lock.with_suffix(""), lock):
            pass


def _refuse(rival: str, output: Path) -> None:
    raise RolltapeError(f"another {rival} is writing to {output}. Wait for it, or choose another path.")


class _Terminated(BaseException):
    pass


@contextmanager
def _tidy_when_terminated() -> Iterator[None]:
    """A signal that would end the process on the spot ends it once the block has cleaned up."""

    def unwind(number: int, _: object) -> None:
        received.append(number)
        raise _Terminated

    received: list[int] = []
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL]
    caught = fatal if threading.current_thread() is threading.main_thread() else []
    for number in caught:
        signal.signal(number, unwind)

    try:
        yield
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _was_killed_while_moving(path: Path) -> bool:
    """Or is moving now. With a manifest in both places, the old trace is aside and the new one stands."""
    return not (is_trace(path) and is_trace(path / _REPLACED)) and (path / _REPLACED).is_dir()


def _recover(path: Path) -> None:
    """Undoes what a command had half done when it was killed."""
    if _was_killed_while_moving(path):
        if is_trace(path / _REPLACED):
            _put_back(path)
        else:
            _move_back(path)

    shutil.rmtree(path / DRAFT_FOLDER, ignore_errors=True)
    for discarded in filter(Path.is_dir, path.glob(f"{DRAFT_PREFIX}*")):
        shutil.rmtree(discarded, ignore_errors=True)


def _put_back(path: Path) -> None:
    for entry in sorted(_own_entries(path), key=lambda entry: entry.name != MANIFEST_FILE):
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    _move_back(path)


def _move_back(path: Path) -> None:
    # The manifest goes first: while it is set aside, whatever lies in `path` counts as the new trace's.
    for entry in sorted((path / _REPLACED).glob("*"), key=lambda entry: entry.name != MANIFEST_FILE):
        shutil.move(entry, path / entry.name)
    discard_replaced(path)


def _own_entries(trace: Path) -> list[Path]:
    """What rolltape put in a trace's directory. A job may have been told to write its own files there too."""
    named = (MANIFEST_FILE, REPORTS_FOLDER, SEALING_FOLDER, *[TRAINER] * is_trace(trace / TRAINER))
    return [entry for entry in trace.iterdir() if entry.name in named or is_writer(entry.name)]


def _move(entries: list[Path], folder: Path) -> None:
    # The manifest arrives last, so that a part of a trace is never taken for the whole.
    for entry in sorted(entries, key=lambda entry: entry.name == MANIFEST_FILE):
        shutil.move(entry, folder / entry.name)
