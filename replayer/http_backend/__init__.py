"""Replays on a running vLLM server, through its OpenAI-compatible API."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from functools import partial
from pathlib import Path

from rolltape.replayer.http_backend.client import Client, Refused, Settings
from rolltape.replayer.http_backend.completions import regenerate
from rolltape.replayer.http_backend.scoring import score
from rolltape.replayer.http_backend.server import describe
from rolltape.replayer.job import Job, Reporter
from rolltape.traces.rollout import Rollout
from rolltape.traces.writer import TraceWriter

_FLUSH_SECONDS = 2


def run(job: Job, reporter: Reporter) -> None:
    assert job.server
    client = Client(job.server, Settings.of(job.settings))
    server = describe(client, job.model)
    reporter.ready()
    replay = partial(regenerate if job.mode == "free" else score, server, top_k=job.top_k, reporter=reporter)
    flushed = time.monotonic()
    with TraceWriter(Path(job.output), server.engine) as writer:
        for recorded, future in _concurrently(replay, job.rollouts(), client.settings.concurrency):
            try:
                writer.add(future.result())
            except Refused as refusal:
                reporter.skip(recorded.id, str(refusal))
            reporter.progress(len(recorded.token_ids))
            if time.monotonic() - flushed > _FLUSH_SECONDS:
                writer.flush()
                flushed = time.monotonic()


def _concurrently(
    replay: Callable[[Rollout], Rollout], rollouts: Iterable[Rollout], limit: int
) -> Iterator[tuple[Rollout, Future[Rollout]]]:
    """Reads no further ahead than the requests in flight."""
    with ThreadPoolExecutor(limit) as pool:
        running: dict[Future[Rollout], Rollout] = {}
        for rollout in rollouts:
            running[pool.submit(replay, rollout)] = rollout
            if len(running) >= limit:
                yield from ((running.pop(one), one) for one in wait(running, return_when=FIRST_COMPLETED).done)
        yield from ((running[one], one) for one in as_completed(running))
