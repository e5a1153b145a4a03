"""Where a new trace goes. Only what rolltape wrote is ever replaced, and only once there is something to show."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rolltape.traces.errors import RolltapeError
from rolltape.traces.manifest import create_trace, is_trace, is_vacant
from rolltape.traces.schema import MANIFEST_FILE, REPORTS_FOLDER, SEALING_FOLDER, WRITER_PREFIX
from rolltape.traces.trainer import TRAINER

_REPLACED = ".replaced"
_WRITER = rf"{WRITER_PREFIX}\d+"


def check_output(path: Path, force: bool) -> None:
    """Refuses an output path that is taken. Even --force replaces only a trace."""
    if not path.exists() or (path.is_dir() and is_vacant(path)):
        return
    if not is_trace(path):
        raise RolltapeError(f"{path} exists and is not a trace, so it is left alone. Choose another path.")
    if not force:
        raise RolltapeError(f"{path} already holds a trace. Choose another path, or pass --force to replace it.")
    # The trainer's trace goes as a whole; hidden files beside the trace stay where they are.
    for trace in (path, path / TRAINER) if is_trace(path / TRAINER) else (path,):
        if others := sorted({entry for entry in trace.iterdir() if entry.name[0] != "."} - set(_own_entries(trace))):
            raise RolltapeError(f"{others[0]} is not part of the trace that --force would replace. Move it first.")


@contextmanager
def replacing(path: Path, worth_keeping: Callable[[], bool]) -> Iterator[None]:
    """Empties `path` of any trace for the block, and puts that back unless the new one is worth keeping."""
    existed, replaced = path.exists(), path / _REPLACED
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if old := _own_entries(path):
        shutil.rmtree(replaced, ignore_errors=True)
        replaced.mkdir(mode=0o700)
        _move(old, replaced)
    try:
        yield
    finally:
        if not worth_keeping():
            for entry in _own_entries(path):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            _move(list(replaced.glob("*")), path)
        discard_replaced(path)
        if not existed:
            with suppress(OSError):
                path.rmdir()


def discard_replaced(path: Path) -> None:
    shutil.rmtree(path / _REPLACED, ignore_errors=True)


@contextmanager
def new_trace(path: Path, force: bool = False) -> Iterator[Path]:
    """Yields a draft trace that takes the place of `path` only if the block succeeds."""
    check_output(path, force)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}-") as scratch:
        draft = Path(scratch) / "draft"
        create_trace(draft)
        yield draft
        with replacing(path, lambda: is_trace(path)):
            _move(list(draft.iterdir()), path)


def _own_entries(trace: Path) -> list[Path]:
    """What rolltape put in a trace's directory. A job may have been told to write its own files there too."""
    named = (MANIFEST_FILE, REPORTS_FOLDER, SEALING_FOLDER, *[TRAINER] * is_trace(trace / TRAINER))
    return [entry for entry in trace.iterdir() if entry.name in named or re.fullmatch(_WRITER, entry.name)]


def _move(entries: list[Path], folder: Path) -> None:
    # The manifest arrives last, so that a part of a trace is never taken for the whole.
    for entry in sorted(entries, key=lambda entry: entry.name == MANIFEST_FILE):
        shutil.move(entry, folder / entry.name)
