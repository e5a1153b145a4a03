"""What a file in `causes` provides, and how those files are found."""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

from rolltape.diagnosis import causes
from rolltape.diagnosis.case import CAP, Case, Scores
from rolltape.diagnosis.result import Blame, Layer


@dataclass(frozen=True)
class Explanation:
    """What a check returns when its cause fits."""

    side: Blame
    evidence: str
    fix: str
    rest: Case  # the case with this cause subtracted
    figures: dict[str, float] = field(default_factory=dict)
    # False when the traces only suggest it; the reference is then asked, if it can be.
    certain: bool = False
    # For a fault in the ids, which no delta shows: its mismatch in nats, and where to look.
    extra: float = 0
    rollout: str | None = None
    position: int | None = None


# The name under which the manual first published it.
Finding = Explanation


def explain_ids(rest: Case, side: Blame, evidence: str, fix: str, rows: list[int], position: int) -> Explanation:
    """For rollouts whose ids differ; `position` is where the first of them does."""
    nats = CAP * rest.weights[rows].sum()
    first = rest.baseline.rollouts[rows[0]]
    return Explanation(side, evidence, fix, rest, {"rollouts": len(rows)}, True, nats, first.id, position)


@dataclass(frozen=True)
class Hypothesis:
    """A way in which one side may differ from what its trace declares. `reference/rescore.py` knows the settings."""

    setting: str
    value: Any
    claim: str  # completes "the candidate ..."
    fix: str
    fitted: bool = False  # one value of many tried, so it must earn its place
    code: str = ""  # of the check that offered it; the fit fills it in


@dataclass(frozen=True)
class Context:
    """What hypotheses about one side can draw on."""

    case: Case
    side: Scores
    settings: dict[str, Any]  # the hypotheses accepted so far
    config: dict[str, Any]  # the model's config.json, as the reference loaded it
    generation_config: dict[str, Any]
    checkpoints: dict[int, str]  # by weight version


@dataclass(frozen=True)
class Check:
    code: str
    layer: Layer | None
    order: int  # lowest first: meaning, inference path, objective; what fits almost anything comes last
    find: Callable[[Case], Explanation | None]
    hypotheses: Callable[[Context], Iterable[Hypothesis]] | None = None
    # True for faults that leave tokens unfit to be scored by the reference.
    structural: bool = False
    # True for a test that rests on comparing groups of rollouts.
    by_subgroups: bool = False
    # Says why this test could not be run in full, if so.
    lacks: Callable[[Case], str | None] | None = None
    # The comparison's groupings, such as "cached", in which this cause can show while it is still faint.
    groupings: tuple[str, ...] = ()


@cache
def all_checks() -> list[Check]:
    names = [module.name for module in pkgutil.iter_modules(causes.__path__)]
    checks = [import_module(f"{causes.__name__}.{name}").CHECK for name in names]
    return sorted(checks, key=lambda check: check.order)
