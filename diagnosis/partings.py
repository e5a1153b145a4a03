"""Rollouts whose generated ids differ between the two sides."""

from dataclasses import dataclass

from rolltape.diagnosis.case import Case
from rolltape.replayer.backends.reference.batching import common_prefix
from rolltape.traces.columns import Array


@dataclass(frozen=True)
class Parting:
    row: int
    position: int
    is_gap: bool  # one side is the other with a stretch left out
    rejoins: bool  # what follows is mostly the same on both sides


def partings(case: Case) -> list[Parting]:
    """None in a free replay, where they are no fault."""
    found = []
    for row, pair in enumerate(zip(case.baseline.rollouts, case.candidate.rollouts, strict=True)):
        short, long = sorted((rollout.token_ids for rollout in pair), key=len)
        position = common_prefix(short, long)
        if position < len(long) and not case.is_free:
            is_gap = len(short) < len(long) and position + common_prefix(short[::-1], long[::-1]) >= len(short)
            ours, theirs = _triples(short[position:]), _triples(long[position:])
            found.append(Parting(row, position, is_gap, len(ours & theirs) > 0.6 * len(ours)))
    return found


def are_retokenised(replaced: list[Parting]) -> bool:
    """Two free runs meet again now and then; text that was tokenised anew nearly always does."""
    return sum(parting.rejoins for parting in replaced) > len(replaced) / 2


def _triples(ids: Array) -> set[tuple[int, int, int]]:
    return set(zip(ids.tolist(), ids[1:].tolist(), ids[2:].tolist(), strict=False))
