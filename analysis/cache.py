"""Comparisons on disk. Traces are never written to, and a result is used only for the very traces it came from."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from rolltape.traces.reader import Trace
from rolltape.traces.storage.cache import cache_root

KEPT_BYTES = 2 * 2**30
KEPT_FILES = 256

Result = tuple[pa.Table, dict[str, Any]]


def private_folder() -> Path:
    """Where whatever is derived from traces goes. It may not exist, if it cannot be made."""
    folder = Path(os.environ.get("ROLLTAPE_COMPARISONS") or cache_root() / "comparisons")
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def cached(traces: Sequence[Trace], options: object, compute: Callable[[], Result]) -> Result:
    """A table and what goes with it, from disk if these traces have not changed since it was computed."""
    folder = private_folder()
    places = [trace.location if "://" in trace.location else os.path.realpath(trace.location) for trace in traces]
    # Named after the places, so that the result for a trace that grows replaces the one before.
    file = folder / f"{hashlib.sha256(json.dumps([places, options]).encode()).hexdigest()[:32]}.arrow"
    state = [_code_digest(), *(trace.digest for trace in traces)]
    with suppress(OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        stored = pa.ipc.open_file(pa.memory_map(str(file)))
        notes = json.loads(stored.schema.metadata[b"rolltape"])
        if notes["state"] == state:
            for trace, damage in zip(traces, notes["damage"], strict=True):
                trace.damage.update(damage)
            return stored.read_all().replace_schema_metadata(), notes["content"]
    table, content = compute()
    notes = {"state": state, "damage": [sorted(trace.damage) for trace in traces], "content": content}
    # A cache that cannot be written only costs time.
    with suppress(OSError):
        _store(file, table.replace_schema_metadata({"rolltape": json.dumps(notes)}))
    return table, content


def _code_digest() -> str:
    """Another rolltape may decide otherwise."""
    files = sorted(file for pattern in ("*.py", "*.json") for file in Path(__file__).parent.rglob(pattern))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _store(file: Path, table: pa.Table) -> None:
    descriptor, draft = tempfile.mkstemp(dir=file.parent, suffix=".arrow")
    os.close(descriptor)
    try:
        with pa.ipc.new_file(draft, table.schema) as writer:
            writer.write_table(table)
        Path(draft).replace(file)
    finally:
        Path(draft).unlink(missing_ok=True)
    _evict(file.parent)


def _evict(folder: Path) -> None:
    ours = [*folder.glob("?" * 32 + ".arrow"), *folder.glob("tmp????????.arrow")]
    total = 0
    for count, file in enumerate(sorted(ours, key=lambda file: -file.stat().st_mtime)):
        total += file.stat().st_size
        if count and (total > KEPT_BYTES or count >= KEPT_FILES):
            file.unlink()
