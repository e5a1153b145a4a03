"""Finds a user's files and streams the records in them."""

import glob
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import orjson
import pyarrow as pa

from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.record import Record
from rolltape.traces.manifest import is_trace

MAX_LINE_BYTES = 256 * 2**20
CODECS = {".gz": "gzip", ".zst": "zstd"}
_DUMP_NAME = re.compile(r"[^.].*\.((jsonl|ndjson)(\.gz|\.zst)?|parquet|pt)", re.I)


class CutOffError(RolltapeError):
    """A file ends in mid-line, as after a crash. All that came before is sound."""


def find_files(patterns: Sequence[str]) -> list[Path]:
    """Files, folders and globs. A file that is named twice counts once."""
    found: dict[Path, Path] = {}
    for pattern in patterns:
        named = Path(pattern).expanduser()
        matches = [named] if named.exists() else [*map(Path, glob.glob(str(named), recursive=True))]  # noqa: PTH207
        if not matches:
            raise RolltapeError(f"there is no file at {pattern}. Check the path.")
        if is_trace(named):
            raise RolltapeError(f"{pattern} is a trace already, and needs no import.")
        files = [file for match in matches for file in _dumps_under(match)]
        if not files:
            raise RolltapeError(f"{pattern} holds no .jsonl, .parquet or .pt files. Name the files to import.")
        for file in sorted(files, key=_natural_order):
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _dumps_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [file for file in path.rglob("*") if _DUMP_NAME.fullmatch(file.name) and file.is_file()]


def _natural_order(path: Path) -> list[Any]:
    """step2 comes before step10."""
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"([0-9]+)", str(path)))]


def json_records(path: Path, file: BinaryIO) -> Iterator[Record]:
    """One record for a line that holds an object, and one for each object of a line that holds a list."""
    for number, line in _lines(path, file):
        place = f"{path}, line {number}"
        value = _parse(line, place)
        if isinstance(value, dict):
            yield Record(value, place)
        elif isinstance(value, list):
            yield from Record({"": value}, place).children("")
        elif value is not _BLANK:
            raise RolltapeError(f"{place}: each line must hold a JSON object.")


def _lines(path: Path, file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    codec = CODECS.get(path.suffix.lower())
    stream = io.BufferedReader(pa.CompressedInputStream(file, codec), 2**18) if codec else file
    number = 0
    try:
        while line := stream.readline(MAX_LINE_BYTES + 1):
            number += 1
            if len(line) > MAX_LINE_BYTES:
                raise RolltapeError(
                    f"{path}, line {number} is over {MAX_LINE_BYTES >> 20} MiB. Put one rollout a line."
                )
            yield number, line
    except (OSError, pa.ArrowException) as error:
        if "Truncated" in str(error):
            raise CutOffError(f"{path} is cut off after line {number}") from error
        raise RolltapeError(f"cannot read {path} after line {number}: {error}.") from error


_BLANK = object()


def _parse(line: bytes, place: str) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        pass
    # Python's own parser is slower, and also takes the NaN and Infinity that Python writes.
    try:
        text = line.decode("utf-8-sig")
        return json.loads(text) if text.strip() else _BLANK
    except (ValueError, RecursionError) as error:
        raise _explain(error, line, place) from error


def _explain(error: Exception, line: bytes, place: str) -> RolltapeError:
    if isinstance(error, UnicodeDecodeError) and error.reason != "unexpected end of data":
        return RolltapeError(f"{place} is not UTF-8 text. Save it as UTF-8; name a compressed file .gz or .zst.")
    if line.strip() in (b"{", b"["):
        return RolltapeError(f"{place}: this JSON spans several lines. Put one object a line, as `jq -c` does.")
    if not isinstance(error, json.JSONDecodeError | UnicodeDecodeError):
        return RolltapeError(f"{place} is nested too deeply, or holds too long a number.")
    if not line.endswith(b"\n") and line.startswith((b"{", b"[")) and "Extra data" not in str(error):
        return CutOffError(f"{place}, the last, is cut off or not valid JSON")
    reason = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}" if hasattr(error, "pos") else error
    return RolltapeError(f"{place} is not valid JSON: {reason}. Correct or remove the line.")
