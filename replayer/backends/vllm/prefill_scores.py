"""Runs in the workers: scores a prefill's hidden states as the decode path would have.

vLLM's own prompt logprobs will not do. They ignore temperature and penalties, skip the prefix cache, and pay for the
head at every prompt position.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np

from rolltape.recorder.hooks import observe
from rolltape.recorder.worker.probe import loaded_model, model_runner
from rolltape.replayer.backends.logits import process, read_scores
from rolltape.replayer.backends.vllm.forcing import PlannedBatch
from rolltape.replayer.backends.vllm.schedulers import reraise, ticket_of
from rolltape.traces.columns import Array

# Rows of logits at a time, which bounds the memory whatever the length.
_BLOCK_ROWS = 256


@dataclass(frozen=True)
class ScoredRollout:
    """What the sampler would know of a rollout."""

    ticket: int
    prompt_ids: Array
    token_ids: Array
    sampling: dict[str, Any]
    stop_ids: list[int]
    lora_id: int | None


@dataclass(frozen=True)
class StateRows:
    """A request's `count` hidden states in one step. Those from `skipped` on predict the generated `positions`."""

    request: ScoredRollout
    count: int
    skipped: int
    positions: range
    allowed: Array | None  # [positions, vocabulary / 8]; packed bits


class PrefillScores:
    def __init__(self, worker: Any, logprobs_mode: str, top_k: int, is_v0: bool) -> None:
        self.by_ticket = defaultdict[int, dict[int, dict[str, Array]]](dict)
        self._mode, self._top_k, self._is_v0 = logprobs_mode, top_k, is_v0
        self._runner, model = model_runner(worker), loaded_model(worker)
        self._compute_logits = model.compute_logits

        # Older releases take the sampling metadata too, and do without it when it is None.
        self._no_metadata = [None] if "sampling_metadata" in inspect.signature(self._compute_logits).parameters else []
        self._lora_head = next((m for m in model.modules() if type(m).__name__ == "LogitsProcessorWithLoRA"), None)
        self._masked_ids = getattr(self._runner.model_config, "masked_token_ids", None)
        model.rolltape_scores = self

    def score(self, hidden_states: Any, batch: list[StateRows]) -> None:
        first_row = 0
        for rows in batch:
            states = hidden_states[first_row + rows.skipped :][: len(rows.positions)]
            for done in range(0, len(rows.positions), _BLOCK_ROWS):
                block = slice(done, done + _BLOCK_ROWS)
                with self._head_for(rows.request.lora_id):
                    logits = self._compute_logits(states[block], *self._no_metadata)
                # Every rank takes part in the head, but only some get its result.
                if logits is not None:
                    self.by_ticket[rows.request.ticket][rows.positions[done]] = self._read(logits.float(), rows, block)
            first_row += rows.count

    def _head_for(self, lora_id: int | None) -> AbstractContextManager[Any]:
        """With LoRA on, the head expects one row for each request of the step, and picks adapters by that."""
        if (head := self._lora_head) is None:
            return nullcontext()

        def get_logits(hidden: Any, lm_head: Any, *args: Any, **kwargs: Any) -> Any:
            logits = head.base_layer._get_logits(hidden, getattr(lm_head, "base_layer", lm_head), *args, **kwargs)
            if logits is None or lora_id is None:
                return logits
            slot = self._runner.lora_manager._adapter_manager.lora_index_to_id.index(lora_id)
            down, up = head.lora_a_stacked[slot, 0], head.lora_b_stacked[slot, 0, : logits.shape[1]]
            return logits.add_(hidden.float() @ down.T.float() @ up.T.float())

        return patch.object(head, "_get_logits", get_logits)

    def _read(self, logits: Any, rows: StateRows, block: slice) -> dict[str, Array]:
        request, start = rows.request, rows.positions[block.start]
        if self._masked_ids:
            logits[:, self._masked_ids] = -np.inf
        if rows.allowed is not None:
            allowed = np.unpackbits(rows.allowed[block], axis=1, count=logits.shape[1]).view(bool)
            logits.masked_fill_(~logits.new_tensor(allowed, dtype=bool), -np.inf)

        if self._mode.startswith("processed"):
            history = request.prompt_ids, request.token_ids
            logits = process(logits, start, *history, request.sampling, request.stop_ids, min_p_last=self._is_v0)
        chosen = request.token_ids[start : start + len(logits)]
        return read_scores(logits, chosen, self._top_k, normalize=self._mode.endswith("logprobs"))


def skips_prefill_rows(worker: Any) -> bool:
    """DeepSeek-V4.1 runs its last layers on the end of a prompt alone."""
    return getattr(getattr(model_runner(worker), "model_state", None), "decoder_replay_layers", None) is not None


def score_v1(worker: Any, logprobs_mode: str, top_k: int) -> None:
    scores = PrefillScores(worker, logprobs_mode, top_k, is_v0=False)
    batch = PlannedBatch(worker)

    # Each of these two methods is given all of a step's hidden states.
    def score(_: Any, hidden_states: Any, *__: Any, **___: Any) -> None:
        scores.score(hidden_states, batch.rows())

    observe(batch.runner, "sample" if batch.is_mr2 else "_get_prompt_logprobs_dict", after=score, on_error=reraise)


def score_v0(worker: Any, top_k: int, plan: Callable[[int, int, int], StateRows]) -> None:
    scores = PrefillScores(worker, "processed_logprobs", top_k, is_v0=True)

    def score(hidden_states: Any, metadata: Any) -> None:
        prefills = [group for group in metadata.seq_groups if group.is_prompt]
        rows = [plan(ticket_of(group), group.seq_len - group.query_len, group.query_len) for group in prefills]
        scores.score(hidden_states, rows)

    observe(loaded_model(worker), "compute_logits", before=score, on_error=reraise)


def take_scores(worker: Any, tickets: list[int]) -> list[dict[int, dict[str, Array]]]:
    """For each ticket, the blocks of per-token fields by their first position."""
    by_ticket = loaded_model(worker).rolltape_scores.by_ticket
    return [by_ticket.pop(ticket, {}) for ticket in tickets]
