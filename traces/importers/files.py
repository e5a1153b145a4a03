"""Finds the files that a user means."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rolltape.traces.errors import RolltapeError
from rolltape.traces.storage.manifest import is_trace

_DUMP_NAME = re.compile(r"[^.].*\.((jsonl|ndjson)(\.gz|\.zst)?|parquet|pt)", re.I)


@dataclass(frozen=True)
class File:
    path: Path
    named: bool  # False if it merely lies in a folder that was named


def find_files(patterns: Sequence[str]) -> list[File]:
    """Files, folders and globs. A file that is named twice counts once."""
    found: dict[Path, File] = {}
    for pattern in patterns:
        given = Path(pattern).expanduser()
        matches = [given] if given.exists() else [*map(Path, glob.glob(str(given), recursive=True))]  # noqa: PTH207
        if not matches:
            raise RolltapeError(f"there is no file at {pattern}. Check the path.")
        if is_trace(given):
            raise RolltapeError(f"{pattern} is a trace already, and needs no import.")
        files = [file for match in matches for file in _dumps_under(match)]
        if not files:
            raise RolltapeError(f"{pattern} holds no .jsonl, .parquet or .pt files. Name the files to import.")
        for file in sorted(files, key=lambda file: _natural_order(file.path)):
            found.setdefault(file.path.resolve(), file)
    return sorted(found.values(), key=_slime_step)


def _slime_step(file: File) -> int:
    """slime's two dumps of one step are read together, wherever they lie. Other files keep their order."""
    if file.path.suffix.lower() != ".pt":
        return -1
    numbers = re.findall(r"[0-9]+", file.path.name)[:1] or re.findall(r"[0-9]+", str(file.path))
    return int(numbers[-1]) if numbers else 0


def _dumps_under(path: Path) -> list[File]:
    if not path.is_dir():
        return [File(path, named=True)]
    inside = (file for file in path.rglob("*") if _DUMP_NAME.fullmatch(file.name) and file.is_file())
    return [File(file, named=False) for file in inside]


def _natural_order(path: Path) -> list[Any]:
    """step2 comes before step10."""
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"([0-9]+)", str(path)))]
