"""What the engine's thread hands to the writing thread: plain records, converted to Arrow in bulk."""

from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rolltape.traces.columns import Array, list_column
from rolltape.traces.journal import ENDS, STARTS, Steps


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
        return Steps(_starts(self.starts, writer), _table(self.ends, ENDS), _tokens(self.steps, forced))


def _table(rows: list[Any], schema: pa.Schema) -> pa.Table:
    return pa.Table.from_struct_array(pa.array(rows, pa.struct(schema)))


def _starts(starts: list[Start], writer: int) -> pa.Table:
    prompts = [start.prompt_token_ids for start in starts]
    rows = [(start.key, start.id or f"{writer}-{start.key}", *start[2:-1], None) for start in starts]
    column = list_column(np.frombuffer(b"".join(prompts), np.int32), np.fromiter(map(len, prompts), np.int64))
    return _table(rows, STARTS).set_column(len(STARTS) - 1, STARTS[-1], column)


def _tokens(steps: list[Step], forced: bool) -> dict[str, Array]:
    if not steps:
        return Steps.empty().tokens
    keys, versions, token_ids, logprobs, ranks = zip(*steps, strict=True)
    all_ids, all_logprobs = _stack(token_ids, -1), _stack(logprobs, -np.inf)
    tokens = {
        "keys": np.concatenate(keys),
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
        tokens["ranks"] = np.concatenate(ranks)
    recorded = tokens["keys"] >= 0
    return tokens if recorded.all() else {name: values[recorded] for name, values in tokens.items()}


def _stack(steps: tuple[Array, ...], padding: float) -> Array:
    """A step is as wide as the most top-k that any of its clients asked for."""
    widths = {step.shape[1] for step in steps}
    if len(widths) > 1:
        steps = tuple(np.pad(s, ((0, 0), (0, max(widths) - s.shape[1])), constant_values=padding) for s in steps)
    return np.concatenate(steps)
