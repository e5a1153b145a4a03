"""Explains one cause, subtracts it and looks again."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.diagnosis.check import Check, Finding
from rolltape.diagnosis.result import Cause
from rolltape.traces.columns import Array

# Less than this share of the mismatch, found without proof, is more likely what a subtraction left behind.
_LEAST_SHARE = 0.03


@dataclass(frozen=True)
class Step:
    check: Check
    cause: Cause  # with `share` still in nats
    certain: bool
    closed: Array  # [tokens]; those that it explained whole


@dataclass
class Inquiry:
    case: Case  # what is left
    found: list[Step] = field(default_factory=list)

    @property
    def certain(self) -> bool:
        return all(step.certain for step in self._kept())

    def copy(self) -> "Inquiry":
        return replace(self, found=list(self.found))

    def run(self, checks: Iterable[Check]) -> None:
        """Starts again from the first check after each finding, since one cause can hide an earlier one."""
        waiting = [check for check in checks if all(step.check is not check for step in self.found)]
        while first := next(((check, found) for check in waiting if (found := check.find(self.case))), None):
            self.add(*first)
            waiting.remove(first[0])
            if first[0].layer is None:
                return

    def add(self, check: Check, finding: Finding) -> None:
        case, self.case = self.case, finding.rest
        explained = np.abs(case.mismatch - finding.rest.mismatch)
        nats = float((explained * case.by_token(case.weights)).sum()) + finding.extra
        rollout, position = finding.example or _example(case, explained)
        figures = {name: float(value) for name, value in finding.figures.items()}
        words = finding.evidence, finding.fix
        cause = Cause(check.code, check.layer, finding.side, nats, *words, rollout, position, figures)
        self.found.append(Step(check, cause, finding.certain, case.open & ~finding.rest.open))

    def adopt_subgroups(self, other: "Inquiry") -> None:
        """Takes over what another inquiry proved by comparing subgroups, which a smaller sample might lack."""
        for step in other.found:
            if step.check.by_subgroups and step.certain:
                self.found.append(step)
                self.case = self.case.without(step.closed)

    def narrow(self, case: Case) -> None:
        """Goes on with a part of the sample, which then stands for the whole."""
        whole, part = (float(np.abs(c.mismatch) @ c.by_token(c.weights)) for c in (self.case, case))
        self.case = replace(case, weights=case.weights * (whole / part if part else 1))

    def causes(self) -> list[Cause]:
        kept = sorted((step.cause for step in self._kept()), key=lambda cause: -cause.share)
        total = sum(cause.share for cause in kept)
        return [replace(cause, share=cause.share / total if total else 1 / len(kept)) for cause in kept]

    def _kept(self) -> list[Step]:
        least = _LEAST_SHARE * sum(step.cause.share for step in self.found)
        return [step for step in self.found if step.certain or step.cause.share >= least]


def _example(case: Case, explained: Array) -> tuple[str | None, int | None]:
    """The token that this cause moved furthest, among those that differ."""
    if not explained.any():
        return None, None
    index = np.argmax(np.minimum(explained, np.abs(case.mismatch)))
    return case.baseline.rollouts[case.rows[index]].id, int(case.positions[index])
