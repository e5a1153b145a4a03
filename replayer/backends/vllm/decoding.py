"""The `forced` and `free` modes: the engine decodes as it always does, and the recorder writes what it sees."""

import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from rolltape.recorder.options import RecordOptions
from rolltape.recorder.vllm.v0 import V0Recorder
from rolltape.recorder.vllm.v1 import V1Recorder
from rolltape.recorder.writing.writer import OpenRollout
from rolltape.replayer.backends.vllm import forcing
from rolltape.replayer.backends.vllm.engine import LiveEngine
from rolltape.replayer.backends.vllm.loop import ReplayLoop, Timeline
from rolltape.replayer.backends.vllm.params import STOPPING, translate
from rolltape.replayer.backends.vllm.schedulers import ticket_of
from rolltape.replayer.job import Job
from rolltape.replayer.reports import Reporter
from rolltape.traces.errors import RolltapeError
from rolltape.traces.format.schema import PARTIAL
from rolltape.traces.rollout import Rollout

_REPORT_SECONDS = 0.5


class Decoder(ReplayLoop):
    def __init__(self, job: Job, timeline: Timeline, engine: LiveEngine, reporter: Reporter) -> None:
        super().__init__(job, timeline, engine, reporter)
        self._forced = job.mode == "forced"
        self._ended_tokens = self._reported_tokens = 0
        self._next_report = 0.0

        if self._forced and engine.is_v0:
            forcing.force_v0(self._token_at)
        elif self._forced:
            engine.on_workers(forcing.force_v1)
            engine.scheduler.send_plan(self._next_token)
        self._try_out()
        engine.describe()

        recorder = V0Recorder if engine.is_v0 else V1Recorder
        options = RecordOptions(Path(job.output), timeline.top_k)
        self._recording = recorder(engine.core, options, "forced" if self._forced else "free").recording
        self._recording.weights.version = engine.version
        self._recording.on_admit = self._identify

    def _try_out(self) -> None:
        """Any engine argument may take the sampler past our hooks, so forcing is tried before it is trusted.

        Two greedy requests share a prompt. They then differ only if the model goes on from the forced token.
        """
        prompt, one, other, last = ([token] for token in self.engine.harmless_tokens(4))
        wanted = [one + last, other + last]
        self.active = {
            ticket: Rollout("", np.array(prompt), np.array(tokens), np.zeros(2)) for ticket, tokens in enumerate(wanted)
        }
        asked = {"temperature": 0, "max_tokens": 2, "logprobs": 1}
        try:
            outputs = self.engine.sample([prompt, prompt], asked)
        except Exception as error:
            if not self._forced:
                raise
            raise self._cannot_force(repr(error)[:300]) from error
        self.active = {}
        if not self._forced:
            return

        if [list(output.token_ids) for output in outputs] != wanted:
            raise self._cannot_force("it kept its own tokens")
        if any(output.token_ids[0] not in output.logprobs[0] for output in outputs):
            raise self._cannot_force("it gave the logprobs of its own tokens")
        after_one, after_other = ([entry.logprob for entry in output.logprobs[1].values()] for output in outputs)
        if after_one == after_other:
            raise self._cannot_force("it went on from its own tokens")

    def _cannot_force(self, why: str) -> RolltapeError:
        return RolltapeError(
            f"tokens cannot be forced on this engine: {why}. Use --mode score, or switch off with --set whichever of "
            f"its arguments changes the sampler: {', '.join(sorted(self.job.arguments)) or 'it has none'}."
        )

    def _token_at(self, ticket: int, position: int) -> int:
        """Positions out of range are partial prefills or one step too many, whose samples the engine discards."""
        tokens = self.active[ticket].token_ids
        return int(tokens[min(max(position, 0), len(tokens) - 1)])

    def _next_token(self, ticket: int, first: int, count: int) -> int:
        return self._token_at(ticket, first + count - len(self.active[ticket].prompt_token_ids))

    def _work_for(self, version: int) -> Iterable[Rollout]:
        return self.timeline.beginning_at(version)

    def _submit(self, ticket: int, rollout: Rollout) -> None:
        values, lost = translate(rollout, self._forced)
        self.add_request(ticket, rollout.prompt_token_ids.tolist(), values)
        self._set_limit(ticket, self.engine.version)
        if self._forced and self.engine.is_v0:
            forcing.outlast_v0_grammar(self.engine.scheduler.newest())

        lost = [f"the sampling parameter {name}" for name in lost]
        if not self._forced and "seed" not in values and values.get("temperature") != 0:
            lost.append("a seed, since none was recorded")
        boundaries = [start for start, _ in rollout.spans().values()][1:]
        preempted = [] if rollout.preempted_at is None else rollout.preempted_at.tolist()
        if boundaries and any(at > boundaries[0] and at not in boundaries for at in preempted) and not self.job.cold:
            lost.append("the preemption that followed a weight update")
        for what in lost:
            self.reporter.not_reproduced(what, rollout.id)

    def _set_limit(self, ticket: int, version: int) -> None:
        """A rollout stops where a later version took over."""
        later = [start for other, (start, _) in self.active[ticket].spans().items() if other > version]
        if later:
            self.engine.scheduler.limits[ticket] = min(later)
        else:
            self.engine.scheduler.limits.pop(ticket, None)

    def _identify(self, opened: OpenRollout, request: Any) -> None:
        rollout = self.active[ticket_of(request)]
        # As this engine resolved them, less what only served to steer it.
        sampling = {name: value for name, value in json.loads(opened.sampling).items() if name != "extra_args"}
        for name in ("extra_args", *(STOPPING if self._forced else ())):
            sampling.pop(name, None)
            sampling |= {name: rollout.sampling[name]} if name in rollout.sampling else {}

        opened.id, opened.request_id, opened.group = rollout.id, rollout.request_id, rollout.group
        opened.reward = rollout.reward if self._forced else None
        opened.lora = (rollout.lora and json.dumps(rollout.lora)) or None
        opened.cache_salt, opened.sampling = rollout.cache_salt, json.dumps(sampling)
        if rollout.finish_reason == PARTIAL or (self._forced and rollout.finish_reason in ("stop", "abort")):
            opened.finish_reason = rollout.finish_reason

    def _finished(self, tickets: list[int]) -> None:
        self._ended_tokens += sum(len(self.active[ticket].token_ids) for ticket in tickets)
        self._check_recording()

    def step(self) -> None:
        super().step()
        if time.monotonic() >= self._next_report or not self.active:
            # With those in flight, since the first rollouts can take minutes to end.
            done = max(self._reported_tokens, self._ended_tokens + self.engine.scheduler.tokens_in_flight())
            self.reporter.progress(done - self._reported_tokens)
            self._reported_tokens, self._next_report = done, time.monotonic() + _REPORT_SECONDS

    def _update_to(self, version: int) -> None:
        scheduler, old = self.engine.scheduler, self.engine.version
        if self.active:
            self.step()  # an empty one: V1 cannot resume a request that its last step ran
        for request in scheduler.waiting_at_limit():
            rollout, position = self.active[ticket_of(request)], scheduler.limits[ticket_of(request)]
            recomputed = self.job.cold or (rollout.preempted_at is not None and position in rollout.preempted_at)
            if recomputed and not scheduler.drop_kv(request):
                self.reporter.not_reproduced("recomputing their KV at a weight update", rollout.id)

        self.engine.switch_to(version)
        if not self.timeline.keeps_prefix_cache(old, version):
            self.engine.front.reset_prefix_cache()
        self._recording.weights.declare(version)

        for ticket, rollout in self.active.items():
            self._set_limit(ticket, version)
            if rollout.lora:
                self.engine.lora_request(rollout.lora)

    def _close(self) -> None:
        self._recording.close(timeout=None)
        self._check_recording()

    def _check_recording(self) -> None:
        if failure := self._recording.failure or next(iter(self._recording.queue.dropped), None):
            raise RolltapeError(f"the replay could not be stored: {failure}.")
