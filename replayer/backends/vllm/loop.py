"""What every mode shares: feeding the engine one weight version after another."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from rolltape.replayer.backends.vllm.engine import LiveEngine
from rolltape.replayer.backends.vllm.params import sampling_params
from rolltape.replayer.backends.vllm.timeline import Timeline
from rolltape.replayer.job import Job
from rolltape.replayer.reports import Reporter
from rolltape.traces.errors import RolltapeError
from rolltape.traces.rollout import Rollout

_MOST_IDLE_STEPS = 1000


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
        if any(
            ((ids < 0) | (ids >= model.get_vocab_size())).any() for ids in (rollout.prompt_token_ids, rollout.token_ids)
        ):
            raise ValueError("token ids outside this model's vocabulary")
        prompt = {"prompt_token_ids": token_ids} | ({"cache_salt": rollout.cache_salt} if rollout.cache_salt else {})
        lora = rollout.lora and self.engine.lora_request(rollout.lora)
        self.engine.front.add_request(str(ticket), prompt, sampling_params(values, ticket), lora_request=lora or None)

    def drain(self, work: Iterable[Rollout]) -> None:
        """Steps until all this work has ended or has reached its limit."""
        waiting, scheduler, idle_steps = iter(work), self.engine.scheduler, 0
        while True:
            while len(self.active) - len(scheduler.limits) < 2 * scheduler.capacity and (
                rollout := next(waiting, None)
            ):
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
