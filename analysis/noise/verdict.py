"""The verdict. Healthy pairs have a flagged rollout now and then, so it asks whether chance explains those seen."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from rolltape.analysis.noise import parameters
from rolltape.analysis.noise.divergence import spike_limits
from rolltape.analysis.noise.evidence import evidence
from rolltape.analysis.noise.groupings import ObservedSpans, ObservedTokens
from rolltape.analysis.noise.groups import GroupTests
from rolltape.analysis.noise.model import Noise, prior
from rolltape.analysis.noise.onsets import Onsets, shared_onset
from rolltape.analysis.pairing.ragged import Columns
from rolltape.analysis.summary import SIDES, Finding, Sensitivity, Verdict
from rolltape.traces.columns import Array
from rolltape.traces.reader import Trace
from rolltape.traces.text import counted

# In order of importance.
_MESSAGES = {
    "prompt-differs": "The prompts differ in {rollouts}.",
    "tokens-differ": (
        "The token ids differ in {rollouts}, compared up to there. If the candidate chose its own tokens, pass --free."
    ),
    "length-differs": "One side ends before the other in {rollouts}.",
    "non-finite": "NaN, a positive logprob, or -inf away from the edge of the kept set: {tokens} in {rollouts}.",
    "top-k": "The top-k lists differ in {rollouts} whose sampled tokens agree.",
    "fork-shifted": "The distributions differ where the texts fork, in {rollouts}.",
    "fork": "The texts fork with no sign that the distributions differ, in {rollouts}: chance or a near tie.",
    "baseline-only": "Only the baseline has {rollouts} ({tokens}), not compared.",
    "candidate-only": "Only the candidate has {rollouts} ({tokens}), not compared.",
    "cut-off": "One side was interrupted in {rollouts}, compared as far as both go.",
    "edge-flip": "Just outside one side's top-p, top-k or min-p set, and so -inf: {tokens} in {rollouts}.",
    "edge-shift": (
        "Above the floor, but within what a token crossing the edge of the kept set gives: {tokens} in {rollouts}."
    ),
    "both-infinite": "Both sides give -inf: {tokens} in {rollouts}.",
    "unknown-logprobs": "The logprob is unknown on a side: {tokens} in {rollouts}, not compared.",
}
# No amount of rounding gives these.
_CERTAIN = ("prompt-differs", "tokens-differ", "length-differs", "non-finite")
_EDGE_RATES = {"edge-flip": parameters.EDGE_FLIP_RATE, "edge-shift": parameters.EDGE_SHIFT_RATE}
NOT_COMPARED = ("baseline-only", "candidate-only", "cut-off", "unknown-logprobs")

# Spikes and runs, of the sampled tokens and of the lists; the two kinds of edge finding are rarely in one pair.
_CHANCE = parameters.FALSE_ALARMS / 2 / 4


@dataclass(frozen=True)
class Occurrence:
    """How often a finding was seen, and one place to look."""

    rollouts: int
    tokens: int
    rollout: str
    position: int | None


@dataclass(frozen=True)
class ObservedRollouts(Columns):
    tokens: Array
    level: Array  # its noise over the model's
    scale: Array  # the floor of an unlikely token
    truncates: Array
    # Severities.
    spike: Array
    run: Array
    list_spike: Array
    list_run: Array


@dataclass(frozen=True)
class Observations:
    """All that the verdict is decided on."""

    traces: tuple[Trace, Trace]
    table: pa.Table  # of rollouts
    rollouts: ObservedRollouts
    spans: ObservedSpans
    tokens: ObservedTokens
    onsets: Onsets
    occurrences: dict[str, Occurrence]
    compared: int  # tokens


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    reasons: list[str]
    findings: list[Finding]
    coverage: float
    sensitivity: Sensitivity | None


# Masks such as the lowest float give deltas that overflow. They are spikes in any case.
@np.errstate(over="ignore", invalid="ignore")
def decide(seen: Observations, noise: Noise) -> Decision:
    rollouts = seen.rollouts
    groups = GroupTests(seen.spans, seen.tokens, noise, seen.traces) if len(seen.tokens.tokens) else None
    chance = _Chance(seen, noise, groups.level if groups else 1)

    flagged = np.maximum(rollouts.spike, rollouts.run) >= 1
    too_many = chance.is_exceeded(rollouts.spike, rollouts.run)
    findings = evidence(seen.traces, seen.spans, seen.table)
    if groups:
        findings += groups.findings() or filter(None, [shared_onset(seen.onsets, seen.tokens, groups.usual)])
    for finding in findings_of(seen):
        if finding.code in _EDGE_RATES and _too_frequent(finding, rollouts):
            finding = replace(finding, diverges=True, message=f"{finding.message} That is more than rounding gives.")
        elif finding.code == "fork-shifted":
            finding = replace(finding, diverges=too_many)
        elif finding.code == "top-k":
            finding = replace(finding, diverges=chance.is_exceeded(rollouts.list_spike, rollouts.list_run))
        findings.append(finding)

    share = f"{flagged.sum():,} of {counted(len(flagged), 'rollout')} left the noise floor"
    reasons = [f"{share}."] * too_many + [finding.message for finding in findings if finding.diverges]
    coverage = _coverage(seen)
    if reasons:
        return Decision("diverged", reasons, findings, coverage, None)

    differs = seen.spans.size.any()
    if not differs and all(finding.code == "both-infinite" for finding in findings):
        return Decision("identical", ["Every token and logprob is equal."], findings, coverage, None)

    if coverage < parameters.LEAST_COMPARED or not groups:
        reason = (
            f"Only {min(100 * coverage, 49):.2g}% of the pair was compared, and no selection accounts for the rest. "
            "Complete both traces, or select rollouts when you replay."
        )
        return Decision("inconclusive", [reason], findings, coverage, None)

    reason = "Rounding explains every delta." if differs else "Every compared logprob is equal."
    if flagged.any():
        reason = f"{share}, no more often or further than rounding explains."
    sensitivity = Sensitivity(
        bias=groups.smallest_bias(),
        temperature=groups.smallest_temperature_error(),
        noise=groups.smallest_noise(),
        token=chance.smallest_spike(),
    )
    return Decision("parity", [reason], findings, coverage, sensitivity)


def findings_of(seen: Observations) -> list[Finding]:
    """Nothing that a comparison leaves out of the metrics goes unreported."""
    findings = []
    for code, template in _MESSAGES.items():
        if found := seen.occurrences.get(code):
            message = template.format(
                rollouts=counted(found.rollouts, "rollout"), tokens=counted(found.tokens, "token")
            )
            if code in _selected_away(seen.traces):
                message += " The other side is meant to hold only a subset."
            place = found.rollout, found.position
            findings.append(Finding(code, code in _CERTAIN, found.rollouts, found.tokens, message, *place))
    return findings


def _selected_away(traces: tuple[Trace, Trace]) -> dict[str, Trace]:
    """The one-sided findings that a replay of a subset, or a trainer's log, accounts for; each with that trace."""
    return {
        f"{side}-only": other for side, other in zip(SIDES, traces[::-1], strict=True) if other.replay.get("subset")
    }


def _coverage(seen: Observations) -> float:
    """The share of tokens that were compared, of those that were meant to be."""
    selected_away, missed = _selected_away(seen.traces), 0.0
    for code in filter(seen.occurrences.__contains__, NOT_COMPARED):
        found = seen.occurrences[code]
        lost = found.rollouts
        if subset := selected_away.get(code):
            # Those that it selected or logged, and then could not replay or pair.
            lost = max(subset.replay.get("selected", 0) - subset.rollout_count, sum(subset.dropped.values()))
        missed += found.tokens * min(lost / found.rollouts, 1)

    # That both sides rule a token out shows next to nothing.
    agreed = seen.occurrences["both-infinite"].tokens if "both-infinite" in seen.occurrences else 0

    # What follows a fork cannot be compared.
    forked = seen.table.select(["baseline_tokens", "token_mismatch"]).drop_null()
    covered = (
        seen.compared - agreed + int((forked["baseline_tokens"].to_numpy() - forked["token_mismatch"].to_numpy()).sum())
    )
    return covered / max(covered + agreed + missed, 1)


class _Chance:
    """How many rollouts rounding takes to each severity, in a pair as large and as noisy as this one."""

    def __init__(self, seen: Observations, noise: Noise, level: float) -> None:
        self._rollouts, self._noise = seen.rollouts, noise
        # A model may be noisier than its prior or its measurement, up to the slack.
        self._level = float(np.clip(level, 1, noise.slack))

        tokens = seen.tokens
        heights = np.sort(tokens.height[tokens.height > 0])[::-1]
        self._differing = (len(heights) + 1) * seen.rollouts.tokens.sum(dtype=float) / max(len(tokens.size), 1)
        self._anchor, self._power = self._tail_of(heights)

        # In a finer dtype a mixture picks another expert more rarely, but the delta is then as large as in bfloat16.
        coarse = prior()["experts"]["bfloat16"]
        self._finer = noise.body * noise.tail / (coarse.body * coarse.tail)
        self._flips = (noise.architecture == "experts" and self._finer < 1) * min(level, noise.slack) * self._finer

    def _tail_of(self, heights: Array) -> tuple[float, float]:
        """The height above which the tallest share of the tokens lies, and Hill's estimate of the power there."""
        usual = (parameters.ABOVE_FLOOR / parameters.TAIL_SHARE) ** (1 / parameters.SPIKE_POWER)
        count = int(len(heights) * parameters.TAIL_SHARE)
        if count < parameters.POWER_TOKENS / 2:
            return usual * self._level, parameters.SPIKE_POWER

        excess = np.log(heights[:count] / heights[count]).sum() + parameters.POWER_TOKENS / parameters.SPIKE_POWER
        power = np.clip((count + parameters.POWER_TOKENS) / excess, *parameters.POWER_BOUNDS)
        # A fault must not make room for itself.
        return min(float(heights[count]), usual * self._noise.slack), float(power)

    def is_exceeded(self, spikes: Array, runs: Array) -> bool:
        """Tests the worst rollout, the worst two, and so on: one grave fault counts as much as many slight ones."""
        heights = np.sort((spikes * spike_limits(self._rollouts.tokens))[spikes >= 1])[::-1].astype(float)
        worst_runs = np.sort(runs[runs >= 1])[::-1].astype(float)
        expected = [self._spikes_above(heights), self._runs_above(worst_runs)]
        return any(_improbable(np.arange(1, len(counts) + 1), counts).any() for counts in expected)

    def smallest_spike(self) -> float:
        """In nats, for one unlikely token."""
        heights = np.geomspace(spike_limits(self._rollouts.tokens).max(), 1e6, 500)
        seen = _improbable(np.ones(len(heights)), self._spikes_above(heights))
        return float(heights[seen.argmax()] * np.median(self._rollouts.scale))

    def _spikes_above(self, heights: Array) -> Array:
        rate = parameters.TAIL_SHARE * (heights / self._anchor) ** -self._power
        if self._noise.has_spikes:
            rate = np.maximum(rate, parameters.ABOVE_FLOOR * heights ** -parameters.POWER_BOUNDS[0])
        expected = parameters.TAIL_SLACK * self._differing * rate + self._flips_above(heights)

        nats = heights * self._noise.body * self._noise.tail
        return np.where((nats < parameters.GROSS_NATS) | self._noise.has_spikes, expected, 0)

    def _runs_above(self, severities: Array) -> Array:
        rollouts = self._rollouts
        # Where the other rollouts are far quieter than the model allows, they are no excuse for a loud one.
        others = rollouts.level[(np.maximum(rollouts.spike, rollouts.run) < 1) & (rollouts.tokens > 0)]
        exposure = (np.minimum(2 * others, 1) ** 2).mean() if len(others) else 1
        rate = parameters.WINDOW_RATE * np.maximum(severities / self._level, 1) ** -parameters.WINDOW_POWER
        expected: Array = exposure * len(rollouts.tokens) * rate + self._flips_above(severities)
        return expected

    def _flips_above(self, heights: Array) -> Array:
        share = np.minimum(parameters.ABOVE_FLOOR * (heights * self._finer) ** -parameters.POWER_BOUNDS[0], 1)
        expected: Array = self._flips * self._rollouts.tokens.sum(dtype=float) * share
        return expected


def _too_frequent(finding: Finding, rollouts: ObservedRollouts) -> bool:
    exposure = (rollouts.truncates * np.minimum(rollouts.scale, 1) * rollouts.tokens).sum(dtype=float)
    # One proves nothing, however fine the floor.
    return bool(_improbable(np.array(finding.tokens - 1), np.array(_EDGE_RATES[finding.code] * exposure)))


@np.errstate(divide="ignore", invalid="ignore")
def _improbable(count: Array, expected: Array) -> Array:
    """Whether a Poisson count this high is too unlikely, by Stirling's form of its tail."""
    log_chance = count * (1 + np.log(expected / count)) - expected - np.log(2 * np.pi * count) / 2
    improbable: Array = (count > expected) & (log_chance - np.log1p(-expected / (count + 1)) < np.log(_CHANCE))
    return improbable
