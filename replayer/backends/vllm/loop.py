"""What every mode shares: sorting rollouts by weight version, and feeding the engine one version after another."""

import itertools
from abc import ABC, abstractmethod
from bisect import bisect
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rolltape.recorder.options import MAX_TOP_K
from rolltape.replayer.backends.vllm.engine import LiveEngine
from rolltape.replayer.backends.vllm.params import sampling_params
from rolltape.replayer.job import Job
from rolltape.replayer.reports import Reporter
from rolltape.traces.errors import RolltapeError
from rolltape.traces.rollout import Rollout

_MOST_IDLE_STEPS = 1000
# The browser and the diagnosis both use the candidate's alternatives, whether or not the baseline has any.
_DEFAULT_TOP_K = 5
_SORTED_TOGETHER = 2048


class Timeline:
    """A job's rollouts, by the weight version under which they began."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._updates = job.updates
        self._reset_times = sorted(event.time for event in job.events if event.details.get("succeeded"))

        self._unread = Counter[int]()
        versions: set[int] = set()
        top_k = _DEFAULT_TOP_K
        for rollout in job.rollouts():
            versions.update(sampled := rollout.spans())
            self._unread[min(sampled)] += 1
            top_k = max(top_k, rollout.top_k)
        self.versions = sorted(versions) or [0]
        self.top_k = min(top_k if job.top_k is None else job.top_k, MAX_TOP_K)

        self._stream = self._in_order_of_arrival()
        self._read_ahead = defaultdict[int, deque[Rollout]](deque)

    def beginning_at(self, version: int) -> Iterator[Rollout]:
        """Call once for each version, in order. Rollouts are stored as they end, so some are read early."""
        while self._unread[version] or self._read_ahead[version]:
            if self._read_ahead[version]:
                yield self._read_ahead[version].popleft()
            else:
                rollout = next(self._stream)
                self._unread[first := min(rollout.spans())] -= 1
                self._read_ahead[first].append(rollout)

    def keeps_prefix_cache(self, old: int, new: int) -> bool:
        """As the trainer did, even if its engine had no cache to keep. A dump has no events, and counts as clearing."""
        cleared = (self._updates.get(version, {}).get("cache_cleared", True) for version in range(old + 1, new + 1))
        return not self._job.cold and not any(cleared)

    def resets_before(self, rollout: Rollout) -> int:
        """How often the prefix cache had been cleared when a rollout arrived."""
        return bisect(self._reset_times, rollout.time or 0)

    def _in_order_of_arrival(self) -> Iterator[Rollout]:
        """So that batches, and hits in the prefix cache, come out as they were recorded."""
        stored = self._job.rollouts()
        while block := list(itertools.islice(stored, _SORTED_TOGETHER)):
            if all(rollout.time for rollout in block):
                block.sort(key=lambda rollout: (rollout.time, len(rollout.id), rollout.id))
            yield from block


class ReplayLoop(ABC):
    def __init__(self, job: Job, timeline: Timeline, engine: LiveEngine, reporter: Reporter) -> None:
        self.job = job
        self.timeline = timeline
        self.engine = engine
        self.reporter = reporter
        self.active: dict[int, Rollout] = {}  # by ticket
        self._tickets = itertools.count()

    def run(self) -> None:
        self.reporter.ready()
        resets_done = 0
        for version in self.timeline.versions:
            if version != self.engine.version:
                self._update_to(version)
            for resets, work in itertools.groupby(self._work_for(version), self.timeline.resets_before):
                if resets > resets_done:
                    self.drain([])
                    self.engine.front.reset_prefix_cache()
                    resets_done = resets
                self.drain(work)
            self.drain([])
        self._close()

    @abstractmethod
    def _work_for(self, version: int) -> Iterable[Rollout]: ...

    @abstractmethod
    def _submit(self, ticket: int, rollout: Rollout) -> None:
        """Raises ValueError for a rollout that this engine cannot take."""

    @abstractmethod
    def _finished(self, tickets: list[int]) -> None: ...

    @abstractmethod
    def _update_to(self, version: int) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...

    def add_request(self, ticket: int, token_ids: list[int], values: dict[str, Any]) -> None:
        rollout, model = self.active[ticket], self.engine.config.model_config
        if len(rollout.prompt_token_ids) + len(rollout.token_ids) > model.max_model_len:
            raise ValueError(f"longer than max_model_len={model.max_model_len}; raise it with --set")
        # The engine checks a prompt's ids, but a forced id outside the vocabulary would kill it.
        ids = np.concatenate([rollout.prompt_token_ids, rollout.token_ids])
        if ids.min() < 0 or ids.max() >= model.get_vocab_size():
            raise ValueError("token ids outside this model's vocabulary")

        prompt = {"prompt_token_ids": token_ids} | ({"cache_salt": rollout.cache_salt} if rollout.cache_salt else {})
        lora = rollout.lora and self.engine.lora_request(rollout.lora)
        self.engine.front.add_request(str(ticket), prompt, sampling_params(values, ticket), lora_request=lora or None)

    def drain(self, work: Iterable[Rollout]) -> None:
        """Steps until all this work has ended or has reached its limit."""
        waiting, scheduler = iter(work), self.engine.scheduler
        most, idle_steps = 2 * scheduler.capacity, 0
        while True:
            while len(self.active) - len(scheduler.limits) < most and (rollout := next(waiting, None)):
                self._try_to_submit(rollout)
            if len(self.active) == len(scheduler.limits) == len(scheduler.waiting_at_limit() if self.active else ()):
                return

            self.step()
            idle_steps = 0 if scheduler.scheduled_tokens or not scheduler.limits else idle_steps + 1
            if idle_steps > _MOST_IDLE_STEPS and not scheduler.is_compiling():
                raise RolltapeError(
                    f"{len(scheduler.limits):,} rollouts were in flight at a weight update, more than this engine can "
                    "hold. Raise max_num_seqs or the KV cache's size with --set, or use --mode score."
                )

    def step(self) -> None:
        if finished := [int(output.request_id) for output in self.engine.front.step() if output.finished]:
            self._finished(finished)
            for ticket in finished:
                self._forget(ticket)

    def _try_to_submit(self, rollout: Rollout) -> None:
        self.active[ticket := next(self._tickets)] = rollout
        try:
            self._submit(ticket, rollout)
        except RolltapeError:
            raise
        except Exception as error:
            # Releases refuse a request with errors of several families.
            self._forget(ticket)
            self.reporter.skip(rollout.id, str(error).partition("\n")[0][:200])

    def _forget(self, ticket: int) -> None:
        del self.active[ticket]
        self.engine.scheduler.limits.pop(ticket, None)
