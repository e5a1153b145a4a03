"""Cuts rollouts into the pieces that one checkpoint scores, and batches those that share a prefix."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rolltape.replayer.reference.tree import common_prefix, sort_key
from rolltape.traces.columns import Array
from rolltape.traces.rollout import Rollout

# Rollouts are stored as they finish, so the members of a group are looked for this many tokens apart.
SORTED_TOKENS = 8_000_000


@dataclass(frozen=True)
class Piece:
    """Generated tokens from `start` to `end`, all sampled under one weight version."""

    rollout: Rollout
    version: int
    start: int
    end: int

    @property
    def span(self) -> tuple[Array, int]:
        prompt = self.rollout.prompt_token_ids
        return np.concatenate([prompt, self.rollout.token_ids[: self.end]]), len(prompt) + self.start

    @property
    def size(self) -> int:
        return len(self.rollout.prompt_token_ids) + self.end


def pieces_of(rollout: Rollout) -> list[Piece]:
    return [Piece(rollout, version, start, end) for version, (start, end) in rollout.spans().items() if end > start]


def batches_of(pieces: Iterable[Piece], tokens: int) -> Iterator[list[Piece]]:
    """Batches of at least `tokens`, cut only between pieces that share little."""
    for run in _runs(pieces):
        batch, size = list[Piece](), 0
        for piece in sorted(run, key=lambda piece: sort_key(piece.rollout.prompt_token_ids)):
            if size >= tokens and not _share_most(batch[-1].rollout, piece.rollout):
                yield batch
                batch, size = [], 0
            batch.append(piece)
            size += piece.size
        yield batch


def _runs(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    run, size = list[Piece](), 0
    for piece in pieces:
        run.append(piece)
        size += piece.size
        if size >= SORTED_TOKENS:
            yield run
            run, size = [], 0
    if run:
        yield run


def _share_most(earlier: Rollout, later: Rollout) -> bool:
    """True in a group, and between the turns of a conversation; not for a mere system prompt."""
    return common_prefix(earlier.prompt_token_ids, later.prompt_token_ids) > 0.9 * len(earlier.prompt_token_ids)
