"""Files of checksummed zstd frames. In an Arrow file, they hold the schema and then one record batch each.

A header before each frame gives its size, so that a reader can seek, and can tell a torn tail from damage.
Headers are zstd skippable frames, which stock decoders pass over.
"""

import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import pyarrow as pa
import zstandard

from rolltape.traces.columns import token_count
from rolltape.traces.errors import DamagedTraceError
from rolltape.traces.storage.access import private

_MARKER = struct.pack("<II", 0x184D2A5B, 16)
_COUNTS = struct.Struct("<III")
_HEADER_BYTES = len(_MARKER) + _COUNTS.size + 4
_ZSTD_HEADER_BYTES = 18
_ZSTD_FLAGS_END = 5  # a zstd frame begins with a magic number and a byte of flags
_ZSTD_HAS_CHECKSUM = 0x04
MAX_FRAME_BYTES = 2**31


class Content(NamedTuple):
    """Of a frame that is to be written."""

    data: bytes
    rows: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Frame:
    """One that is stored."""

    offset: int  # of the zstd frame, past its header
    size: int
    rows: int
    tokens: int
    unpacked: int  # bytes, as zstd's own header says: unchecked until the frame is read
    schema: pa.Schema | None = field(default=None, compare=False)  # of the batch that it holds


def _header(size: int, rows: int, tokens: int) -> bytes:
    counts = _COUNTS.pack(size, rows, tokens)
    return _MARKER + counts + struct.pack("<I", zlib.crc32(counts))


class FrameFile:
    def __init__(self, path: Path, level: int = 1) -> None:
        self.path = path
        self.size = 0
        self._compressor = zstandard.ZstdCompressor(level=level, write_checksum=True)
        self._file = open(path, "wb", buffering=0, opener=private)  # noqa: SIM115

    def write(self, frames: Iterable[Content]) -> int:
        """Returns their rows, or raises and leaves the file as it was."""
        size, all_rows = self.size, 0
        try:
            for data, rows, tokens in frames:
                packed = self._compressor.compress(data)
                size = self._write_at(_header(len(packed), rows, tokens), size)
                size = self._write_at(packed, size)
                all_rows += rows
        except Exception:
            self._file.truncate(self.size)
            raise

        self.size = size
        return all_rows

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _write_at(self, data: bytes, offset: int) -> int:
        while data:
            written = os.pwrite(self._file.fileno(), data, offset)
            data, offset = data[written:], offset + written
        return offset


class ArrowFile(FrameFile):
    def __init__(self, path: Path, schema: pa.Schema) -> None:
        super().__init__(path)
        self._schema = schema

    def append(self, batches: Iterable[pa.RecordBatch]) -> int:
        head = [] if self.size else [Content(self._schema.serialize())]
        return self.write(chain(head, map(_content_of, batches)))


def _content_of(batch: pa.RecordBatch) -> Content:
    tokens = token_count(batch) if "token_ids" in batch.schema.names else len(batch)
    return Content(batch.serialize(), len(batch), tokens)


@dataclass(frozen=True)
class FrameReader:
    """As a context manager, it closes the file."""

    file: pa.NativeFile
    name: str  # for messages

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.file.close()

    def frames(self) -> Iterator[Frame]:
        """Yields the whole ones, and stops at a torn tail."""
        offset, end = 0, self.file.size()
        while offset + _HEADER_BYTES <= end:
            header = self.file.read_at(_HEADER_BYTES + _ZSTD_HEADER_BYTES, offset)
            size, rows, tokens = _COUNTS.unpack_from(header, len(_MARKER))
            if not header.startswith(_header(size, rows, tokens)):
                raise DamagedTraceError(self.name, f"fails its checksum at byte {offset}")

            offset += _HEADER_BYTES
            if offset + size > end:
                return
            yield Frame(offset, size, rows, tokens, _unpacked_size(header[_HEADER_BYTES:]))
            offset += size

    def contents(self) -> Iterator[bytes]:
        return (self._decompress(frame).to_pybytes() for frame in self.frames())

    def batch_frames(self) -> Iterator[Frame]:
        """Those of an Arrow file that hold batches, without decompressing them."""
        frames = self.frames()
        if first := next(frames, None):
            try:
                schema = pa.ipc.read_schema(self._decompress(first))
            except (pa.ArrowException, OSError) as error:
                raise DamagedTraceError(self.name, "does not start with an Arrow schema") from error
            yield from (replace(frame, schema=schema) for frame in frames)

    def batches(self, known: pa.Schema | None = None) -> Iterator[pa.RecordBatch]:
        return (self.batch(frame, known) for frame in self.batch_frames())

    def batch(self, frame: Frame, known: pa.Schema | None = None) -> pa.RecordBatch:
        """As it is stored, or in a `known` schema: then other fields are ignored, and absent ones are null."""
        message = self._decompress(frame)
        try:
            batch = pa.ipc.read_record_batch(message, frame.schema)
            batch.validate(full=True)
            if known is None or known == frame.schema:
                return batch

            stored = batch.schema.names
            columns = [batch[f.name] if f.name in stored else pa.nulls(len(batch), f.type) for f in known]
            return pa.RecordBatch.from_arrays(columns, schema=known)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise DamagedTraceError(self.name, f"holds invalid Arrow data at byte {frame.offset}") from error

    def table(self, schema: pa.Schema) -> pa.Table | None:
        """All batches at once, several times as fast as `batches` where they are tiny.

        None unless the file is sound, has no torn tail and has exactly this schema. `batches` then says what it holds.
        """
        data = self.file.read_at(self.file.size(), 0)
        offset = frames = 0
        while size := _sound_size(data[offset : offset + _HEADER_BYTES + _ZSTD_FLAGS_END]):
            offset += _HEADER_BYTES + size
            frames += 1
        if offset != len(data):
            return None

        with suppress(pa.ArrowException, OSError, UnicodeDecodeError):
            stream = pa.CompressedInputStream(pa.BufferReader(data), "zstd").read()
            table = pa.ipc.open_stream(stream).read_all()
            table.validate(full=True)
            if table.schema == schema and table.column(0).num_chunks == frames - 1:
                return table
        return None

    def _decompress(self, frame: Frame) -> pa.Buffer:
        data = self.file.read_at(frame.size, frame.offset)
        # Arrow's zstd gives a buffer that a batch can use without a copy.
        with suppress(OSError):
            if frame.unpacked:
                return pa.decompress(data, frame.unpacked, "zstd")
        raise DamagedTraceError(self.name, f"fails its checksum at byte {frame.offset}")


@lru_cache(1024)  # tiny frames have few different headers
def _sound_size(start: bytes) -> int:
    """Of the frame that begins so. 0 if its header is cut off or damaged, or if it has no checksum."""
    if len(start) < _HEADER_BYTES + _ZSTD_FLAGS_END:
        return 0
    size, rows, tokens = _COUNTS.unpack_from(start, len(_MARKER))
    is_sound = start.startswith(_header(size, rows, tokens) + zstandard.FRAME_HEADER) and start[-1] & _ZSTD_HAS_CHECKSUM
    return size if is_sound else 0


def _unpacked_size(start: bytes) -> int:
    """0 for a frame that is not one of ours."""
    try:
        declared = zstandard.get_frame_parameters(start)
    except zstandard.ZstdError:
        return 0
    return declared.content_size if declared.has_checksum and declared.content_size <= MAX_FRAME_BYTES else 0
