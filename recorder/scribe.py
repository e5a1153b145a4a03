"""Turns a tape's records into a trace. Runs in the writing process."""

from contextlib import suppress
from pathlib import Path

from rolltape.recorder.backlog import Backlog, Record
from rolltape.traces.engine import Engine
from rolltape.traces.live import LiveWriter
from rolltape.traces.writer import BATCH_TOKENS

# In a writer's folder while it is being finished, which can go on after its engine has ended.
FINISHING_FILE = ".finishing"


class Scribe:
    """A method that raises OSError has lost nothing: the next call writes what this one could not."""

    def __init__(self, trace: Path, forced: bool, batch_tokens: int = BATCH_TOKENS) -> None:
        self._trace = trace.absolute()
        self._forced = forced
        self._batch_tokens = batch_tokens
        self._backlog = Backlog()
        self._received = 0
        self._closed = False

    def open(self) -> Path:
        """Gives this engine's directory in the trace."""
        self._live = LiveWriter(self._trace, Engine(), self._batch_tokens)
        return self._live.writer.path

    def describe(self, engine: Engine) -> None:
        self._live.writer.engine = engine
        self._live.writer.write_description()

    def append(self, records: list[Record], position: int) -> bool:
        """Takes the tape as far as `position`, and says whether it is time for `store_ended`."""
        self._received = position
        for record in records:
            self._backlog.add(record)
        self._live.writer.add_events(self._backlog.events)
        self._backlog.events.clear()
        if self._backlog:
            self._live.append(self._backlog.to_steps(self._live.writer.number, self._forced))
            self._backlog.clear()
        return self._live.journal_is_full

    def store_ended(self) -> None:
        self._live.store_ended()

    def has_reached(self, size: int) -> bool:
        with suppress(FileNotFoundError):  # another writer has just replaced a file
            return sum(file.stat().st_size for file in self._trace.glob("*/*.zst")) >= size
        return False

    def close(self) -> None:
        finishing = self._live.writer.path / FINISHING_FILE
        finishing.touch()
        try:
            self._live.close()
            self._closed = True
        finally:
            finishing.unlink()

    def finish(self, position: int) -> None:
        """The engine has ended, with its tape whole at `position`."""
        if position == self._received and not self._closed:
            self.append([], position)
            self.close()
