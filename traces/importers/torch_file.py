"""What torch.save writes, read without torch: a zip of one pickle and the bytes of its tensors.

The pickle is read as data. Nothing that it names is imported or called: a call becomes an inert `_Call`.
"""

import io
import pickle
import pickletools
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rolltape.traces.errors import RolltapeError

MAX_PICKLE_BYTES = 2**31
_DTYPES = {"Long": "<i8", "Int": "<i4", "Byte": "u1", "Bool": "?", "Double": "<f8", "Float": "<f4", "Half": "<f2"}
_STORAGES = {f"torch {name}Storage": np.dtype(dtype) for name, dtype in (_DTYPES | {"BFloat16": "<u2"}).items()}
_MALFORMED = (zipfile.BadZipFile, ValueError, LookupError, TypeError, EOFError, OverflowError, RuntimeError, OSError)

# Token ids and logprobs are nearly all of a dump. A run of nothing but number opcodes is safe for the C unpickler.
_NUMBERS = re.compile(rb"(?:K.|M..|J....|G........){2,4096}+", re.DOTALL)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = ("INT", "LONG", "FLOAT", "UNICODE", "STRING", "BYTE")
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_CALLS = {"REDUCE": 2, "NEWOBJ": 2, "NEWOBJ_EX": 3, "STACK_GLOBAL": 2, "BINPERSID": 1}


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
            self.content = _unpickle(self._zip.read(pickled))

    def resolve(self, value: Any) -> Any:
        """A one-dimensional tensor as an array; anything else as it is."""
        match value:
            case _Call(
                ["torch._utils _rebuild_tensor_v2", [_Call([storage]), int(offset), [int(size)], [int(step)], *_]]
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


@dataclass(frozen=True, eq=False, repr=False)
class _Call:
    """What the pickle would have built: the function's name and its arguments."""

    parts: list[Any]

    def __repr__(self) -> str:
        return "a Python object"


def _unpickle(data: bytes) -> Any:
    """Raises ValueError or LookupError if the pickle is malformed."""
    machine, stream = _Machine(), io.BytesIO(data)
    for opcode, argument, _ in pickletools.genops(stream):
        machine.step(opcode.name, argument)
        if opcode.name == "MARK":
            while run := _NUMBERS.match(data, stream.tell()):
                machine.stack += pickle.loads(b"(" + run[0] + b"l.")
                stream.seek(run.end())
    return machine.stack[-1]


class _Machine:
    """Tuples become lists, so that nothing nested is ever hashed."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, name: str, argument: Any) -> None:
        if name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
        elif name == "MARK":
            self._marks.append(len(self.stack))
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self._pop(1 if name == "APPEND" else None)
            if isinstance(self.stack[-1], list):
                self.stack[-1] += items
        elif name in ("SETITEM", "SETITEMS"):
            items = self._pop(2 if name == "SETITEM" else None)
            if isinstance(self.stack[-1], dict):
                pairs = zip(items[0::2], items[1::2], strict=True)
                self.stack[-1].update((key, value) for key, value in pairs if isinstance(key, str))
        elif name in ("BUILD", "POP", "POP_MARK"):
            self._pop(None if name == "POP_MARK" else 1)
        elif name not in ("PROTO", "FRAME", "STOP"):
            self.stack.append(self._value(name, argument))

    def _value(self, name: str, argument: Any) -> Any:
        if name in ("BINGET", "LONG_BINGET"):
            return self._memo[argument]
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name == "GLOBAL" or any(kind in name for kind in _LITERALS):
            return argument
        if name.startswith("EMPTY_"):
            return {} if name == "EMPTY_DICT" else []
        if name in ("TUPLE", "FROZENSET", *_TUPLES):
            return self._pop(_TUPLES.get(name))
        if name in _CALLS:
            return _Call(self._pop(_CALLS[name]))
        raise ValueError(f"opcode {name}")

    def _pop(self, count: int | None) -> list[Any]:
        """That many values, or all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("the stack is empty")
        popped, self.stack[start:] = self.stack[start:], []
        return popped
