"""The `score` mode: one prefill for each weight version of a rollout, sharing prompts through the prefix cache."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from rolltape.recorder.describe import describe
from rolltape.replayer.job import Job, Reporter
from rolltape.replayer.vllm_backend import prefill_scores
from rolltape.replayer.vllm_backend.engine import LiveEngine
from rolltape.replayer.vllm_backend.replay_loop import ReplayLoop
from rolltape.replayer.vllm_backend.timeline import Timeline
from rolltape.traces.columns import Array
from rolltape.traces.errors import RolltapeError
from rolltape.traces.rollout import Rollout
from rolltape.traces.writer import TraceWriter

_ONLY_WHEN_DECODING = ("structured_outputs", "bad_words", "thinking_token_budget")
_FLUSH_SECONDS = 3


class Scorer(ReplayLoop):
    def __init__(self, job: Job, timeline: Timeline, engine: LiveEngine, reporter: Reporter) -> None:
        super().__init__(job, timeline, engine, reporter)
        parallel = engine.config.parallel_config
        if parallel.pipeline_parallel_size > 1 or (engine.is_v0 and parallel.tensor_parallel_size > 1):
            raise RolltapeError("this engine cannot score with its parallel layout. Use --mode forced.")
        described = describe(engine.config, engine.facts(), engine.tokenizer)
        self._writer = TraceWriter(Path(job.output), described)
        self._flushed = time.monotonic()
        self._requests: dict[int, prefill_scores.Request] = {}
        self._blocks = defaultdict[str, dict[int, dict[str, Array]]](dict)  # by rollout, then first position
        self._continuing = defaultdict[int, list[Rollout]](list)  # by the version of their next span
        self._stop_ids = [] if engine.tokenizer is None else [engine.tokenizer.eos_token_id]
        if engine.is_v0:
            engine.on_workers(prefill_scores.score_v0, timeline.top_k, self._requests.__getitem__)
            return
        engine.on_workers(prefill_scores.score_v1, described.logprobs_mode, timeline.top_k)
        engine.scheduler.send_plan(lambda ticket, first, count: (self._requests[ticket], first, count))
        if engine.config.cache_config.enable_prefix_caching:
            engine.scheduler.limit_cache_hits(self._cacheable)

    def _cacheable(self, ticket: int) -> int:
        """A cached position has no hidden state to score."""
        request = self._requests[ticket]
        return len(request.prompt_ids) + request.start - 1

    def _work_for(self, version: int) -> Iterator[Rollout]:
        return chain(self._continuing.pop(version, []), self.timeline.beginning_at(version))

    def _submit(self, ticket: int, rollout: Rollout) -> None:
        # Scoring without these would invent a mismatch.
        if needs := ["lora"] * bool(rollout.lora) + [
            name for name in _ONLY_WHEN_DECODING if rollout.sampling.get(name)
        ]:
            raise ValueError(f"they use {needs[0]}, which needs --mode forced")
        start, end = rollout.spans()[self.engine.version]
        prompt, tokens, sampling = rollout.prompt_token_ids, rollout.token_ids, rollout.sampling
        self.add_request(ticket, prompt.tolist() + tokens[: end - 1].tolist(), {"max_tokens": 1, "temperature": 0})
        stop_ids = [token for token in self._stop_ids + (sampling.get("stop_token_ids") or []) if token is not None]
        self._requests[ticket] = prefill_scores.Request(ticket, prompt, tokens, start, end, sampling, stop_ids)

    def _finished(self, tickets: list[int]) -> None:
        for ticket, blocks in zip(tickets, self.engine.on_workers(prefill_scores.take_scores, tickets), strict=True):
            rollout, request = self.active[ticket], self._requests.pop(ticket)
            self._blocks[rollout.id] |= blocks
            self.reporter.progress(request.end - request.start)
            if later := [version for version in rollout.spans() if version > self.engine.version]:
                self._continuing[min(later)].append(rollout)
            else:
                self._store(rollout, [block for _, block in sorted(self._blocks.pop(rollout.id).items())])
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self._writer.flush()
            self._flushed = time.monotonic()

    def _store(self, rollout: Rollout, blocks: list[dict[str, Array]]) -> None:
        if sum(len(block["logprobs"]) for block in blocks) != len(rollout.token_ids):
            self.reporter.skip(rollout.id, "the engine did not compute every position; use --mode forced")
            return
        if rollout.sampling.get("logits_processors"):
            self.reporter.not_reproduced("the sampling parameter logits_processors", rollout.id)
        if len(rollout.spans()) > 1 and not self.job.cold:
            self.reporter.not_reproduced("the KV that they kept across a weight update", rollout.id)
        unscored = dict.fromkeys(["unknown", "picked_ids", "top_ids", "top_logprobs", "cached_tokens", "preempted_at"])
        scored: dict[str, Any] = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
        self._writer.add(dataclasses.replace(rollout, **{**unscored, **scored}))

    def _update_to(self, version: int) -> None:
        self.engine.switch_to(version)
        self.engine.front.reset_prefix_cache()

    def _close(self) -> None:
        self._writer.close()
