"""The verdict. Healthy pairs have a flagged rollout now and then, so it asks whether chance explains those seen."""

from dataclasses import replace

import numpy as np

from rolltape.analysis.findings import counted
from rolltape.analysis.floor import HEALTHY_NOISE
from rolltape.analysis.summary import Finding, Verdict
from rolltape.traces.columns import Array

# Rounding gives a rollout a severity of s or more with a chance of at most _FLAG_RATE / s ** _TAIL.
_FLAG_RATE, _TAIL = 0.02, 6
# What has less than this chance is not chance.
_SIGNIFICANCE = 2e-3
# The share of tokens that may flip across the edge of the kept set, per nat of floor scale.
_FLIP_RATE = 0.08


def decide(
    severity: Array, tested: dict[str, Array], findings: list[Finding], largest: float
) -> tuple[Verdict, list[str], list[Finding]]:
    """The verdict, the reasons for it, and the findings with those marked that count towards it."""
    flagged = int((severity >= 1).sum())
    beyond_chance = _flagged_beyond_chance(severity, tested)
    findings = [_weighed(finding, tested, beyond_chance) for finding in findings]
    share = f"{flagged:,} of {counted(len(severity), 'rollout')}"
    reasons = [f"{share} left the noise floor."] if beyond_chance else []
    reasons += [finding.message for finding in findings if finding.diverges]
    if reasons:
        return "diverged", reasons, findings
    if flagged:
        return "parity", [f"{share} left the noise floor, no more often or further than rounding explains."], findings
    if largest or any(finding.code != "both-infinite" for finding in findings):
        return "parity", ["Rounding explains every delta." if largest else "Every compared logprob is equal."], findings
    return "identical", ["Every token and logprob is equal."], findings


def _flagged_beyond_chance(severity: Array, tested: dict[str, Array]) -> bool:
    flagged = severity >= 1
    # Where the other rollouts are far quieter than the floor allows, they are no excuse for a loud one.
    noise = tested["spread"] / np.maximum(tested["tokens"], 1)
    exposed = np.minimum(2 * noise[~flagged] / HEALTHY_NOISE, 1) ** 2
    rollouts = exposed.mean() * len(severity) if len(exposed) else len(severity)
    worst_first = np.sort(severity[flagged])[::-1].astype(np.float64)
    expected = rollouts * _FLAG_RATE / worst_first**_TAIL
    return bool(_improbable(np.arange(1, len(worst_first) + 1), expected).any())


def _weighed(finding: Finding, tested: dict[str, Array], beyond_chance: bool) -> Finding:
    if finding.code == "fork-shifted":
        return replace(finding, diverges=beyond_chance)
    if finding.code == "edge-flip":
        expected = _FLIP_RATE * (np.minimum(tested["scale"], 1) * (tested["tokens"] + tested["edge_flips"])).sum()
        # One flip proves nothing, however fine the floor.
        if _improbable(np.array(finding.tokens - 1), np.array(expected)):
            return replace(finding, diverges=True, message=f"{finding.message} That is more than rounding gives.")
    return finding


@np.errstate(divide="ignore", invalid="ignore")
def _improbable(count: Array, expected: Array) -> Array:
    """Whether a Poisson count this high is too unlikely, by Stirling's form of its tail."""
    log_chance = count * (1 + np.log(expected / count)) - expected - np.log(2 * np.pi * count) / 2
    improbable: Array = (count > expected) & (log_chance - np.log1p(-expected / (count + 1)) < np.log(_SIGNIFICANCE))
    return improbable
