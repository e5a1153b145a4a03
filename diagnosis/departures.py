"""Turns what the reference says each side does into findings: a cause is a departure that the sides do not share."""

import re
from dataclasses import replace

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.check import Check, Finding, Hypothesis, all_checks
from rolltape.diagnosis.fitting import Account, Fit, settings_of
from rolltape.diagnosis.inquiry import Inquiry
from rolltape.diagnosis.witness import Witness
from rolltape.traces.columns import Array

# The error of a prediction from a sketch, in nats.
_TOLERANCE = 3e-3


class Departures:
    def __init__(self, witness: Witness) -> None:
        self._witness = witness
        self._accounts = {side.name: Fit(witness, side).account() for side in witness.case.sides}

    def fitted(self, name: str) -> list[float]:
        """The values that the sides were found to use for a setting, where not the declared one."""
        return [account[name][1].value for account in self._accounts.values() if name in account]

    def subtract(self, inquiry: Inquiry) -> None:
        """Only the witnessed tokens can be corrected, so the first finding narrows the inquiry to them."""
        witnessed = replace(self._witness.case, floor=np.maximum(self._witness.case.floor, _TOLERANCE))
        whole, count = inquiry.case, len(inquiry.found)
        inquiry.narrow(witnessed)
        for check in all_checks():
            if finding := self._find(inquiry.case, check):
                inquiry.add(check, finding)
        if len(inquiry.found) == count:
            inquiry.case = whole

    def opinion(self) -> Array:
        """What a sound engine reports, given the departures that both sides share."""
        return self._predict(self._witness.case.baseline, self._accounts["baseline"])

    def _find(self, case: Case, check: Check) -> Finding | None:
        rest, findings, accounts = case, [], {}
        for side in case.sides:
            if own := self._own(side, case.other(side), check):
                accounts[side.name] = {s: entry for s, entry in self._accounts[side.name].items() if s not in own}
                findings.append(self._undo(rest, side, list(own.values()), accounts[side.name]))
                rest = findings[-1].rest
        # Two fits of one shared value can differ slightly; then taking both away changes nothing.
        if not findings or (len(findings) == 2 and rest.mean() > 0.8 * case.mean()):
            return None
        self._accounts |= accounts
        if len(findings) == 1:
            return findings[0]
        one, other = findings
        fix = _joined([one.fix, other.fix])
        return Finding("both", f"{one.evidence} {other.evidence}", fix, rest, one.figures | other.figures, certain=True)

    def _own(self, side: Scores, other: Scores, check: Check) -> dict[str, Hypothesis]:
        """The hypotheses of this check that hold for `side` alone."""
        theirs = settings_of(self._accounts[other.name])
        return {
            setting: hypothesis
            for setting, (source, hypothesis) in self._accounts[side.name].items()
            if source is check and theirs.get(setting) != hypothesis.value
        }

    def _undo(self, case: Case, side: Scores, hypotheses: list[Hypothesis], remaining: Account) -> Finding:
        with_them, without_them = self._predict(side, self._accounts[side.name]), self._predict(side, remaining)
        change = np.nan_to_num(without_them - with_them)
        # The top-k lists are not corrected, so they no longer pair with the other side's.
        rest = case.estimated(side, side.logprobs + change, top_ids=np.full_like(side.top_ids, -1))
        if any(hypothesis.setting in ("top_k", "top_p", "min_p") for hypothesis in hypotheses):
            # Rounding moves tokens across the edge of the kept set: the mass jumps, or the token itself scores -inf.
            rest = replace(rest, floor=rest.floor + 0.5 * np.abs(change)).without(np.isneginf(side.logprobs))
        observed = getattr(self._witness.case, side.name).logprobs
        before, after = (np.abs(predicted - observed)[case.usable].mean() for predicted in (without_them, with_them))
        evidence = (
            f"The {side.name} {' and '.join(hypothesis.claim for hypothesis in hypotheses)}. Rescored that way, "
            f"the reference is {after:.3g} nats a token from it instead of {before:.3g}."
        )
        figures = {f"{side.name}_before": before, f"{side.name}_after": after}
        figures |= {h.setting: h.value for h in hypotheses if type(h.value) in (int, float)}
        fix = _joined([hypothesis.fix for hypothesis in hypotheses])
        return Finding(side.name, evidence, fix, rest, figures, certain=True)

    def _predict(self, side: Scores, account: Account) -> Array:
        return self._witness.spread(self._witness.predict(side, settings_of(account)))


def _joined(texts: list[str]) -> str:
    """Each sentence once."""
    return " ".join(dict.fromkeys(sentence for text in texts for sentence in re.split(r"(?<=\.) ", text)))
