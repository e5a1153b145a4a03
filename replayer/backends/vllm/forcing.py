"""Runs in the workers: replaces each sampled token after sampling, and before its logprob is gathered.

A logits processor would corrupt processed logprobs. The engine's own pick and the entropy go back to the recorder as
one more column of top-k, so they take the same path as the logprobs, whatever the executor.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from rolltape.recorder.hooks import around, observe
from rolltape.recorder.vllm.v0 import FORCED_ENTRY
from rolltape.recorder.worker.probe import model_runner, runner_generation
from rolltape.replayer.backends.vllm.schedulers import reraise, ticket_of

# Rows at a time: a whole batch of float32 scores over a large vocabulary would need gigabytes more.
_ENTROPY_ROWS = 64


class PlannedBatch:
    """The plan that came with the step being run, and the order of its rows."""

    def __init__(self, worker: Any) -> None:
        self.runner = model_runner(worker)
        self.is_mr2 = runner_generation(self.runner) == "MR2"
        self.plan: dict[str, Any] = {}
        self._batch = getattr(self.runner, "input_batch", None)
        observe(self.runner, "execute_model", before=self._begin, on_error=reraise)
        if self.is_mr2:
            observe(self.runner, "sample", before=self._note_batch, on_error=reraise)

    def rows(self) -> list[Any]:
        """The plan of each request, in the order of the batch."""
        batch = self._batch if self.is_mr2 else self.runner.input_batch
        return [self.plan[request_id] for request_id in batch.req_ids] if self.plan and batch else []

    def _begin(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        self.plan = getattr(scheduler_output, "rolltape_plan", {})

    def _note_batch(self, hidden_states: Any, input_batch: Any, *_: Any, **__: Any) -> None:
        self._batch = input_batch


def force_v1(worker: Any) -> None:
    import torch

    batch = PlannedBatch(worker)
    sampler = getattr(batch.runner, "sampler", None)
    if sampler is None:
        return  # an earlier pipeline stage
    picks: list[Any] = []

    def sample(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if rows := batch.rows():
            picks[:] = [result[0] if isinstance(result, tuple) else result]
            forced = torch.tensor(rows, dtype=picks[0].dtype).to(picks[0].device, non_blocking=True)
            return (forced, *result[1:]) if isinstance(result, tuple) else forced
        return result

    def gather(original: Callable[..., Any], scores: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(scores, *args, **kwargs)
        if not picks:
            return found
        return found._replace(
            logprob_token_ids=torch.column_stack([found.logprob_token_ids, picks.pop().to(found[0].dtype)]),
            logprobs=torch.column_stack([found.logprobs, entropy(scores)]),
        )

    around(sampler, "sample", sample)
    if batch.is_mr2:
        module = import_module("vllm.v1.worker.gpu.sample.sampler")
        around(module, next(name for name in vars(module) if name.startswith("compute_topk_")), gather)
    else:
        around(sampler, "gather_logprobs", gather)


def force_v0(token_at: Callable[[int, int], int]) -> None:
    """`token_at(ticket, generated position)`. V0 samples in the engine's own process."""
    from vllm.model_executor.layers import sampler
    from vllm.sequence import Logprob

    def get_logprobs(original: Callable[..., Any], logprobs: Any, metadata: Any, results: list[Any]) -> Any:
        picks = {}
        for index, group in enumerate(metadata.seq_groups):
            if group.do_sample:
                position = group.seq_data[group.seq_ids[0]].get_output_len()
                picks[index] = results[index][0][0]
                # In place: the sampler builds its output from this list next.
                results[index] = ([token_at(ticket_of(group), position)], results[index][1])

        for_prompts, for_samples = original(logprobs, metadata, results)
        entropies = entropy(logprobs).tolist() if picks else []
        for index, pick in picks.items():
            row = metadata.seq_groups[index].sample_indices[0]
            for_samples[index][0][FORCED_ENTRY] = Logprob(entropies[row], rank=pick)
        return for_prompts, for_samples

    around(sampler, "get_logprobs", get_logprobs)


def outlast_v0_grammar(group: Any) -> None:
    """A forced token may be one that the grammar forbids. That is a finding, -inf, but V0 then fails an assertion."""
    processors = group.sampling_params.logits_processors or []
    for index, processor in enumerate(processors):
        if "guided_decoding" in type(processor).__module__:
            processors[index] = _until_broken(processor)


def _until_broken(grammar: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    forbidden: Any = None

    def apply(past: Any, logits: Any) -> Any:
        nonlocal forbidden
        if forbidden is not None and past and forbidden[past[-1]]:
            forbidden.fill_(True)  # the grammar has no state from here on
            return logits
        logits = grammar(past, logits)
        forbidden = logits.isneginf()
        return logits

    return apply


def entropy(scores: Any) -> Any:
    """Of each row of logits or logprobs."""
    import torch

    def of_rows(rows: Any) -> Any:
        logprobs = rows.log_softmax(-1, dtype=torch.float32).clamp_(min=-1e4)
        return -torch.linalg.vecdot(logprobs.exp(), logprobs)

    return torch.cat([of_rows(rows) for rows in scores.split(_ENTROPY_ROWS)])
