"""The verdict. Healthy pairs have a flagged rollout now and then, so it asks whether chance explains those seen."""

from dataclasses import replace

import numpy as np

from rolltape.analysis.divergence import SHIFT_RATE
from rolltape.analysis.noise.model import HEALTHY_NOISE
from rolltape.analysis.summary import Finding, Verdict
from rolltape.traces.columns import Array
from rolltape.traces.text import counted

# Rounding is allowed to give a rollout a severity of s or more with a chance of rate / s ** tail. That is well above
# what was measured, and most of all for single tokens, whose errors a model now and then amplifies.
_SUSTAINED_RATE, _SUSTAINED_TAIL = 0.01, 8
_ISOLATED_RATE, _ISOLATED_TAIL = 2e-5, 5  # per token
_ISOLATED_BOUNDS = (0.002, 0.03)  # per rollout
# What has less than this chance is not chance.
_SIGNIFICANCE = 2e-3
# The share of tokens that may have each finding, per nat of floor scale.
_EDGE_RATES = {"edge-flip": 0.1, "edge-shift": SHIFT_RATE}


def decide(
    tested: dict[str, Array], findings: list[Finding], largest: float
) -> tuple[Verdict, list[str], list[Finding]]:
    """The verdict, the reasons for it, and the findings with those marked that count towards it."""
    flagged = np.maximum(tested["isolated"], tested["sustained"]) >= 1
    beyond_chance = _beyond_chance(tested, flagged)
    findings = [_weighed(finding, tested, beyond_chance) for finding in findings]
    share = f"{flagged.sum():,} of {counted(len(flagged), 'rollout')}"
    reasons = [f"{share} left the noise floor."] if beyond_chance else []
    reasons += [finding.message for finding in findings if finding.diverges]
    if reasons:
        return "diverged", reasons, findings
    if flagged.any():
        return "parity", [f"{share} left the noise floor, no more often or further than rounding explains."], findings
    if largest or any(finding.code != "both-infinite" for finding in findings):
        return "parity", ["Rounding explains every delta." if largest else "Every compared logprob is equal."], findings
    return "identical", ["Every token and logprob is equal."], findings


def _beyond_chance(tested: dict[str, Array], flagged: Array) -> bool:
    # Where the other rollouts are far quieter than the floor allows, they are no excuse for a loud one.
    others = ~flagged & (tested["tokens"] > 0)
    noise = tested["spread"][others] / tested["tokens"][others]
    exposure = (np.minimum(2 * noise / HEALTHY_NOISE, 1) ** 2).mean() if len(noise) else 1
    isolated = np.clip(_ISOLATED_RATE * tested["tokens"], *_ISOLATED_BOUNDS).sum()
    return _too_many(tested["isolated"], exposure * isolated, _ISOLATED_TAIL) or _too_many(
        tested["sustained"], exposure * _SUSTAINED_RATE * len(flagged), _SUSTAINED_TAIL
    )


def _too_many(severity: Array, expected: float, tail: int) -> bool:
    """Tests the worst rollout, the worst two, and so on: one grave fault counts as much as many slight ones."""
    worst_first = np.sort(severity[severity >= 1])[::-1].astype(np.float64)
    return bool(_improbable(np.arange(1, len(worst_first) + 1), expected / worst_first**tail).any())


def _weighed(finding: Finding, tested: dict[str, Array], beyond_chance: bool) -> Finding:
    if finding.code == "fork-shifted":
        return replace(finding, diverges=beyond_chance)
    if finding.code in _EDGE_RATES:
        expected = _EDGE_RATES[finding.code] * tested["edge_exposure"].sum()
        # One proves nothing, however fine the floor.
        if _improbable(np.array(finding.tokens - 1), np.array(expected)):
            return replace(finding, diverges=True, message=f"{finding.message} That is more than rounding gives.")
    return finding


@np.errstate(divide="ignore", invalid="ignore")
def _improbable(count: Array, expected: Array) -> Array:
    """Whether a Poisson count this high is too unlikely, by Stirling's form of its tail."""
    log_chance = count * (1 + np.log(expected / count)) - expected - np.log(2 * np.pi * count) / 2
    improbable: Array = (count > expected) & (log_chance - np.log1p(-expected / (count + 1)) < np.log(_SIGNIFICANCE))
    return improbable
