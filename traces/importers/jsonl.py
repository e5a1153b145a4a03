"""The lines of a JSONL file, compressed or not, as records."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import orjson
import pyarrow as pa

from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.record import Record
from rolltape.traces.writer import BATCH_ROLLOUTS, BATCH_TOKENS

MAX_LINE_BYTES = 256 * 2**20
# About one batch of the trace: a prompt's token takes 8 bytes of JSON, and a generated one 28.
_STRETCH_BYTES = 10 * BATCH_TOKENS
_CODECS = {".gz": "gzip", ".zst": "zstd"}
_BLANK = object()


class CutOffError(RolltapeError):
    """A file ends in mid-line, as after a crash. All that came before is sound."""


@dataclass(frozen=True)
class Lines:
    """A stretch of a file, not yet parsed."""

    path: Path
    first: int  # the first line's number
    texts: list[bytes]

    def places(self) -> list[str]:
        start = f"{self.path}, line "
        return [f"{start}{number}" for number in range(self.first, self.first + len(self.texts))]

    def records(self) -> Iterator[Record]:
        """One record for a line that holds an object, and one for each object of a line that holds a list."""
        for line, place in zip(self.texts, self.places(), strict=True):
            value = _BLANK if line.isspace() else _parse(line, place)
            if isinstance(value, dict):
                yield Record(value, place)
            elif isinstance(value, list):
                yield from Record({"": value}, place).children("")
            elif value is not _BLANK:
                raise RolltapeError(f"{place}: each line must hold a JSON object.")


def read_lines(path: Path, file: BinaryIO) -> Iterator[Lines]:
    """In stretches. The first line comes by itself: it tells the format, and may describe the whole trace."""
    first, texts, size = 1, [], 0
    try:
        for number, line in _lines(path, file):
            texts.append(line)
            size += len(line)
            if number == 1 or size >= _STRETCH_BYTES or len(texts) == BATCH_ROLLOUTS:
                yield Lines(path, first, texts)
                first, texts, size = number + 1, [], 0
    except RolltapeError:
        if texts:
            yield Lines(path, first, texts)
        raise

    if texts:
        yield Lines(path, first, texts)


def _lines(path: Path, file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    codec = _CODECS.get(path.suffix.lower())
    # The buffer is small, because the read that meets a cut gives nothing of what came before it.
    stream = io.BufferedReader(pa.CompressedInputStream(file, codec), 4096) if codec else file

    number = 0
    try:
        while line := stream.readline(MAX_LINE_BYTES + 1):
            number += 1
            if len(line) > MAX_LINE_BYTES:
                raise RolltapeError(f"{path}, line {number} is over {MAX_LINE_BYTES >> 20} MiB. Split it.")
            yield number, line
    except (OSError, pa.ArrowException) as error:
        if "Truncated" in str(error):
            raise CutOffError(f"{path} is cut off after line {number}") from error
        raise RolltapeError(f"{path}, line {number + 1} is damaged, or not what the name says: {error}.") from error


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
    if b"}\r{" in line or b"]\r[" in line:
        return RolltapeError(f"{place}: the lines end in a bare carriage return. Save the file with LF or CRLF.")

    why = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}" if type(error) is json.JSONDecodeError else error
    return RolltapeError(f"{place} is not valid JSON: {why}. Correct or remove the line.")
