"""The trace that a replay writes: begun, resumed, or put back as it was when nothing came of the replay."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.recovery import seal
from rolltape.traces.storage import manifest
from rolltape.traces.storage.access import make_folder
from rolltape.traces.storage.layout import REPORTS_FOLDER
from rolltape.traces.storage.locks import locked
from rolltape.traces.storage.output import check_output, claimed, discard_replaced, set_aside

# Every engine that writes holds this one shared, so that its holder alone knows them all to be gone.
WRITING_LOCK = ".writing"


def check(path: Path, signature: str, force: bool) -> bool:
    """Whether the replay resumes. Raises if the path holds something to keep."""
    if manifest.is_trace(path) and not force:
        trace = Trace(path, salvage=True)
        if not trace.replay.get("complete", True):
            if trace.replay.get("signature") == signature or not trace.rollout_count:
                return trace.replay.get("signature") == signature
            raise RolltapeError(
                f"{path} holds an unfinished replay of another trace, or with other options. "
                "Repeat that command to resume it, choose another path, or pass --force to replace it."
            )
    check_output(path, force)
    return False


@contextmanager
def opened(path: Path, notes: dict[str, Any], force: bool) -> Iterator[None]:
    with claimed(path, "replay"), ExitStack() as cleanup:
        cleanup.callback(_remove_unused_lock, path)
        with locked(path / WRITING_LOCK):
            if check(path, notes["signature"], force):
                cleanup.callback(discard_replaced, path)
            else:
                cleanup.enter_context(set_aside(path, lambda: _has_something_to_show(path)))
                manifest.create_trace(path)
                manifest.update_manifest(path, replay=notes)
                make_folder(path / REPORTS_FOLDER)
        yield


def settle(path: Path) -> set[str]:
    """Waits until no engine writes, keeps only whole rollouts, and returns their ids."""
    with locked(path / WRITING_LOCK):
        seal(path)
    return {name for batch in Trace(path).batches() for name in batch["id"].to_pylist()}


def _has_something_to_show(path: Path) -> bool:
    return manifest.is_trace(path) and bool(Trace(path, salvage=True).replay.get("complete") or settle(path))


def _remove_unused_lock(path: Path) -> None:
    if not manifest.is_trace(path):
        (path / WRITING_LOCK).unlink(missing_ok=True)
