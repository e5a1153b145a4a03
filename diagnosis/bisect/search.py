"""The two searches of a bisection. Each test starts an engine, so they ask as little as they can."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

# True at parity, False when diverged, None where the engine cannot run or too little is compared.
Outcome = bool | None
Item = TypeVar("Item")


def smallest_fix(suspects: list[str], test: Callable[[list[str]], Outcome]) -> list[str] | None:
    """Suspects that restore parity, none of which can be left out; None if all together do not.

    The likeliest come first, and are preferred.
    """
    if not suspects:
        return None
    if test(suspects[:1]):
        return suspects[:1]

    if test(suspects) is None:
        # The engine rejects at least one of them.
        for suspect in suspects:
            if test([suspect]):
                return [suspect]
        suspects = [suspect for suspect in suspects if test([suspect]) is not None]

    return _needed([], suspects, test) if suspects and test(suspects) else None


def _needed(given: list[str], suspects: list[str], test: Callable[[list[str]], Outcome]) -> list[str]:
    """QuickXplain: `given` alone diverges, and with all of `suspects` it does not."""
    if len(suspects) == 1:
        return suspects

    first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
    later = [] if test(given + first) else _needed(given + first, second, test)
    earlier = [] if later and test(given + later) else _needed(given + later, first, test)
    return earlier + later


def first_bad(releases: Sequence[Item], test: Callable[[Item], Outcome]) -> list[Item]:
    """The last good release, any that cannot run, and the first bad one. The first given is good, the last bad."""
    good, bad = 0, len(releases) - 1
    broken: set[int] = set()
    while True:
        # Releases that cannot run come in rows, so the next try is in the widest gap between those tried.
        tried = [good, *sorted(number for number in broken if good < number < bad), bad]
        low, high = max(pairwise(tried), key=lambda gap: gap[1] - gap[0])
        if high - low < 2:
            return list(releases[good : bad + 1])

        middle = (low + high + 1) // 2
        outcome = test(releases[middle])
        if outcome is None:
            broken.add(middle)
        else:
            good, bad = (middle, bad) if outcome else (good, middle)
