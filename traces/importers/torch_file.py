"""What torch.save writes, read without torch: a zip of one pickle and the bytes of its tensors."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.unpickle import Call, unpickle

MAX_PICKLE_BYTES = 2**31
_DTYPES = {"Long": "<i8", "Int": "<i4", "Byte": "u1", "Bool": "?", "Double": "<f8", "Float": "<f4", "Half": "<f2"}
_STORAGES = {f"torch {name}Storage": np.dtype(dtype) for name, dtype in (_DTYPES | {"BFloat16": "<u2"}).items()}
_MALFORMED = (zipfile.BadZipFile, ValueError, LookupError, TypeError, EOFError, OverflowError, RuntimeError, OSError)


class TorchFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._storages: dict[str, bytes] = {}
        with self._explained():
            self._zip = zipfile.ZipFile(file)
            self.size = path.stat().st_size
            # torch never compresses, so no member can outweigh the file.
            members = self._zip.infolist()
            if any(info.compress_type for info in members) or sum(info.compress_size for info in members) > self.size:
                raise ValueError("it is compressed")
            pickled = [info for info in members if info.filename.endswith("/data.pkl")][0]  # noqa: RUF015
            if pickled.compress_size > MAX_PICKLE_BYTES:
                raise RolltapeError(f"{path} holds a pickle of over {MAX_PICKLE_BYTES >> 30} GiB. Dump fewer samples.")
            self._folder = pickled.filename.removesuffix("data.pkl")
            self.content = unpickle(self._zip.read(pickled))

    def resolve(self, value: Any) -> Any:
        """A one-dimensional tensor as an array; anything else as it is."""
        match value:
            case Call(
                ["torch._utils _rebuild_tensor_v2", [Call([storage]), int(offset), [int(size)], [int(step)], *_]]
            ):
                with self._explained():
                    return self._tensor(storage, offset, size, step)
        return value

    def _tensor(self, storage: Any, offset: int, size: int, step: int) -> Any:
        _, kind, key, *_ = storage
        if not isinstance(key, str):
            raise TypeError("a tensor has no storage")
        if key not in self._storages:
            self._storages[key] = self._zip.read(f"{self._folder}data/{key}")
        array = np.frombuffer(self._storages[key], _STORAGES[kind])[offset :: max(step, 1)][:size]
        if len(array) != size:
            raise ValueError("a tensor is longer than its storage")
        return (array.astype(np.uint32) << 16).view(np.float32) if "BFloat16" in kind else array

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _MALFORMED as error:
            raise RolltapeError(f"{self._path} is cut off, damaged or not from torch.save: {error}.") from error
