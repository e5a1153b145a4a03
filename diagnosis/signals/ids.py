"""What the token ids show: where the two sides' texts fork, and which tokens are repeats."""

from dataclasses import dataclass

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.replayer.backends.reference.batching import common_prefix
from rolltape.traces.columns import Array


@dataclass(frozen=True)
class Fork:
    row: int
    position: int
    is_gap: bool  # one side is the other with a stretch left out
    rejoins: bool  # what follows is mostly the same on both sides


def forks_of(case: Case) -> list[Fork]:
    """None in a free replay, where they are no fault."""
    if case.is_free:
        return []

    forks = []
    for row, compared in enumerate(np.bincount(case.rows, minlength=len(case.weights)).tolist()):
        short, long = sorted((side.rollouts[row].token_ids for side in case.sides), key=len)
        # The comparison stops where the ids differ.
        if compared < len(long):
            same_ending = common_prefix(short[::-1], long[::-1])
            is_gap = compared + same_ending >= len(short) < len(long)
            ours, theirs = _triples(short[compared:]), _triples(long[compared:])
            forks.append(Fork(row, compared, is_gap, len(ours & theirs) > 0.6 * len(ours)))
    return forks


def are_retokenised(forks: list[Fork]) -> bool:
    """Two free runs meet again now and then; text that was tokenised anew nearly always does."""
    return sum(fork.rejoins for fork in forks) > len(forks) / 2


def _triples(ids: Array) -> set[tuple[int, ...]]:
    return set(zip(ids.tolist(), ids[1:].tolist(), ids[2:].tolist(), strict=False))


@dataclass(frozen=True)
class Repeats:
    """What penalties act on. Both have the shape of the ids that were asked about."""

    generated: Array  # how many times the id was generated before
    seen: Array  # whether it was generated before, or is in the prompt


def repeats_of(case: Case, ids: Array, tokens: Array | slice = slice(None)) -> Repeats:
    """`ids` is [tokens] or [tokens, k]."""
    columns = np.column_stack([ids]).astype(np.int64)
    generated, in_prompt = np.zeros(columns.shape, np.int32), np.zeros(columns.shape, bool)
    rows, positions = case.rows[tokens], case.positions[tokens]

    for row in np.unique(rows):
        rollout = case.baseline.rollouts[row]
        asked = slice(*np.searchsorted(rows, [row, row + 1]))
        in_prompt[asked] = np.isin(columns[asked], rollout.prompt_token_ids)

        # Sorted by id and then position, an id's earlier occurrences lie between two keys.
        keys = np.sort(rollout.token_ids.astype(np.int64) << 32 | np.arange(len(rollout.token_ids)))
        first = columns[asked] << 32
        generated[asked] = np.searchsorted(keys, first | positions[asked, None]) - np.searchsorted(keys, first)

    seen = in_prompt | (generated > 0)
    return Repeats(generated.reshape(ids.shape), seen.reshape(ids.shape))
