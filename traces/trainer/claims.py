"""The recorded rollouts that some rank has paired already, so that equal rollouts go to one rank each."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rolltape.traces.access import private
from rolltape.traces.locks import locked
from rolltape.traces.trainer.index import REMEMBERED_ROLLOUTS


class Claims:
    """A file of ids, one a line, that every rank appends to."""

    def __init__(self, trace: Path) -> None:
        self._path = trace / ".claims"
        self._read_bytes = 0
        self._taken: dict[str, None] = {}  # oldest first
        self._new: list[str] = []

    def __contains__(self, name: object) -> bool:
        return _line(name) in self._taken

    def take(self, name: str) -> None:
        self._new.append(_line(name))
        self._taken[self._new[-1]] = None

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        with locked(self._path.with_suffix(".lock")), open(self._path, "a+", opener=private) as file:
            file.seek(self._read_bytes)
            self._taken |= dict.fromkeys(file.read().splitlines())
            if len(self._taken) > 4 * REMEMBERED_ROLLOUTS:
                self._taken = dict.fromkeys(list(self._taken)[-2 * REMEMBERED_ROLLOUTS :])
            self._new = []
            yield
            # The line break comes first, in case a rank was killed in mid-line.
            file.write("".join(f"\n{line}" for line in self._new))
            file.flush()
            self._read_bytes = file.tell()


def _line(name: object) -> str:
    return json.dumps(name)
