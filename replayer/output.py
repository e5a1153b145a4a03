"""The trace that a replay writes: begun, resumed, or put back as it was when nothing came of the replay."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rolltape.replayer.locks import locked
from rolltape.traces import manifest
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.recovery import seal

REPORTS = ".reports"
# Every engine that writes holds this one shared, so that its holder alone knows them all to be gone.
WRITING_LOCK = ".writing"
_DRIVER_LOCK = ".replaying"
_REPLACED = ".replaced"


def check(path: Path, signature: str, force: bool) -> bool:
    """Whether the replay resumes. Raises if the path holds something to keep."""
    if path.is_dir() and all(entry.name.startswith(".") for entry in path.iterdir()):
        return False
    if manifest.is_trace(path) and not force:
        trace = Trace(path, salvage=True)
        if not trace.replay.get("complete", True):
            if trace.replay.get("signature") == signature or not trace.rollout_count:
                return trace.replay.get("signature") == signature
            raise RolltapeError(
                f"{path} holds an unfinished replay of another trace, or with other options. "
                "Repeat that command to resume it, choose another path, or pass --force to replace it."
            )
    manifest.check_output(path, force)
    return False


@contextmanager
def opened(path: Path, notes: dict[str, Any], force: bool) -> Iterator[None]:
    def refuse() -> None:
        raise RolltapeError(f"another replay is writing to {path}. Wait for it, or choose another path.")

    existed = path.exists()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(path / _DRIVER_LOCK, refuse):
        with locked(path / WRITING_LOCK):
            if not check(path, notes["signature"], force):
                _begin(path, notes)
        try:
            yield
        except BaseException:
            if not settle(path):
                _undo(path, existed)
            raise
        finally:
            shutil.rmtree(path / _REPLACED, ignore_errors=True)


def settle(path: Path) -> set[str]:
    """Waits until no engine writes, keeps only whole rollouts, and returns their ids."""
    with locked(path / WRITING_LOCK):
        seal(path)
    return {name for batch in Trace(path).batches() for name in batch["id"].to_pylist()}


def _begin(path: Path, notes: dict[str, Any]) -> None:
    # What --force replaces is kept until the replay has something to show.
    if contents := _contents(path):
        shutil.rmtree(path / _REPLACED, ignore_errors=True)
        (path / _REPLACED).mkdir()
        for entry in contents:
            entry.rename(path / _REPLACED / entry.name)
    manifest.create_trace(path)
    manifest.update_manifest(path, replay=notes)
    (path / REPORTS).mkdir(mode=0o700)


def _undo(path: Path, existed: bool) -> None:
    for entry in _contents(path):
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    for entry in list((path / _REPLACED).glob("*")):
        entry.rename(path / entry.name)
    for name in (WRITING_LOCK, _DRIVER_LOCK):
        (path / name).unlink()
    if not existed:
        with suppress(OSError):
            path.rmdir()


def _contents(path: Path) -> list[Path]:
    return [entry for entry in manifest.own_entries(path) if not entry.name.startswith(".") or entry.name == REPORTS]
