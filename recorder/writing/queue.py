"""A bounded queue, and the thread that hands it to the writing process, so that the engine never waits for a disk."""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path

from rolltape.recorder.options import RecordOptions
from rolltape.recorder.status import give_up, warn
from rolltape.recorder.writing.process import NO_MARK, WriterProcess
from rolltape.recorder.writing.writer import OpenRollout, QueueItem, StepWriter
from rolltape.traces.engine import Engine
from rolltape.traces.format.journal import End
from rolltape.traces.writer import write_dropped

# A killed engine loses at most this much, plus the time that one write takes.
FLUSH_SECONDS = 0.9
MAX_UNSAVED_BYTES = 128 * 2**20
# vLLM kills an engine core five seconds after asking it to stop.
CLOSE_SECONDS = 4.0
_START_SECONDS = 10.0
# An engine that has been idle for this long is flushed early. It bounds the flushes of one that stops and goes.
_IDLE_SECONDS = 0.05
# What an item costs in memory besides its arrays.
_ITEM_BYTES = 500


class WriteQueue:
    """Its public methods are for the engine's thread."""

    def __init__(self, options: RecordOptions, forced: bool = False, outlives_engine: bool = True) -> None:
        self.dropped = Counter[str]()  # rollouts, by reason
        self.failure: str | None = None
        self.refusal: str | None = None  # why nothing more should be put for now
        self.capped = False

        self._options = options
        self._outlives_engine = outlives_engine
        self._is_idle = False
        self._items = deque[QueueItem]()
        self._descriptions = deque[Callable[[], Engine]]()
        # Each of these two is written by one thread only, so neither needs a lock.
        self._put_bytes = self._saved_bytes = 0

        self._folder: Path | None = None
        self._unsaved_keys = set[int]()
        self._cut_keys = set[int]()
        self._saved_dropped: dict[str, int] = {}
        self._disk_error: str | None = None

        self._pid = os.getpid()
        self._started = threading.Event()
        self._closing = threading.Event()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(forced,), name="rolltape", daemon=True)
        self._thread.start()
        # Rollouts that began before the process is up could not be promised to survive a kill.
        self._started.wait(_START_SECONDS)

    def put(self, item: QueueItem, size: int = 0) -> None:
        if self.failure:
            return
        if self._is_idle:
            self._set_idle(False)

        self._items.append(item)
        self._put_bytes += size + _ITEM_BYTES
        if self._put_bytes - self._saved_bytes > MAX_UNSAVED_BYTES:
            self._update_refusal()

    def mark_idle(self) -> None:
        """No rollout is in flight. If the engine is killed before its next one, the trace is still finished.

        That is how most engines end: Ray kills its actors, and vLLM an engine core that is slow to stop.
        """
        if self._outlives_engine and self._put_bytes and not (self._is_idle or self.dropped or self.failure):
            self._set_idle(True)
            self._wake.set()

    def drop(self, reason: str, count: int = 1) -> None:
        self._set_idle(False)
        self.dropped[reason] += count

    def cut_short(self, rollout: OpenRollout, reason: str) -> None:
        self.drop(reason)
        if rollout.started:
            self._cut_keys.add(rollout.key)
            self.put(End.partial(rollout.key, rollout.preempted_at))

    def describe_later(self, describe: Callable[[], Engine]) -> None:
        """Off the engine's thread, since describing an engine takes a moment."""
        self._set_idle(False)
        self._descriptions.append(describe)
        self._put_bytes += _ITEM_BYTES

    def close(self, timeout: float | None = CLOSE_SECONDS) -> None:
        # A forked child inherits this object, but not the thread or the duty to finish the trace.
        if os.getpid() == self._pid:
            self.mark_idle()
            self._closing.set()
            self._wake.set()
            self._thread.join(timeout)

    def _set_idle(self, is_idle: bool) -> None:
        self._is_idle = is_idle
        if hasattr(self, "writer"):
            self.writer.mark(self._put_bytes if is_idle else NO_MARK)

    def _update_refusal(self) -> None:
        """Both threads call it. If they race, the next flush puts it right."""
        is_full = self._put_bytes - self._saved_bytes > MAX_UNSAVED_BYTES
        why_full = self._disk_error or "the disk was too slow"
        self.refusal = self.failure or (why_full if is_full else None)

    # The rest runs on the queue's own thread.

    def _run(self, forced: bool) -> None:
        try:
            self.writer = WriterProcess(StepWriter(self._options.trace, forced))
        except Exception as error:
            self._fail(error)
            return
        finally:
            self._started.set()

        due = 0.0
        while not self._closing.is_set():
            if self._wake.wait(due - time.monotonic()):
                self._wake.clear()
                self._closing.wait(min(_IDLE_SECONDS, due - time.monotonic()))
            if self._is_idle or time.monotonic() >= due:
                due = time.monotonic() + FLUSH_SECONDS
                self._attempt(self._save)

        self._attempt(self._save)
        self._finish()

    def _finish(self) -> None:
        if reason := self.failure or self._disk_error:
            unsaved = self._unsaved_keys | _keys_of(self._take_items())
            if lost := unsaved - self._cut_keys:
                self.dropped[reason] += len(lost)
            self._attempt(self._save_dropped)
        else:
            self._attempt(lambda: self.writer.call(StepWriter.close))

        self.writer.release()
        self.refusal = self.failure = self.failure or self._disk_error

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except OSError as error:
            # Perhaps only for now: what is unsaved stays in memory for the next attempt.
            if not self._disk_error:
                warn(f"cannot write to {self._options.trace}: {error.strerror}. The engine carries on.")
            self._disk_error = f"the trace could not be written ({error.strerror})"
        except Exception as error:
            self._fail(error)
        self._update_refusal()

    def _fail(self, error: Exception) -> None:
        give_up(f"this engine is NOT being recorded any more: {error}")
        self.refusal = self.failure = f"the recorder failed ({type(error).__name__})"

    def _save(self) -> None:
        if not self._folder and not self.failure:
            self._folder = self.writer.call(StepWriter.open)
        self._save_dropped()
        if self.failure:
            return

        while self._descriptions:
            self.writer.call(StepWriter.describe, self._descriptions[0]())
            self._descriptions.popleft()  # it refers to the engine, which this thread must not keep alive

        put_bytes = self._put_bytes
        items = self._take_items()
        try:
            journal_is_full = self.writer.call(StepWriter.append, items, NO_MARK if self._descriptions else put_bytes)
        except Exception:
            self._unsaved_keys |= _keys_of(items)
            raise
        self._unsaved_keys.clear()

        if items and self._options.max_bytes and not self.capped:
            self.capped = self.writer.call(StepWriter.has_reached, self._options.max_bytes)
        if journal_is_full:
            self.writer.call(StepWriter.store_ended)
        self._saved_bytes, self._disk_error = put_bytes, None

    def _save_dropped(self) -> None:
        """From here, so that it also counts what the death of the writing process cost."""
        dropped = dict(self.dropped)
        if self._folder and dropped != self._saved_dropped:
            write_dropped(self._folder, dropped)
            self._saved_dropped = dropped

    def _take_items(self) -> list[QueueItem]:
        return [self._items.popleft() for _ in range(len(self._items))]


def _keys_of(items: list[QueueItem]) -> set[int]:
    return {item.key for item in items if isinstance(item, OpenRollout | End)}
