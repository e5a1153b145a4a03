"""A trace's directory and its small JSON files, each of which carries a checksum."""

import json
import os
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rolltape.traces.errors import DamagedTraceError, RolltapeError
from rolltape.traces.schema import FORMAT_VERSION, MANIFEST_FILE, WRITER_PREFIX
from rolltape.traces.trainer import TRAINER

_OUR_PREFIXES = (WRITER_PREFIX, ".")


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


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replaces a file in one step, so that readers see the old content or the new."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(encode(content))
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def is_trace(path: Path) -> bool:
    with suppress(OSError):
        return b'"rolltape"' in (path / MANIFEST_FILE).read_bytes()
    return False


def create_trace(path: Path) -> None:
    """Makes `path` a trace unless it is one. Many processes may do so at once."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Listed before the check: another process writes the manifest before anything else.
    occupied = any(not entry.name.startswith(".") for entry in path.iterdir())
    if is_trace(path):
        decode((path / MANIFEST_FILE).read_bytes(), str(path / MANIFEST_FILE))
    elif occupied:
        raise RolltapeError(f"{path} holds other files and is not a trace. Choose a new or empty directory.")
    else:
        content = {"format": "rolltape", "format_version": FORMAT_VERSION, "id": uuid.uuid4().hex}
        write_json(path / MANIFEST_FILE, content)


def update_manifest(path: Path, **entries: Any) -> None:
    file = path / MANIFEST_FILE
    write_json(file, decode(file.read_bytes(), str(file)) | entries)


def check_output(path: Path, force: bool) -> None:
    """Refuses an output path that is taken. Even --force replaces only a trace."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not is_trace(path):
        raise RolltapeError(f"{path} exists and is not a trace, so it is left alone. Choose another path.")
    if not force:
        raise RolltapeError(f"{path} already holds a trace. Choose another path, or pass --force to replace it.")
    if others := sorted(set(path.iterdir()) - set(own_entries(path))):
        raise RolltapeError(f"{others[0]} is not part of the trace, and --force would delete it. Move it first.")


def own_entries(trace: Path) -> list[Path]:
    """What rolltape put in a trace's directory. A job may have been told to write its own files there too."""
    ours = [entry for entry in trace.iterdir() if entry.name == MANIFEST_FILE or entry.name.startswith(_OUR_PREFIXES)]
    return ours + [trace / TRAINER] * is_trace(trace / TRAINER)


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
        if is_trace(path):
            shutil.move(path, Path(scratch) / "replaced")
        draft.replace(path)
