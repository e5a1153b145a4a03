"""Replays on a running vLLM server, through its OpenAI-compatible API."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import islice

from rolltape.replayer.backends.http.completions import regenerate, score
from rolltape.replayer.backends.http.server import Client, HttpSettings, Refused, describe
from rolltape.replayer.backends.results import FLUSH_SECONDS, Results
from rolltape.replayer.job import Job
from rolltape.replayer.reports import Reporter
from rolltape.traces.rollout import Rollout


def run(job: Job, reporter: Reporter) -> None:
    assert job.server
    client = Client(job.server, HttpSettings.of(job.settings))
    server = describe(client, job.model)

    limit = client.settings.prompt_logprobs_limit
    if job.mode == "score" and any(len(r.prompt_token_ids) + len(r.token_ids) > limit for r in job.rollouts()):
        reporter.condition(
            f"Past {limit:,} tokens, a rollout takes one request a token, to spare the server's memory. "
            "If it has room, pass --set prompt_logprobs_limit=N."
        )
    reporter.ready()

    replay = partial(regenerate if job.mode == "free" else score, server, top_k=job.top_k, reporter=reporter)
    with Results(job.output, server.engine) as results:
        for finished in _concurrently(replay, job.rollouts(), client.settings.concurrency):
            for recorded, future in finished:
                try:
                    results.add(future.result())
                except Refused as refusal:
                    reporter.skip(recorded.id, str(refusal))
                reporter.progress(len(recorded.token_ids))
            results.flush_if_due()


def _concurrently(
    replay: Callable[[Rollout], Rollout], rollouts: Iterator[Rollout], limit: int
) -> Iterator[list[tuple[Rollout, Future[Rollout]]]]:
    """Yields what has finished, at least once a second. Reads no further ahead than the requests in flight."""
    with ThreadPoolExecutor(limit) as pool:
        running: dict[Future[Rollout], Rollout] = {}
        while True:
            for rollout in islice(rollouts, limit - len(running)):
                running[pool.submit(replay, rollout)] = rollout
            if not running:
                return
            finished, _ = wait(running, FLUSH_SECONDS, FIRST_COMPLETED)
            yield [(running.pop(future), future) for future in finished]
