"""Cuts rollouts into pieces, batches those that share a prefix, and lays a batch out as a tree that holds it once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rolltape.traces.columns import Array
from rolltape.traces.rollout import Rollout

# Rollouts are stored as they finish, so the members of a group are looked for this many tokens apart.
SORTED_TOKENS = 8_000_000

# Token ids, and the index of the first one to predict.
TokenSpan = tuple[Array, int]


@dataclass(frozen=True)
class Piece:
    """Generated tokens from `start` to `end`, all sampled under one weight version."""

    rollout: Rollout
    version: int
    start: int
    end: int

    @property
    def span(self) -> TokenSpan:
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


@dataclass(frozen=True)
class Tree:
    """Nodes are in depth-first order: node j is node i or one of its ancestors exactly when j <= i < ends[j]."""

    token_ids: Array  # [nodes]
    depths: Array  # [nodes]; the token's position in its sequences
    ends: Array  # [nodes]; where the node's descendants end
    paths: list[Array]  # for each sequence, the node of each of its tokens

    def shares(self) -> Array:
        """For each sequence, the share of its tokens that another has too."""
        is_shared = np.bincount(np.concatenate(self.paths)) > 1
        return np.array([is_shared[path].mean() for path in self.paths])

    def windows(self, size: int, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Ranges of at most `size` nodes, ended early where a branch begins: less is then attended to in vain."""
        while start + size < stop:
            depths = self.depths[start + (size + 1) // 2 : start + size + 1]
            early = int(depths[::-1].argmin())
            end = start + size - (early if early < len(depths) - 1 else 0)
            yield start, end
            start = end
        yield start, stop


def build_tree(sequences: Sequence[Array]) -> Tree:
    size = sum(map(len, sequences))
    token_ids, depths, ends = (np.empty(size, np.int64) for _ in range(3))
    path, count = np.empty(0, np.int64), 0
    paths = [path] * len(sequences)

    # In sorted order, each sequence shares the most with the one before it.
    for index in sorted(range(len(sequences)), key=lambda index: sort_key(sequences[index])):
        sequence = sequences[index]
        shared = common_prefix(token_ids[path], sequence)
        ends[path[shared:]] = count
        new = np.arange(count, count + len(sequence) - shared)
        token_ids[new], depths[new] = sequence[shared:], np.arange(shared, len(sequence))
        paths[index] = path = np.concatenate([path[:shared], new])
        count += len(new)

    ends[path] = count
    return Tree(token_ids[:count], depths[:count], ends[:count], paths)


def sort_key(token_ids: Array) -> bytes:
    return token_ids.astype(">u4").tobytes()


def common_prefix(one: Array, other: Array) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    return int(differing[0]) if len(differing) else length
