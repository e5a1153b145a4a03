"""vLLM's sampler over the positions of one rollout at once, and what it reports. Needs only torch and numpy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rolltape.replayer.backends.sampling import temperature_of
from rolltape.traces.columns import Array

# Rows that are reduced together on a CPU: few enough to stay in its cache through several passes.
_CPU_ROWS = 8


def process(
    logits: Any,
    start: int,
    prompt_ids: Array,
    token_ids: Array,
    sampling: dict[str, Any],
    stop_ids: Sequence[int] = (),
    min_p_last: bool = False,
) -> Any:
    """Processes the float32 logits [n, vocabulary] of generated positions start..start+n. V0 has `min_p_last`."""
    logits = logits.clone()
    if allowed := sampling.get("allowed_token_ids"):
        logits += torch.full_like(logits[0], -torch.inf).index_fill_(0, _indices(allowed, logits), 0)
    for token, bias in (sampling.get("logit_bias") or {}).items():
        logits[:, int(token)] += bias
    logits[: max(0, (sampling.get("min_tokens") or 0) - start), _indices(stop_ids, logits)] = -torch.inf

    logits = _penalize(logits, start, prompt_ids, token_ids, sampling) / temperature_of(sampling)
    if sampling.get("temperature") == 0:
        return logits
    steps = [_top_k, _top_p, _min_p] if min_p_last else [_min_p, _top_k, _top_p]
    for step in steps:
        step(logits, sampling)
    return logits


def read_scores(scores: Any, token_ids: Array, top_k: int, normalize: bool = True) -> dict[str, Array]:
    """The per-token fields of a `Rollout`, from logits [n, vocabulary]. Without `normalize`, they stay logits."""
    size = _CPU_ROWS if scores.is_cpu else len(scores)
    rows = zip(scores.split(size), _indices(token_ids, scores)[:, None].split(size), strict=True)
    parts = [_read(part, chosen, top_k, normalize) for part, chosen in rows]
    return {name: torch.cat([part[name] for part in parts]).cpu().numpy() for name in parts[0]}


def _read(scores: Any, chosen: Any, top_k: int, normalize: bool) -> dict[str, Any]:
    logprobs = scores.log_softmax(-1)
    reported = logprobs if normalize else scores
    own = reported.gather(-1, chosen)
    fields = {
        "logprobs": own[:, 0],
        # Ties count against the token, as in vLLM.
        "ranks": (reported >= own).sum(-1, dtype=torch.int32),
        "entropies": -logprobs.exp().mul_(logprobs).nansum(-1),
    }
    if top_k:
        fields["top_logprobs"], fields["top_ids"] = reported.topk(top_k)
    return fields


def _indices(ids: Sequence[int] | Array, like: Any) -> Any:
    return torch.as_tensor(np.array(ids, np.int64), device=like.device)


def _penalize(logits: Any, start: int, prompt_ids: Array, token_ids: Array, sampling: dict[str, Any]) -> Any:
    repetition = sampling.get("repetition_penalty") or 1
    frequency, presence = sampling.get("frequency_penalty") or 0, sampling.get("presence_penalty") or 0
    if (repetition, frequency, presence) == (1, 0, 0):
        return logits

    counts = torch.zeros_like(logits)
    counts[0] = torch.bincount(_indices(token_ids[:start], logits), minlength=logits.shape[1])
    counts[1:].scatter_(1, _indices(token_ids[start : start + len(logits) - 1], logits)[:, None], 1)
    counts = counts.cumsum_(0)

    seen = (counts > 0).index_fill_(1, _indices(prompt_ids, logits), True)
    logits = torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - frequency * counts - presence * (counts > 0)


def _min_p(logits: Any, sampling: dict[str, Any]) -> None:
    if min_p := sampling.get("min_p"):
        logits.masked_fill_(logits < logits.amax(-1, keepdim=True) + np.log(min_p), -torch.inf)


def _top_k(logits: Any, sampling: dict[str, Any]) -> None:
    if 0 < (top_k := sampling.get("top_k") or 0) < logits.shape[1]:
        logits.masked_fill_(logits < logits.topk(top_k).values[:, -1:], -torch.inf)


def _top_p(logits: Any, sampling: dict[str, Any]) -> None:
    if (top_p := sampling.get("top_p") or 1) < 1:
        ascending, order = logits.sort(-1)
        cut = ascending.softmax(-1).cumsum(-1) <= 1 - top_p
        cut[:, -1] = False
        logits.masked_fill_(torch.zeros_like(cut).scatter_(-1, order, cut), -torch.inf)
