"""Slow work, off the screen's thread."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar

from textual.app import App
from textual.dom import DOMNode
from textual.worker import Worker

from rolltape.traces.errors import RolltapeError

Result = TypeVar("Result")
OnError = Callable[[RolltapeError], object]


class BackgroundTask(Worker[None]):
    """A worker that can report its progress, and be stopped in the middle of a scan or a query."""

    def __init__(self, owner: DOMNode, label: str, perform: Callable[["BackgroundTask"], Any]) -> None:
        super().__init__(owner, partial(perform, self), description=label)
        self.started = time.monotonic()
        self.share_done: float | None = None
        self.interrupt: Callable[[], None] | None = None

    def report(self, done: int, total: int) -> None:
        if self.is_cancelled:
            raise CancelledError
        self.share_done = done / total if total else None

    def keep_interrupting(self, future: Future[Any]) -> None:
        # DuckDB forgets an interrupt that comes before its query starts.
        while not future.done():
            if interrupt := self.interrupt:
                interrupt()
            wait([future], timeout=0.02)


def running_tasks(app: App[Any]) -> list[BackgroundTask]:
    return [worker for worker in app.workers if isinstance(worker, BackgroundTask)]


class TaskSlot:
    """Holds one task at a time: a new one stops the one before it.

    It has a thread of its own. In Textual's shared pool, a held key would start a read for every row that it passes.
    """

    def __init__(self, owner: DOMNode) -> None:
        self._owner = owner
        self._thread = ThreadPoolExecutor(1)
        self.current: BackgroundTask | None = None

    def start(
        self,
        label: str,
        work: Callable[[BackgroundTask], Result],
        done: Callable[[Result], object],
        failed: OnError | None = None,
    ) -> None:
        """`done` or `failed` is called on the screen's thread. Without a `label`, no progress is shown."""
        self.stop()
        self.current = BackgroundTask(self._owner, label, partial(self._perform, work, done, failed or self._notify))
        self._owner.workers.add_worker(self.current, exclusive=False)

    def stop(self) -> None:
        if self.current:
            self.current.cancel()
        self.current = None

    async def _perform(
        self,
        work: Callable[[BackgroundTask], Result],
        done: Callable[[Result], object],
        failed: OnError,
        task: BackgroundTask,
    ) -> None:
        future = self._thread.submit(work, task)
        try:
            outcome = partial(done, await asyncio.wrap_future(future))
        except (RolltapeError, OSError) as error:
            outcome = partial(failed, RolltapeError(str(error)))
        except asyncio.CancelledError:
            threading.Thread(target=task.keep_interrupting, args=[future]).start()
            raise

        self.current = None
        outcome()

    def _notify(self, error: RolltapeError) -> None:
        self._owner.app.notify(str(error), severity="error")
