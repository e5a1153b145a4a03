"""The `score` mode: one prefill for each weight version of a rollout, sharing prompts through the prefix cache."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np

from rolltape.replayer.backends.results import Results
from rolltape.replayer.backends.sampling import NEUTRAL
from rolltape.replayer.backends.vllm import prefill_scores
from rolltape.replayer.backends.vllm.engine import LiveEngine
from rolltape.replayer.backends.vllm.loop import ReplayLoop, Timeline
from rolltape.replayer.backends.vllm.params import NOT_SAMPLING, STOPPING, masks_of, translate, v0_rules, v1_rules
from rolltape.replayer.job import Job
from rolltape.replayer.reports import Reporter
from rolltape.traces.columns import Array
from rolltape.traces.errors import RolltapeError
from rolltape.traces.rollout import Rollout

_MASKING = {"structured_outputs", "guided_decoding", "bad_words"}
_APPLIED = {*NEUTRAL, *_MASKING, "temperature", "logit_bias", "allowed_token_ids", "stop_token_ids"}
_WITHOUT_EFFECT = {*STOPPING, *NOT_SAMPLING, "seed", "extra_args", "skip_reading_prefix_cache"}


@dataclass
class _Prefill:
    """The generated positions of a rollout that one prefill scores."""

    request: prefill_scores.ScoredRollout
    positions: range
    masks: Iterator[Array] | None
    planned: int = 0  # how many of the positions


class Scorer(ReplayLoop):
    def __init__(self, job: Job, timeline: Timeline, engine: LiveEngine, reporter: Reporter) -> None:
        super().__init__(job, timeline, engine, reporter)
        parallel = engine.config.parallel_config
        if parallel.pipeline_parallel_size > 1 or (engine.is_v0 and parallel.tensor_parallel_size > 1):
            raise RolltapeError("this engine cannot score with its parallel layout. Use --mode forced.")
        if engine.on_workers(prefill_scores.skips_prefill_rows):
            raise RolltapeError("this model leaves most positions of a prefill uncomputed. Use --mode forced.")

        # A step shows the head's dtype.
        engine.sample([engine.harmless_tokens(2)], {"max_tokens": 1, "temperature": 0})
        described = engine.describe()
        self._is_processed = str(described.logprobs_mode).startswith("processed")
        if self._is_processed and job.arguments.get("logits_processors"):
            raise RolltapeError("logits processors run only when an engine decodes. Use --mode forced.")

        self._results = Results(job.output, described)
        self._prefills: dict[int, _Prefill] = {}  # by ticket
        self._continuing = defaultdict[int, list[Rollout]](list)  # by the version of their next span
        self._stop_ids = [] if engine.tokenizer is None else [engine.tokenizer.eos_token_id]

        if engine.is_v0:
            engine.on_workers(prefill_scores.score_v0, timeline.top_k, self._plan)
            return
        engine.on_workers(prefill_scores.score_v1, described.logprobs_mode, timeline.top_k)
        engine.scheduler.send_plan(self._plan)
        if engine.config.cache_config.enable_prefix_caching:
            engine.scheduler.limit_cache_hits(self._cacheable)

    def _cacheable(self, ticket: int) -> int:
        """A cached position has no hidden state to score."""
        prefill = self._prefills[ticket]
        return len(prefill.request.prompt_ids) + prefill.positions.start - 1

    def _plan(self, ticket: int, first: int, count: int) -> prefill_scores.StateRows:
        """Each position is scored once, even if a preemption has it computed again."""
        prefill = self._prefills[ticket]
        # The state at the prompt's last position predicts generated position 0.
        skipped = len(prefill.request.prompt_ids) - 1 + prefill.positions.start + prefill.planned - first
        positions = prefill.positions[prefill.planned :][: count - skipped if 0 <= skipped < count else 0]
        prefill.planned += len(positions)
        allowed = np.array(list(islice(prefill.masks, len(positions)))) if prefill.masks else None
        return prefill_scores.StateRows(prefill.request, count, skipped, positions, allowed)

    def _work_for(self, version: int) -> Iterator[Rollout]:
        return chain(self._continuing.pop(version, []), self.timeline.beginning_at(version))

    def _submit(self, ticket: int, rollout: Rollout) -> None:
        prompt, tokens, sampling = rollout.prompt_token_ids, rollout.token_ids, rollout.sampling
        if sampling.get("thinking_token_budget") is not None:
            raise ValueError("they use thinking_token_budget, which needs --mode forced")

        start, end = rollout.spans()[self.engine.version]
        allowed = self._masks(ticket, rollout)
        self.add_request(ticket, prompt.tolist() + tokens[: end - 1].tolist(), {"max_tokens": 1, "temperature": 0})

        stop_ids = [token for token in self._stop_ids + (sampling.get("stop_token_ids") or []) if token is not None]
        lora_id = self.engine.lora_request(rollout.lora).lora_int_id if rollout.lora else None
        request = prefill_scores.ScoredRollout(ticket, prompt, tokens, sampling, stop_ids, lora_id)
        self._prefills[ticket] = _Prefill(request, range(start, end), allowed and islice(allowed, start, None))

        for name in sampling.keys() - _APPLIED - _WITHOUT_EFFECT if self._is_processed else ():
            if sampling[name]:
                self.reporter.not_reproduced(f"the sampling parameter {name}", rollout.id)
        if start and not self.job.cold:
            self.reporter.not_reproduced("the KV that they kept across a weight update", rollout.id)

    def _masks(self, ticket: int, rollout: Rollout) -> Iterator[Array] | None:
        # Raw logprobs include a grammar's mask, but not that of bad words.
        wanted = _MASKING if self._is_processed else _MASKING - {"bad_words"}
        if not any(map(rollout.sampling.get, wanted)):
            return None

        values, lost = translate(rollout, forced=True)
        engine, size = self.engine, self.engine.config.model_config.get_vocab_size()
        if "structured_outputs" in values and engine.config.structured_outputs_config.reasoning_parser:
            raise ValueError("they use a grammar with a reasoning parser, which needs --mode forced")
        for name in (name for name in lost if name.startswith("structured_outputs.")):
            self.reporter.not_reproduced(f"the sampling parameter {name}", rollout.id)

        # The engine compiles the rules as it takes a request. This one is withdrawn before it can run.
        kept = {name: value for name, value in values.items() if name in {*wanted, "stop_token_ids"}}
        self.add_request(ticket, rollout.prompt_token_ids.tolist(), kept | {"max_tokens": 1})
        try:
            request = engine.scheduler.newest()
            manager = getattr(engine.core, "structured_output_manager", None)
            rules = v0_rules(request, size) if engine.is_v0 else v1_rules(request, manager, size)
        finally:
            engine.front.abort_request([str(ticket)])

        forbidden = "their grammar or bad words, from a token on that this engine forbids"
        report = partial(self.reporter.not_reproduced, forbidden, rollout.id)
        return masks_of(rules, rollout.token_ids, report) if rules else None

    def _finished(self, tickets: list[int]) -> None:
        for ticket, blocks in zip(tickets, self.engine.on_workers(prefill_scores.take_scores, tickets), strict=True):
            rollout, positions = self.active[ticket], self._prefills.pop(ticket).positions
            self.reporter.progress(len(positions))
            if sum(len(block["logprobs"]) for block in blocks.values()) != len(positions):
                self.reporter.skip(rollout.id, "the engine did not compute every position; use --mode forced")
                continue
            for start, block in blocks.items():
                self._results.add_scores(rollout, start, block)
            if later := [version for version in rollout.spans() if version > self.engine.version]:
                self._continuing[min(later)].append(rollout)
        self._results.flush_if_due()

    def _update_to(self, version: int) -> None:
        self.engine.switch_to(version)
        self.engine.front.reset_prefix_cache()

    def _close(self) -> None:
        self._results.close()
