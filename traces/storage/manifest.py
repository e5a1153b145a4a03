"""Begins a trace, and reads and writes its small JSON files, each of which carries a checksum."""

import json
import os
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

from rolltape.traces.errors import DamagedTraceError, RolltapeError
from rolltape.traces.secrets import scrub
from rolltape.traces.storage.access import Access, access_for_new, access_within, closed_to_us
from rolltape.traces.storage.layout import MANIFEST_FILE, TRAINER
from rolltape.traces.storage.locks import exclusively
from rolltape.traces.storage.mounts import again_if_stale, check_file_system, draft_in

FORMAT_VERSION = 2
_LOCK = ".manifest.lock"


class ReplayShape(TypedDict, total=False):
    """What a reader relies on in `replay`. A checksum shows only that the bytes are as they were written."""

    mode: str
    source: str
    complete: bool
    selected: int  # rollouts that it was to replay
    skipped: dict[str, int]  # rollouts, by reason
    not_reproduced: dict[str, int]  # rollouts, by what they were replayed without


class ManifestShape(TypedDict, total=False):
    writers: int
    replay: ReplayShape


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def encode(content: dict[str, Any]) -> bytes:
    # Through JSON and back, so that the checksum covers what a reader will see: keys become strings.
    content = json.loads(json.dumps(content))
    return json.dumps(content | {"crc32": _checksum(content)}, indent=1).encode()


def decode(data: bytes, name: str) -> dict[str, Any]:
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise DamagedTraceError(name, "is not valid JSON")

    # Before the checksum, which a later format may compute differently.
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise RolltapeError(
            f"{name} is in trace format {version}, and this rolltape reads up to {FORMAT_VERSION}. Upgrade rolltape."
        )
    if content.pop("crc32", None) != _checksum(content):
        raise DamagedTraceError(name, "fails its checksum")
    return content


def read_json(path: Path) -> dict[str, Any]:
    return decode(again_if_stale(path.read_bytes), str(path))


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replaces a file in one step, so that readers see the old content or the new."""
    with _drafted(path, content, access_within(path.parent)) as draft:
        draft.replace(path)


@contextmanager
def _drafted(path: Path, content: dict[str, Any], access: Access) -> Iterator[Path]:
    draft = draft_in(path.parent)
    try:
        with open(draft, "xb", opener=access.open) as file:
            file.write(encode(content))
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def is_trace(path: Path) -> bool:
    """Raises if this user may not look."""
    try:
        return b'"rolltape"' in again_if_stale((path / MANIFEST_FILE).read_bytes)
    except PermissionError:
        raise closed_to_us(path / MANIFEST_FILE) from None
    except OSError:
        return False


def is_vacant(folder: Path) -> bool:
    return all(entry.name.startswith(".") for entry in folder.iterdir())


def create_trace(path: Path) -> dict[str, Any]:
    """Makes `path` a trace unless it is one, and returns its manifest. Many processes may do so at once."""
    if not is_trace(path):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Listed before the second look: another process writes the manifest before anything else.
        if is_vacant(path):
            _begin(path)
        elif not is_trace(path):
            raise RolltapeError(f"{path} holds other files and is not a trace. Choose a new or empty directory.")
    return read_json(path / MANIFEST_FILE)


def _begin(path: Path) -> None:
    """The first manifest stays, since writers note its id."""
    check_file_system(path)
    is_inside = path.name == TRAINER and is_trace(path.parent)
    access = access_within(path.parent) if is_inside else access_for_new(path)
    access.grant_folder(path.resolve())

    file = path / MANIFEST_FILE
    content = {"format": "rolltape", "format_version": FORMAT_VERSION, "id": uuid.uuid4().hex}
    with _drafted(file, content, access) as draft:
        try:
            # Of many machines one succeeds, even on a mount whose locks hold only within each.
            file.hardlink_to(draft)
        except FileExistsError:
            pass
        except OSError:  # this file system has no hard links
            with exclusively(path / _LOCK):
                if not file.exists():
                    draft.replace(file)


def update_manifest(path: Path, **entries: Any) -> None:
    """Stores them without credentials. Many processes may do so at once."""
    stored = scrub(entries)
    if "signature" in entries.get("replay", {}):
        stored["replay"]["signature"] = scrub(entries["replay"]["signature"])  # a digest, whatever its name suggests
    _change(path, lambda content: content | stored)


def count_writer(path: Path, number: int) -> None:
    """Notes that the trace has this writer, and so every earlier one, so that a copy which lacks some shows it."""
    _change(path, lambda content: content | {"writers": max(writers_in(content), number + 1)})


def writers_in(content: dict[str, Any]) -> int:
    """How many writers a manifest knows of."""
    writers = content.get("writers")
    return max(writers, 0) if isinstance(writers, int) else 0


def _change(path: Path, changed: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    file = path / MANIFEST_FILE
    # Every rank of a job asks for the same change, and only the first need make it.
    if changed(content := read_json(file)) != content:
        with exclusively(path / _LOCK):
            if changed(content := read_json(file)) != content:
                write_json(file, changed(content))
