"""Explains one cause, subtracts it and looks again."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.diagnosis.check import Check, Finding
from rolltape.diagnosis.result import Cause
from rolltape.traces.columns import Array

# Less than this share of the mismatch, found without proof, is more likely what a subtraction left behind.
_LEAST_SHARE = 0.05


@dataclass
class Inquiry:
    case: Case  # what is left
    # Each cause so far. Until `causes` normalises it, `share` is in nats.
    found: list[Cause] = field(default_factory=list)
    certain: bool = True

    def copy(self) -> "Inquiry":
        return replace(self, found=list(self.found))

    def run(self, checks: Iterable[Check]) -> None:
        """Starts again from the first check after each finding, since one cause can hide an earlier one."""
        waiting = [check for check in checks if check.code not in {cause.code for cause in self.found}]
        while first := next(((check, found) for check in waiting if (found := check.find(self.case))), None):
            self.add(*first)
            waiting.remove(first[0])

    def add(self, check: Check, finding: Finding) -> None:
        case, self.case = self.case, finding.rest
        explained = np.abs(case.mismatch - finding.rest.mismatch)
        nats = float((explained * case.by_token(case.weights)).sum()) + finding.extra
        if not finding.certain and nats < _LEAST_SHARE * sum(cause.share for cause in self.found):
            return
        rollout, position = finding.example or _example(case, explained)
        figures = {name: float(value) for name, value in finding.figures.items()}
        self.found.append(
            Cause(
                check.code, check.layer, finding.side, nats, finding.evidence, finding.fix, rollout, position, figures
            )
        )
        self.certain &= finding.certain

    def narrow(self, case: Case) -> None:
        """Goes on with a part of the sample, which then stands for the whole."""
        whole, part = (float(np.abs(c.mismatch) @ c.by_token(c.weights)) for c in (self.case, case))
        self.case = replace(case, weights=case.weights * (whole / part if part else 1))

    def causes(self) -> list[Cause]:
        total = sum(cause.share for cause in self.found) or 1
        shares = [replace(cause, share=cause.share / total) for cause in self.found]
        return sorted(shares, key=lambda cause: -cause.share)


def _example(case: Case, explained: Array) -> tuple[str | None, int | None]:
    """The token that this cause moved furthest, among those that differ."""
    if not explained.any():
        return None, None
    index = np.argmax(np.minimum(explained, np.abs(case.mismatch)))
    return case.baseline.rollouts[case.rows[index]].id, int(case.positions[index])
