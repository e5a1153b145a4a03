"""Reaches into the scheduler: holds rollouts back at a token boundary, and tells the workers what each step is for."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rolltape.recorder.hooks import around, observe
from rolltape.replayer.backends.vllm.params import TICKET


def ticket_of(request: Any) -> int:
    return int(request.sampling_params.extra_args[TICKET])


class Scheduler:
    """A held request keeps its KV but is hidden from the scheduler, as if the engine had been paused for it alone."""

    def __init__(self, scheduler: Any) -> None:
        self.limits: dict[int, int] = {}  # by ticket: how many tokens a request may have for now
        self.scheduled_tokens = 0
        self._scheduler = scheduler
        around(scheduler, "schedule", self._schedule)

    @property
    def capacity(self) -> int:
        return int(self._scheduler.scheduler_config.max_num_seqs)

    def waiting_at_limit(self) -> list[Any]:
        """The requests that have delivered all the tokens that they may."""
        return [request for request in self._scheduler.running if self._delivered(request) >= self._limit(request)]

    def tokens_in_flight(self) -> int:
        return sum(map(self._delivered, self._scheduler.running))

    def is_compiling(self) -> bool:
        """A request that waits for its grammar leaves the engine idle for a while."""
        requests = self._scheduler.requests.values()
        return any(r.use_structured_output and r.structured_output_request.grammar is None for r in requests)

    def newest(self) -> Any:
        """The request that was added last."""
        return next(reversed(self._scheduler.requests.values()))

    def _limit(self, request: Any) -> float:
        return self.limits.get(ticket_of(request), float("inf"))

    def _schedule(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        running = self._scheduler.running
        held = [request for request in running if self._begun(request) >= self._limit(request)] if self.limits else []
        for request in held:
            running.remove(request)
        self._reserve_slots(len(held))
        try:
            output = original(*args, **kwargs)
        finally:
            self._reserve_slots(-len(held))
            self._scheduler.running.extend(held)
        self.scheduled_tokens = self._size(output)
        return output

    def _delivered(self, request: Any) -> int:
        return int(request.num_output_tokens)

    def _begun(self, request: Any) -> int:
        """Counts the token of a step that asynchronous scheduling has not collected yet."""
        return int(request.num_computed_tokens - request.num_prompt_tokens + 1)

    def _reserve_slots(self, count: int) -> None:
        self._scheduler.max_num_running_reqs -= count
        # Later releases admit requests by this one, and only assert the other.
        if hasattr(self._scheduler, "max_num_active_reqs"):
            self._scheduler.max_num_active_reqs -= count

    def _size(self, output: Any) -> int:
        return int(output.total_num_scheduled_tokens)

    def drop_kv(self, request: Any) -> bool:
        """Has the engine recompute this request's KV, if it can be made to."""
        if able := hasattr(self._scheduler, "_preempt_request"):
            self._scheduler.running.remove(request)
            self._scheduler._preempt_request(request, time.monotonic())
        return able

    def send_plan(self, plan: Callable[[int, int, int], Any]) -> None:
        """With each step, workers get `plan(ticket, first position computed, positions computed)` by request id."""

        def attach(output: Any, *_: Any, **__: Any) -> None:
            output.rolltape_plan = {}
            for request_id, count in output.num_scheduled_tokens.items():
                request = self._scheduler.requests[request_id]
                output.rolltape_plan[request_id] = plan(ticket_of(request), request.num_computed_tokens - count, count)

        observe(self._scheduler, "schedule", after=attach, on_error=reraise)

    def limit_cache_hits(self, most_tokens: Callable[[int], int]) -> None:
        """The prefix cache may supply only the first `most_tokens(ticket)` of a request."""
        manager, limit = self._scheduler.kv_cache_manager, 0

        def note(request: Any, *_: Any, **__: Any) -> None:
            nonlocal limit
            limit = most_tokens(ticket_of(request))

        # By length, since each kind of attention has its own block size and its own way to search.
        def find(original: Callable[..., Any], block_hashes: Any, length: int, *args: Any, **kwargs: Any) -> Any:
            return original(block_hashes, min(length, limit), *args, **kwargs)

        observe(manager, "get_computed_blocks", before=note, on_error=reraise)
        around(manager.coordinator, "find_longest_cache_hit", find)


class V0Scheduler(Scheduler):
    """V0's sampler runs in this process, so it needs no plan."""

    def is_compiling(self) -> bool:
        return False

    def newest(self) -> Any:
        return self._scheduler.waiting[-1]

    def _delivered(self, request: Any) -> int:
        return int(request.first_seq.get_output_len())

    def _begun(self, request: Any) -> int:
        return self._delivered(request)

    def _reserve_slots(self, count: int) -> None:
        pass

    def _size(self, output: Any) -> int:
        return int(output[1].num_batched_tokens)

    def drop_kv(self, request: Any) -> bool:
        self._scheduler.running.remove(request)
        self._scheduler._preempt_by_recompute(request)
        waiting: deque[Any] = self._scheduler.waiting
        waiting.appendleft(request)
        return True


def reraise(error: Exception) -> None:
    """Unlike the recorder, a replay is no guest: a failed hook must stop it."""
    raise error
