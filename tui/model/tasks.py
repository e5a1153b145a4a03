"""Slow work, off the screen's thread. In one lane the newest job wins, and stops the one before it."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from textual.dom import DOMNode
from textual.worker import WorkType

from rolltape.traces.errors import RolltapeError

Result = TypeVar("Result")


@dataclass(eq=False)
class Job:
    label: str = ""  # without one, the job shows no progress
    started: float = field(default_factory=time.monotonic)
    share: float | None = None  # of the work that is done
    cancelled: bool = False
    interrupt: Callable[[], None] = lambda: None

    def progress(self, done: int, total: int) -> None:
        if self.cancelled:
            raise CancelledError
        self.share = done / total if total else None


class Lane:
    def __init__(self, owner: DOMNode, running: list[Job]) -> None:
        """`running` lists the jobs of every lane, for the status bar."""
        self._owner, self._running = owner, running
        self._thread = ThreadPoolExecutor(1)
        self._group = f"lane-{id(self)}"
        self.job: Job | None = None

    def start(
        self,
        label: str,
        work: Callable[[Job], Result],
        done: Callable[[Result], object],
        failed: Callable[[RolltapeError], object] | None = None,
    ) -> None:
        """`done` or `failed` is called on the screen's thread, unless the job is stopped first."""
        self.job = job = Job(label)
        run: WorkType[None] = partial(self._run, job, work, done, failed or self._notify)
        self._owner.run_worker(run, group=self._group, exclusive=True, description=label)

    def stop(self) -> None:
        self.job = None
        self._owner.workers.cancel_group(self._owner, self._group)

    async def _run(
        self,
        job: Job,
        work: Callable[[Job], Result],
        done: Callable[[Result], object],
        failed: Callable[[RolltapeError], object],
    ) -> None:
        future = self._thread.submit(work, job)
        self._running.append(job)
        try:
            outcome = partial(done, await asyncio.wrap_future(future))
        except RolltapeError as error:
            outcome = partial(failed, error)
        except OSError as error:
            outcome = partial(failed, RolltapeError(str(error)))
        except asyncio.CancelledError:
            job.cancelled = True
            threading.Thread(target=_interrupt, args=(job, future)).start()
            raise
        finally:
            self._running.remove(job)
            if self.job is job:
                self.job = None
        outcome()

    def _notify(self, error: RolltapeError) -> None:
        self._owner.app.notify(str(error), severity="error")


def _interrupt(job: Job, future: Future[Result]) -> None:
    # Again and again, because DuckDB forgets an interrupt that comes before its query starts.
    while not future.done():
        job.interrupt()
        wait([future], timeout=0.02)
