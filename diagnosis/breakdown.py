"""Splits the mismatch among its causes: explain one, subtract it, and look again."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.diagnosis.check import Check, Explanation
from rolltape.diagnosis.result import Cause
from rolltape.traces.columns import Array

# Less than this share of the mismatch, found without proof, is more likely what a subtraction left behind.
_LEAST_SHARE = 0.03


@dataclass(frozen=True)
class Explained:
    check: Check
    cause: Cause  # with `share` still in nats
    certain: bool
    closed: Array  # [tokens]; those that it explained whole


@dataclass
class Breakdown:
    case: Case  # what is left
    found: list[Explained] = field(default_factory=list)

    @property
    def certain(self) -> bool:
        return all(part.certain for part in self._kept())

    def copy(self) -> "Breakdown":
        return replace(self, found=list(self.found))

    def run(self, checks: Iterable[Check]) -> None:
        """Starts again from the first check after each cause, since one cause can hide an earlier one."""
        done = {part.check.code for part in self.found}
        waiting = [check for check in checks if check.code not in done]

        for check in waiting:
            if explanation := check.find(self.case):
                self.add(check, explanation)
                self.run(waiting)
                return

    def add(self, check: Check, explanation: Explanation) -> None:
        case, rest = self.case, explanation.rest
        removed = np.abs(case.mismatch - rest.mismatch)

        rollout, position = explanation.rollout, explanation.position
        if rollout is None and removed.any():
            # The token that this cause moved furthest, among those that differ.
            token = np.argmax(np.minimum(removed, np.abs(case.mismatch)))
            rollout = case.baseline.rollouts[case.rows[token]].id
            position = int(case.positions[token])

        cause = Cause(
            code=check.code,
            layer=check.layer,
            side=explanation.side,
            share=_total(case, removed) + explanation.extra,
            evidence=explanation.evidence,
            fix=explanation.fix,
            rollout=rollout,
            position=position,
            figures={name: float(value) for name, value in explanation.figures.items()},
        )
        self.found.append(Explained(check, cause, explanation.certain, case.open & ~rest.open))
        self.case = rest.with_proofs_only()

    def adopt_subgroups(self, other: "Breakdown") -> None:
        """Takes over what was proved by comparing subgroups, which a smaller sample might lack."""
        for part in other.found:
            if part.check.by_subgroups and part.certain:
                self.found.append(part)
                self.case = self.case.without(part.closed).with_proofs_only()

    def narrow(self, case: Case) -> None:
        """Goes on with a part of the sample, which then stands for the whole."""
        whole = _total(self.case, self.case.mismatch)
        part = _total(case, case.mismatch)
        self.case = replace(case, weights=case.weights * (whole / part if part else 1))

    def causes(self) -> list[Cause]:
        kept = sorted((part.cause for part in self._kept()), key=lambda cause: -cause.share)
        total = sum(cause.share for cause in kept)
        return [replace(cause, share=cause.share / total if total else 1 / len(kept)) for cause in kept]

    def _kept(self) -> list[Explained]:
        least = _LEAST_SHARE * sum(part.cause.share for part in self.found)
        return [part for part in self.found if part.certain or part.cause.share >= least]


def _total(case: Case, nats: Array) -> float:
    """Over all the rollouts that the sample stands for."""
    return float(np.abs(nats) @ case.by_token(case.weights))
