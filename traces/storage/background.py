"""Compresses and writes in a second thread, while the first prepares what comes next."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self


class Background:
    """Runs one call at a time, in order. A call's error is raised by the next `run` or `wait`."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "rolltape-write")
        self._running: Future[Any] | None = None

    def run(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.wait()
        self._running = self._pool.submit(function, *arguments)

    def wait(self) -> None:
        running, self._running = self._running, None
        if running:
            running.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        self._pool.shutdown()
        if kind is None:
            self.wait()
