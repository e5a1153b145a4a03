"""Drives vLLM's real scheduler with made-up model outputs, at a rate that only a GPU could reach."""

import dataclasses
import itertools
import time
from collections import deque

import numpy as np
from vllm import SamplingParams
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

BATCH, GROUP, PROMPT = 256, 8, 512
STEP_SECONDS = 0.01


def paced(engine, steps):
    """Yields each step's outputs, a step every 10 ms."""
    for _ in range(steps):
        due = time.monotonic() + STEP_SECONDS
        engine.refill()
        yield engine.step()
        time.sleep(max(0, due - time.monotonic()))


class DrivenEngine:
    """With `in_flight=2`, a step is scheduled before the last is collected, as asynchronous scheduling does."""

    def __init__(self, llm, top_k=0, mean_length=512, batch=BATCH, in_flight=1):
        self.front = llm.llm_engine
        self.core = self.front.engine_core.engine_core
        self.scheduler = self.core.scheduler
        self._top_k, self._mean_length, self._batch, self._in_flight = top_k, mean_length, batch, in_flight
        self._random = np.random.default_rng(0)
        self._names = itertools.count()
        self._scheduled = deque()

    def refill(self):
        while self.scheduler.get_num_unfinished_requests() < self._batch:
            prompt = self._random.integers(10, 40_000, PROMPT).tolist()
            for _ in range(GROUP):
                length = int(self._random.integers(1, 2 * self._mean_length))
                params = SamplingParams(max_tokens=length, logprobs=self._top_k, detokenize=False)
                self.front.add_request(str(next(self._names)), {"prompt_token_ids": prompt}, params)
        # It stands in for an engine that serves, which steps by itself.
        if recorder := getattr(self.core, "rolltape_recorder", None):
            recorder.is_stepped_by_hand = False
        # No front end reads the replies.
        self.front.output_processor.request_states.clear()

    def step(self):
        """Returns the scheduler's replies."""
        while len(self._scheduled) < self._in_flight:
            scheduled = self.scheduler.schedule()
            self._scheduled.append((scheduled, self._sample(scheduled)))
        replies = self.scheduler.update_from_output(*self._scheduled.popleft())
        return [output for reply in replies.values() for output in reply.outputs]

    def _sample(self, scheduled):
        names = sorted(scheduled.num_scheduled_tokens)
        shape = (len(names), 1 + self._top_k)
        ids = (10 + self._random.zipf(1.2, shape) % 40_000).astype(np.int32)
        logprobs = -self._random.exponential(1, shape).astype(np.float32)
        requests = map(self.scheduler.requests.get, names)
        prefilled = [request.num_computed_tokens >= request.num_tokens for request in requests]
        values = {
            "req_ids": names,
            "req_id_to_index": {name: row for row, name in enumerate(names)},
            "sampled_token_ids": [[token] * done for token, done in zip(ids[:, 0].tolist(), prefilled, strict=True)],
            "logprobs": LogprobsLists(ids, logprobs, np.ones(len(names), np.int64)),
        }
        return ModelRunnerOutput(
            **{f.name: values[f.name] for f in dataclasses.fields(ModelRunnerOutput) if f.name in values}
        )
