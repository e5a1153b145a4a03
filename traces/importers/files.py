"""Finds the files that a user means, and opens each as its name suggests."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.format import RECORD_INSTEAD, NoRolloutsError
from rolltape.traces.importers.formats.slime import slime_records
from rolltape.traces.importers.jsonl import Lines, read_lines
from rolltape.traces.importers.parquet import parquet_records
from rolltape.traces.importers.record import Record
from rolltape.traces.storage.manifest import is_trace

_DUMP_NAME = re.compile(r"[^.].*\.((jsonl|ndjson)(\.gz|\.zst)?|parquet|pt)", re.I)
_ARCHIVES = (".zip", ".tar", ".tgz", ".tzst", ".txz", ".tbz2", ".7z", ".rar")
_OTHER_CODECS = (".bz2", ".xz", ".lz4")
_PICKLES = (".pkl", ".pickle", ".bin")


@dataclass(frozen=True)
class File:
    path: Path
    named: bool  # False if it merely lies in a folder that was named

    @property
    def size(self) -> int:
        return self.path.stat().st_size


def find_files(patterns: Sequence[str | os.PathLike[str]]) -> list[File]:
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


def contents(path: Path, file: BinaryIO) -> Iterator[Record | Lines]:
    suffix = path.suffix.lower()
    if suffix in _ARCHIVES or path.stem.lower().endswith(".tar"):
        raise RolltapeError(f"{path} is an archive. Unpack it, and import the folder.")
    if suffix in _OTHER_CODECS:
        raise RolltapeError(f"{path} is compressed, and only .gz and .zst are read as they are. Decompress it first.")
    if suffix in _PICKLES:
        raise NoRolloutsError(f"{path} is a pickle, and of those only slime's .pt files are read. {RECORD_INSTEAD}")

    if suffix == ".parquet":
        return parquet_records(path, file)
    if suffix == ".pt":
        return slime_records(path, file)
    return read_lines(path, file)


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
