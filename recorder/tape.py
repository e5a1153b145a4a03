"""The thread that does all the writing, so that the engine never waits for a disk."""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress

from rolltape.recorder.backlog import Backlog, Flight, Step
from rolltape.recorder.hooks import warn
from rolltape.recorder.settings import Settings
from rolltape.traces.engine import Engine, Event
from rolltape.traces.journal import End
from rolltape.traces.live import LiveWriter

# A killed engine loses at most this much, plus the time that one write takes.
FLUSH_SECONDS = 0.9
MAX_UNSAVED_BYTES = 128 * 2**20
# vLLM kills an engine core five seconds after asking it to stop.
CLOSE_SECONDS = 4.0
# What a record costs in memory besides its arrays.
_RECORD_BYTES = 500


class Tape:
    """`refusal` says why nothing more should be put on it for now, if so."""

    def __init__(self, settings: Settings, forced: bool = False) -> None:
        self.dropped = Counter[str]()
        self.failure: str | None = None
        self.refusal: str | None = None
        self.capped = False
        self._settings = settings
        self._describe: Callable[[], Engine] | None = None
        self._forced = forced
        self._queue: deque[Flight | Step | End | Event] = deque()
        # Each of these two is written by one thread only, so neither needs a lock.
        self._put_bytes = self._saved_bytes = 0
        self._backlog = Backlog()
        self._live: LiveWriter | None = None
        self._written_dropped: dict[str, int] = {}
        self._disk_error: str | None = None
        self._process = os.getpid()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rolltape", daemon=True)
        self._thread.start()

    def put(self, record: Flight | Step | End | Event, size: int = 0) -> None:
        if not self.failure:
            self._queue.append(record)
            self._put_bytes += size + _RECORD_BYTES
            if self._put_bytes - self._saved_bytes > MAX_UNSAVED_BYTES:
                self._update_refusal()

    def describe_later(self, describe: Callable[[], Engine]) -> None:
        """On the writing thread, since describing an engine takes a moment."""
        self._describe = describe

    def close(self, timeout: float | None = CLOSE_SECONDS) -> None:
        # A forked child inherits this object, but not the thread or the duty to finish the trace.
        if os.getpid() == self._process:
            self._closing.set()
            self._thread.join(timeout)

    def _run(self) -> None:
        due = 0.0
        while not self._closing.wait(due - time.monotonic()):
            due = time.monotonic() + FLUSH_SECONDS
            self._attempt(self._save)
        self._attempt(self._save)
        if self._disk_error or self.failure:
            self._count_unsaved()
            self._attempt(self._save_dropped)
        elif self._live:
            self._attempt(self._live.close)
        self.refusal = self.failure = self.failure or self._disk_error

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except OSError as error:
            # Perhaps only for now: what is unsaved stays in memory for the next attempt.
            if not self._disk_error:
                warn(f"cannot write to {self._settings.trace}: {error.strerror}. The engine carries on.")
            self._disk_error = f"the trace could not be written ({error.strerror})"
        except Exception as error:
            warn(f"this engine is NOT being recorded any more: {error}")
            self.failure = f"the recorder failed ({type(error).__name__})"
        self._update_refusal()

    def _update_refusal(self) -> None:
        """If the two threads race here, the next flush puts it right."""
        full = self._put_bytes - self._saved_bytes > MAX_UNSAVED_BYTES
        self.refusal = self.failure or ((self._disk_error or "the disk was too slow") if full else None)

    def _save(self) -> None:
        put_bytes = self._put_bytes
        for _ in range(len(self._queue)):
            self._backlog.add(self._queue.popleft())
        if not self._live and not self.failure:
            self._live = LiveWriter(self._settings.trace, Engine())
        self._save_dropped()
        if self.failure or not self._live:
            return
        if self._describe:
            self._live.writer.engine = self._describe()
            self._live.writer.write_description()
            self._describe = None  # it refers to the engine, which this thread must not keep alive
        self._live.writer.add_events(self._backlog.events)
        self._backlog.events.clear()
        if self._backlog:
            self._live.append(self._backlog.to_steps(self._live.writer.number, self._forced))
            self._backlog.clear()
            self._check_size()
        self._live.store_ended()
        self._saved_bytes, self._disk_error = put_bytes, None

    def _save_dropped(self) -> None:
        dropped = dict(self.dropped)
        if self._live and dropped != self._written_dropped:
            self._live.writer.write_dropped(dropped)
            self._written_dropped = dropped

    def _count_unsaved(self) -> None:
        keys = {start.key for start in self._backlog.starts} | {end.key for end in self._backlog.ends}
        if keys:
            self.dropped[self.failure or self._disk_error or ""] += len(keys)

    def _check_size(self) -> None:
        if self._settings.max_bytes and not self.capped:
            with suppress(FileNotFoundError):  # another writer has just replaced a file
                size = sum(file.stat().st_size for file in self._settings.trace.glob("*/*.zst"))
                self.capped = size >= self._settings.max_bytes
