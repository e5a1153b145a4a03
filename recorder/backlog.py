"""What the engine's thread hands to the writing thread: plain records, converted to Arrow in bulk."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rolltape.traces.columns import Array, list_column
from rolltape.traces.journal import ENDS, STARTS, Steps

_BEFORE_PROMPT = pa.struct(list(STARTS)[:-1])


class Start(NamedTuple):
    key: int
    id: str | None  # None: numbered by writer and key
    request_id: str | None
    group: str | None
    time: float
    sampling: str
    seed: int | None
    lora: str | None
    cache_salt: str | None
    cached_tokens: int | None
    unreplayable: str | None
    reward: float | None
    top_k: int
    prompt_token_ids: "array[int]"


class Step(NamedTuple):
    keys: Array  # [rows]; negative for a row that is not recorded
    version: int
    token_ids: Array  # [rows, 1 + top_k], the sampled token first
    logprobs: Array  # likewise
    ranks: Array | None  # [rows]


class End(NamedTuple):
    key: int
    length: int
    finish_reason: str
    preempted_at: list[int] | None


@dataclass
class Backlog:
    starts: list[Start] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    ends: list[End] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.starts or self.steps or self.ends)

    def to_steps(self, writer: int, forced: bool) -> Steps:
        """In a `forced` replay, a step's last column holds the engine's own pick and the entropy."""
        return Steps(_starts(self.starts, writer), pa.array(self.ends, ENDS), _tokens(self.steps, forced))


def _starts(starts: list[Start], writer: int) -> pa.StructArray:
    prompts = [start.prompt_token_ids for start in starts]
    rows = pa.array(
        [(start.key, start.id or f"{writer}-{start.key}", *start[2:-1]) for start in starts], _BEFORE_PROMPT
    )
    column = list_column(np.frombuffer(b"".join(prompts), np.int32), np.fromiter(map(len, prompts), np.int64))
    return pa.StructArray.from_arrays([*rows.flatten(), column], fields=list(STARTS))


def _tokens(steps: list[Step], forced: bool) -> dict[str, Array]:
    if not steps:
        return Steps.empty().tokens
    keys, versions, token_ids, logprobs, ranks = zip(*steps, strict=True)
    all_ids, all_logprobs = _stack(token_ids, -1), _stack(logprobs, -np.inf)
    tokens = {
        "keys": np.concatenate(keys, dtype=np.int32),
        "versions": np.repeat(np.array(versions, np.int32), list(map(len, keys))),
        "token_ids": all_ids[:, 0],
        "logprobs": all_logprobs[:, 0],
    }
    top = slice(1, -1 if forced else None)
    if all_ids[:, top].size:
        tokens |= {"top_ids": all_ids[:, top], "top_logprobs": all_logprobs[:, top]}
    if forced:
        tokens |= {"picked_ids": all_ids[:, -1], "entropies": all_logprobs[:, -1]}
    if ranks[0] is not None:
        tokens["ranks"] = np.concatenate(ranks, dtype=np.int32)
    recorded = tokens["keys"] >= 0
    return tokens if recorded.all() else {name: values[recorded] for name, values in tokens.items()}


def _stack(steps: tuple[Array, ...], padding: float) -> Array:
    """A step is as wide as the most top-k that any of its clients asked for."""
    widths = {step.shape[1] for step in steps}
    if len(widths) > 1:
        steps = tuple(np.pad(s, ((0, 0), (0, max(widths) - s.shape[1])), constant_values=padding) for s in steps)
    return np.concatenate(steps)
