"""Runs in the workers: scores a prefill's hidden states as the decode path would have.

vLLM's own prompt logprobs will not do. They ignore temperature and penalties, skip the prefix cache, and pay for the
head at every prompt position.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rolltape.recorder.hooks import observe
from rolltape.recorder.probe import loaded_model
from rolltape.replayer.reference.processing import process, read_scores
from rolltape.replayer.vllm_backend.forcing import Step
from rolltape.replayer.vllm_backend.schedulers import reraise, ticket_of
from rolltape.traces.columns import Array

# Rows of logits at a time, which bounds the memory whatever the length.
_BLOCK_ROWS = 256


@dataclass(frozen=True)
class Request:
    """Generated positions [start, end) of a rollout, which follow its prompt in one prefill."""

    ticket: int
    prompt_ids: Array
    token_ids: Array
    start: int
    end: int
    sampling: dict[str, Any]
    stop_ids: list[int]


Rows = tuple[Request, int, int]  # the first position that a step computes for the request, and how many


class PrefillScores:
    def __init__(self, worker: Any, logprobs_mode: str, top_k: int, is_v0: bool) -> None:
        self.by_ticket = defaultdict[int, dict[int, dict[str, Array]]](dict)
        self._mode, self._top_k, self._is_v0 = logprobs_mode, top_k, is_v0
        self._compute_logits = loaded_model(worker).compute_logits
        # Older releases take the sampling metadata too, and do without it when it is None.
        self._no_metadata = [None] if "sampling_metadata" in inspect.signature(self._compute_logits).parameters else []
        model = loaded_model(worker)
        model.rolltape_scores = self

    def score(self, hidden_states: Any, batch: list[Rows]) -> None:
        row = 0
        for request, first, count in batch:
            # The state at the prompt's last position predicts generated position 0.
            predicted = first - len(request.prompt_ids) + 1
            end = min(predicted + count, request.end)
            for start in range(max(predicted, request.start), end, _BLOCK_ROWS):
                block = hidden_states[row + start - predicted : row + min(start + _BLOCK_ROWS, end) - predicted]
                # Every rank takes part in the head, but only some get its result.
                if (logits := self._compute_logits(block, *self._no_metadata)) is not None:
                    self.by_ticket[request.ticket][start] = self._read(logits.float(), request, start)
            row += count

    def _read(self, logits: Any, request: Request, start: int) -> dict[str, Array]:
        if self._mode.startswith("processed"):
            history = request.prompt_ids, request.token_ids
            logits = process(logits, start, *history, request.sampling, request.stop_ids, min_p_last=self._is_v0)
        chosen = request.token_ids[start : start + len(logits)]
        return read_scores(logits, chosen, self._top_k, normalize=self._mode.endswith("logprobs"))


def score_v1(worker: Any, logprobs_mode: str, top_k: int) -> None:
    scores, step = PrefillScores(worker, logprobs_mode, top_k, is_v0=False), Step(worker)

    # Each of these two methods is given all of a step's hidden states.
    def score(_: Any, hidden_states: Any, *__: Any, **___: Any) -> None:
        scores.score(hidden_states, step.rows())

    observe(step.runner, "sample" if step.is_mr2 else "_get_prompt_logprobs_dict", after=score, on_error=reraise)


def score_v0(worker: Any, top_k: int, request_of: Callable[[int], Request]) -> None:
    scores = PrefillScores(worker, "processed_logprobs", top_k, is_v0=True)

    def score(hidden_states: Any, metadata: Any) -> None:
        prefills = [group for group in metadata.seq_groups if group.is_prompt]
        rows = [(request_of(ticket_of(group)), group.seq_len - group.query_len, group.query_len) for group in prefills]
        scores.score(hidden_states, rows)

    observe(loaded_model(worker), "compute_logits", before=score, on_error=reraise)


def take_scores(worker: Any, tickets: list[int]) -> list[dict[int, dict[str, Array]]]:
    """For each ticket, the blocks of per-token fields by their first position."""
    by_ticket = loaded_model(worker).rolltape_scores.by_ticket
    return [by_ticket.pop(ticket, {}) for ticket in tickets]
