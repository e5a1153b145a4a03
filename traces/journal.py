"""Rollouts in flight, kept a second's worth of steps at a time.

A live writer appends each second's steps to a journal, and moves rollouts to a segment in bulk once they have ended.
A journal is plain JSON and bytes, because Arrow's code is slow when it runs once a second on cold caches.
"""

import json
import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from rolltape.traces.columns import Array
from rolltape.traces.schema import END_FIELDS, PARTIAL, START_FIELDS, TOKEN_FIELDS, TOP_FIELDS

# A key numbers a writer's rollouts. A start's prompt is kept apart from it.
STARTS = pa.struct([("key", pa.int32()), *START_FIELDS[:-1]])
ENDS = pa.struct([("key", pa.int32()), ("length", pa.int32()), *END_FIELDS])
DTYPES = {
    column.name: np.dtype("<f4" if column.type.value_type == pa.float32() else "<i4")
    for column in [*TOKEN_FIELDS, *TOP_FIELDS]
}
_REWARD = STARTS.get_field_index("reward")


class End(NamedTuple):
    key: int
    length: int  # cuts off tokens that were sampled but never delivered
    finish_reason: str
    preempted_at: list[int] | None

    @classmethod
    def partial(cls, key: int, preempted_at: list[int] | None = None) -> Self:
        """Keeps every token that was recorded."""
        return cls(key, 2**31 - 1, PARTIAL, preempted_at)


@dataclass(frozen=True)
class Steps:
    starts: list[tuple[Any, ...]]  # as STARTS
    prompts: list[bytes]  # int32, one for each start; a group's rollouts share one object
    ends: list[End]
    # [runs, 3]: the key, the weight version and the number of some consecutive tokens
    runs: Array = field(default_factory=lambda: np.empty((0, 3), np.int32))
    # By column of a rollout: [tokens], or [tokens, width] for top-k.
    tokens: dict[str, Array] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """Prompt and generated tokens."""
        return len(self.tokens.get("token_ids", ())) + sum(map(len, self.prompts)) // 4

    def encode(self, stored: int) -> bytes:
        """`stored` counts the rollouts that were in segments when this journal began."""
        # Only a recorder writes journals, and every vLLM brings msgspec. A reader's environment may lack it.
        import msgspec

        starts = self.starts[:]
        for row, start in enumerate(starts):
            if (reward := start[_REWARD]) is not None:
                # msgspec would turn NaN and infinity into null.
                starts[row] = (*start[:_REWARD], msgspec.Raw(json.dumps(reward)), *start[_REWARD + 1 :])
        prompts = [None if prompt == last else prompt for last, prompt in pairwise([None, *self.prompts])]
        header = {
            "stored": stored,
            "starts": starts,
            "ends": self.ends,
            "prompts": [None if prompt is None else len(prompt) // 4 for prompt in prompts],
            "runs": len(self.runs),
            "tokens": {name: array.shape for name, array in self.tokens.items()},
        }
        arrays = (array.data for array in [self.runs, *self.tokens.values()])
        return b"".join([msgspec.json.encode(header), b"\n", *filter(None, prompts), *arrays])

    @classmethod
    def decode(cls, frame: bytes) -> tuple[Self, int]:
        """The steps and `stored`."""
        offset = frame.index(b"\n") + 1
        header = json.loads(frame[:offset])

        def read(dtype: np.dtype[Any], *shape: int) -> Array:
            nonlocal offset
            array = np.frombuffer(frame, dtype, math.prod(shape), offset).reshape(shape)
            offset += array.nbytes
            return array

        prompts: list[bytes] = []
        for length in header["prompts"]:
            prompts.append(prompts[-1] if length is None else read(DTYPES["token_ids"], length).tobytes())
        runs = read(DTYPES["token_ids"], header["runs"], 3)
        # A column of a later release has four bytes a value too.
        arrays = {name: read(DTYPES.get(name, runs.dtype), *shape) for name, shape in header["tokens"].items()}
        tokens = {name: array for name, array in arrays.items() if name in DTYPES}
        if (runs[:, 2] < 0).any() or any(len(array) != runs[:, 2].sum() for array in tokens.values()):
            raise ValueError("the runs do not add up to the tokens")
        ends = [End(*end) for end in header["ends"]]
        return cls(list(map(tuple, header["starts"])), prompts, ends, runs, tokens), int(header["stored"])


def runs_of(keys: Array, versions: Array | int) -> Array:
    """From each token's key, and its weight version or the one that all share."""
    begins = np.ones(len(keys) + 1, bool)
    np.not_equal(keys[1:], keys[:-1], out=begins[1:-1])
    if not isinstance(versions, int):
        begins[1:-1] |= versions[1:] != versions[:-1]
    edges = begins.nonzero()[0]
    firsts = edges[:-1]
    runs = np.empty((len(firsts), 3), np.int32)
    runs[:, 0], runs[:, 2] = keys[firsts], edges[1:] - firsts
    runs[:, 1] = versions if isinstance(versions, int) else versions[firsts]
    return runs
