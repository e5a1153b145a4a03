"""Files of checksummed zstd frames. In an Arrow file, they hold the schema and then one record batch each.

A header before each frame gives its size, so that a reader can seek, and can tell a torn tail from damage.
Headers are zstd skippable frames, which stock decoders pass over.
"""

import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import pyarrow as pa
import zstandard

from rolltape.traces.columns import token_count
from rolltape.traces.errors import DamagedTraceError
from rolltape.traces.storage.access import private

_MARKER = struct.pack("<II", 0x184D2A5B, 16)
_COUNTS = struct.Struct("<III")
_HEADER_BYTES = len(_MARKER) + _COUNTS.size + 4
_ZSTD_HEADER_BYTES = 18
MAX_FRAME_BYTES = 2**31


@dataclass(frozen=True)
class Frame:
    offset: int  # of the zstd frame, past its header
    size: int
    rows: int
    tokens: int
    unpacked: int  # bytes, as zstd's own header says: unchecked until the frame is read


def _header(size: int, rows: int, tokens: int) -> bytes:
    counts = _COUNTS.pack(size, rows, tokens)
    return _MARKER + counts + struct.pack("<I", zlib.crc32(counts))


class FrameFile:
    def __init__(self, path: Path, level: int = 1) -> None:
        self.path = path
        self.size = 0
        self._compressor = zstandard.ZstdCompressor(level=level, write_checksum=True)
        self._file = open(path, "wb", buffering=0, opener=private)  # noqa: SIM115

    def write(self, frames: Iterable[tuple[bytes, int, int]]) -> int:
        """Takes each frame's content, rows and tokens. Returns all rows, or raises and leaves the file as it was."""
        size, all_rows = self.size, 0
        try:
            for content, rows, tokens in frames:
                packed = self._compressor.compress(content)
                size = self._write_at(packed, self._write_at(_header(len(packed), rows, tokens), size))
                all_rows += rows
                del content, packed  # so that the next frame reuses their memory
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
        head = [] if self.size else [(self._schema.serialize(), 0, 0)]
        return self.write(chain(head, map(_frame_of, batches)))


def _frame_of(batch: pa.RecordBatch) -> tuple[bytes, int, int]:
    # Arrow's own pool gives its pages back between calls, and faulting them in again costs more than the copy.
    content = batch.serialize(pa.system_memory_pool())
    return content, len(batch), token_count(batch) if "token_ids" in batch.schema.names else len(batch)


def contents(file: pa.NativeFile, name: str) -> Iterator[bytes]:
    for frame in _scan(file, name):
        yield _decompress(file, name, frame).to_pybytes()


def batch_frames(file: pa.NativeFile, name: str) -> Iterator[tuple[Frame, pa.Schema]]:
    """Finds the frames that hold batches, each with the file's schema, without decompressing them."""
    stored = None
    for frame in _scan(file, name):
        if stored is None:
            stored = _read_schema(file, name, frame)
        else:
            yield frame, stored


def read_all(file: pa.NativeFile, name: str, known: pa.Schema | None = None) -> Iterator[pa.RecordBatch]:
    """Without a `known` schema, as they are stored."""
    for frame, stored in batch_frames(file, name):
        yield read_batch(file, name, frame, stored, known or stored)


def _scan(file: pa.NativeFile, name: str) -> Iterator[Frame]:
    """Yields the whole frames of a file, and stops at a torn tail."""
    offset, end = 0, file.size()
    while offset + _HEADER_BYTES <= end:
        header = file.read_at(_HEADER_BYTES + _ZSTD_HEADER_BYTES, offset)
        size, rows, tokens = _COUNTS.unpack_from(header, len(_MARKER))
        if not header.startswith(_header(size, rows, tokens)):
            raise DamagedTraceError(name, f"fails its checksum at byte {offset}")
        offset += _HEADER_BYTES
        if offset + size > end:
            return
        yield Frame(offset, size, rows, tokens, _unpacked_size(header[_HEADER_BYTES:]))
        offset += size


def _unpacked_size(start: bytes) -> int:
    """0 for a frame that is not one of ours."""
    try:
        declared = zstandard.get_frame_parameters(start)
    except zstandard.ZstdError:
        return 0
    return declared.content_size if declared.has_checksum and declared.content_size <= MAX_FRAME_BYTES else 0


def _read_schema(file: pa.NativeFile, name: str, frame: Frame) -> pa.Schema:
    try:
        return pa.ipc.read_schema(_decompress(file, name, frame))
    except (pa.ArrowException, OSError) as error:
        raise DamagedTraceError(name, "does not start with an Arrow schema") from error


def read_batch(file: pa.NativeFile, name: str, frame: Frame, stored: pa.Schema, known: pa.Schema) -> pa.RecordBatch:
    """Reads one frame as a batch of the `known` schema: other fields are ignored, and absent ones are null."""
    message = _decompress(file, name, frame)
    try:
        batch = pa.ipc.read_record_batch(message, stored)
        batch.validate(full=True)
        if stored == known:
            return batch
        columns = [batch[f.name] if f.name in stored.names else pa.nulls(len(batch), f.type) for f in known]
        return pa.RecordBatch.from_arrays(columns, schema=known)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DamagedTraceError(name, f"holds invalid Arrow data at byte {frame.offset}") from error


def _decompress(file: pa.NativeFile, name: str, frame: Frame) -> pa.Buffer:
    data = file.read_at(frame.size, frame.offset)
    # Arrow's zstd is a little quicker, and takes its memory from a pool.
    with suppress(OSError):
        if frame.unpacked:
            return pa.decompress(data, frame.unpacked, "zstd")
    raise DamagedTraceError(name, f"fails its checksum at byte {frame.offset}")
