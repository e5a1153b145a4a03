"""One pass over a trace or a pair, on several threads."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from rolltape.analysis.pairing import Piece, pieces
from rolltape.analysis.side import Matched, Side

Progress = Callable[[int, int], None]
T = TypeVar("T")

# Beyond this, threads mostly wait for each other, and each holds memory.
_MOST_THREADS = 4


def scan(
    baseline: Side, candidate: Side | None, work: Callable[[Matched], T], progress: Progress | None = None
) -> Iterator[T]:
    """`work` of every piece, in an order that depends on the traces alone."""
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    total, done = baseline.trace.token_count, 0

    def run(piece: Piece) -> tuple[T, int]:
        matched = piece()
        return work(matched), 0 if matched.baseline is None else int(matched.baseline["tokens"].to_numpy().sum())

    def finish() -> T:
        nonlocal done
        result, tokens = running.popleft().result()
        done += tokens
        report()
        return result

    def report() -> None:
        if progress:
            progress(done, total)

    _keep_freed_memory()
    running: deque[Future[tuple[T, int]]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for piece in pieces(baseline, candidate, pool, report):
            running.append(pool.submit(run, piece))
            if len(running) > threads:
                yield finish()
        while running:
            yield finish()
    finally:
        pool.shutdown(cancel_futures=True)


def _keep_freed_memory() -> None:
    """glibc hands large arrays back to the kernel, and faults them in again, until it has seen a larger one freed."""
    np.empty(31 * 2**20, np.uint8)
