"""A trace's directory and its small JSON files, each of which carries a checksum."""

import json
import os
import tempfile
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from rolltape.traces.errors import DamagedTraceError, RolltapeError
from rolltape.traces.schema import FORMAT_VERSION, MANIFEST_FILE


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


def is_vacant(folder: Path) -> bool:
    return all(entry.name.startswith(".") for entry in folder.iterdir())


def create_trace(path: Path) -> None:
    """Makes `path` a trace unless it is one. Many processes may do so at once."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Listed before the check: another process writes the manifest before anything else.
    occupied = not is_vacant(path)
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
