"""Sorts a job's rollouts by the weight version under which they began, and says which weights each version had."""

from bisect import bisect
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from itertools import islice

from rolltape.recorder.options import MAX_TOP_K
from rolltape.replayer.job import Job
from rolltape.traces.rollout import Rollout

# The browser and the diagnosis both use the candidate's alternatives, whether or not the baseline has any.
_DEFAULT_TOP_K = 5
_SORTED_TOGETHER = 2048


class Timeline:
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
        while block := list(islice(stored, _SORTED_TOGETHER)):
            if all(rollout.time for rollout in block):
                block.sort(key=lambda rollout: (rollout.time, len(rollout.id), rollout.id))
            yield from block
