"""Rollouts that wait on disk for their partners, in partitions by id that each fit in memory."""

import os
import tempfile
import zlib
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from rolltape.analysis.ragged import pack
from rolltape.traces.columns import Array
from rolltape.traces.reader import merged


class Spill:
    def __init__(self, partitions: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._size = 0
        self._schema: pa.Schema | None = None
        self._places: list[list[tuple[int, int]]] = [[] for _ in range(partitions)]

    @property
    def used(self) -> bool:
        return self._schema is not None

    def add(self, batches: list[pa.RecordBatch]) -> None:
        for batch in batches:
            self._write(batch)

    def partitions(self) -> Iterator[list[pa.RecordBatch]]:
        for places in self._places:
            parts = [pa.ipc.read_record_batch(os.pread(self._file.fileno(), *place), self._schema) for place in places]
            yield [merged(parts)] if parts else []

    def close(self) -> None:
        self._file.close()

    def _write(self, batch: pa.RecordBatch) -> None:
        # Prompts are only tested for equality, and can be most of a trace.
        digests = pack(_checksums(batch["prompt_token_ids"]), np.ones(len(batch), np.int64))
        batch = batch.set_column(batch.schema.get_field_index("prompt_token_ids"), "prompt_token_ids", digests)
        partition = _checksums(batch["id"].cast(pa.binary())) % len(self._places)
        order = np.argsort(partition, kind="stable")
        batch, self._schema = batch.take(order), batch.schema
        bounds = np.searchsorted(partition[order], np.arange(len(self._places) + 1))
        for places, (start, end) in zip(self._places, pairwise(bounds), strict=True):
            if end > start:
                size = self._file.write(batch[start:end].serialize())
                places.append((size, self._size))
                self._size += size
        self._file.flush()


def _checksums(column: pa.Array) -> Array:
    return np.fromiter(map(zlib.crc32, column.to_pylist()), np.uint32, len(column))
