"""The sample under study: its tokens as flat arrays, and how much of their mismatch is still open."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from rolltape.analysis.noise.model import Noise
from rolltape.analysis.noise.parameters import TOKEN_DEVIATION
from rolltape.analysis.summary import Finding, SideName
from rolltape.diagnosis.result import Blame
from rolltape.replayer.backends.sampling import NEUTRAL, temperature_of
from rolltape.traces.columns import Array
from rolltape.traces.engine import Engine, Event
from rolltape.traces.rollout import Rollout

# No one token counts for more than this, in nats; a NaN or a differing id counts for this much.
CAP = 5.0
# Rounding can lift a logprob this far above 0.
POSITIVE = 1e-3
_PROOFS = ("weights-differ", "stale-cache", "crash")
# The share of tokens that may be divergent among those that agree.
_AGREEING_OUTLIERS = 0.01


@dataclass(frozen=True)
class Scores:
    """One trace's side of the sample."""

    name: SideName
    engine: Engine
    events: list[Event]
    rollouts: list[Rollout]
    logprobs: Array  # [tokens]
    top_ids: Array  # [tokens, k]; -1 where there is none
    top_logprobs: Array  # [tokens, k]
    versions: Array  # [tokens]; -1 where unknown

    @cached_property
    def valid(self) -> Array:
        return np.asarray(np.isfinite(self.logprobs) & (self.logprobs <= POSITIVE))


@dataclass(frozen=True)
class Case:
    baseline: Scores
    candidate: Scores
    is_free: bool  # whether the candidate is known to have chosen its own tokens
    settings: dict[str, tuple[Any, Any]]  # those that differ, as (baseline, candidate)
    noise: Noise
    findings: list[Finding]  # why the comparison diverged, less what a subtraction has outdated
    weights: Array  # [rollouts]; how many rollouts of the traces each one stands for
    fork_severities: Array  # [rollouts]; 1 or more where the distributions differ at a fork
    rows: Array  # [tokens]; index into `rollouts`
    positions: Array  # [tokens]
    token_ids: Array  # [tokens]
    floor: Array  # [tokens]; it rises where a subtraction is only an estimate
    marked: Array  # [tokens]; divergent in the comparison
    expected: Array  # [tokens]; the mean |delta| that rounding gives
    open: Array  # [tokens]; False once a cause has explained the token whole
    reference: Array | None = None  # [tokens]; what a sound engine reports, or NaN

    # Finding one's way in the sample.

    @property
    def sides(self) -> tuple[Scores, Scores]:
        return self.baseline, self.candidate

    def other(self, side: Scores) -> Scores:
        return self.candidate if side.name == "baseline" else self.baseline

    @property
    def pairs(self) -> list[tuple[Rollout, Rollout]]:
        return list(zip(self.baseline.rollouts, self.candidate.rollouts, strict=True))

    def by_token(self, per_rollout: Any) -> Array:
        return np.asarray(per_rollout).take(self.rows)

    def tokens_of(self, row: int) -> slice:
        return slice(*np.searchsorted(self.rows, [row, row + 1]))

    # What the traces declare, by token.

    def declared(self, name: str) -> Array:
        """A sampling parameter of the baseline."""
        return self.by_token([rollout.sampling.get(name) or NEUTRAL[name] for rollout in self.baseline.rollouts])

    @cached_property
    def temperatures(self) -> Array:
        return self.by_token([temperature_of(rollout.sampling) for rollout in self.baseline.rollouts])

    @cached_property
    def versions(self) -> Array:
        """The later of the two sides' weight versions; -1 where neither is known."""
        return np.asarray(np.maximum(self.baseline.versions, self.candidate.versions))

    @cached_property
    def lag(self) -> Array:
        """How many weight versions apart the two sides say they are."""
        known = (self.baseline.versions >= 0) & (self.candidate.versions >= 0)
        return np.where(known, np.abs(self.candidate.versions - self.baseline.versions), 0)

    @cached_property
    def depths(self) -> Array:
        """Positions counted from the start of the prompt."""
        prompt_lengths = [len(rollout.prompt_token_ids) for rollout in self.baseline.rollouts]
        return np.asarray(self.positions + self.by_token(prompt_lengths))

    # The mismatch.

    @cached_property
    def usable(self) -> Array:
        return np.asarray(self.open & self.baseline.valid & self.candidate.valid)

    @cached_property
    def delta(self) -> Array:
        """0 where it is not usable."""
        delta = np.zeros(len(self.rows))
        return np.subtract(self.candidate.logprobs, self.baseline.logprobs, out=delta, where=self.usable)

    @cached_property
    def mismatch(self) -> Array:
        """What is left to explain, by token."""
        return np.where(self.open & ~self.usable, CAP, np.clip(self.delta, -CAP, CAP))

    @cached_property
    def divergent(self) -> Array:
        """The comparison's divergent tokens, less those that the causes so far have brought under the floor."""
        return np.asarray(self.marked & (np.abs(self.delta) > self.floor))

    def mean(self, among: Array | bool = True) -> float:
        """Mean |delta|, in nats."""
        among = self.usable & among
        return float(np.abs(self.delta[among]).mean()) if among.any() else 0.0

    def level(self, among: Array | bool = True) -> float:
        """Mean |delta| over the expected one, which makes likely and unlikely tokens comparable."""
        among = self.usable & among
        return float(np.abs(self.mismatch[among]).sum() / self.expected[among].sum()) if among.any() else 0.0

    def agrees(self, among: Array | bool = True) -> bool:
        among = self.usable & among
        count = among.sum()

        # A few tokens can be loud by chance.
        limit = self.noise.slack + 3 * TOKEN_DEVIATION / np.sqrt(max(1, count))
        is_quiet = np.abs(self.delta[among]).sum() <= limit * self.floor[among].sum() / self.noise.tail
        return bool(is_quiet and self.divergent[among].sum() <= np.ceil(_AGREEING_OUTLIERS * count))

    def finding(self, *codes: str) -> Finding | None:
        """One that holds for the whole pair, and not for a group of its tokens."""
        return next((found for found in self.findings if found.code in codes and not found.grouping), None)

    def distances(self, among: Array | bool = True) -> tuple[float, float]:
        """Each side's mean distance from the reference, in nats; 0 without one."""
        if self.reference is None:
            return 0.0, 0.0

        among = self.usable & among & np.isfinite(self.reference)
        if not among.any():
            return 0.0, 0.0

        baseline, candidate = (np.abs(side.logprobs - self.reference)[among].mean() for side in self.sides)
        return float(baseline), float(candidate)

    def farther(self, among: Array | bool = True) -> Blame:
        """The side that is clearly farther from the reference."""
        baseline, candidate = self.distances(among)
        if baseline > 1.5 * candidate:
            return "baseline"
        if candidate > 1.5 * baseline:
            return "candidate"
        return "both" if baseline else "unknown"

    # Subtracting a cause.

    def without(self, tokens: Array) -> Self:
        return replace(self, open=self.open & ~tokens)

    def with_proofs_only(self) -> Self:
        """Once a cause is subtracted, only the findings that do not rest on the deltas still hold."""
        return replace(self, findings=[finding for finding in self.findings if finding.code in _PROOFS])

    def corrected(self, side: Scores, logprobs: Array) -> Self:
        """The case with one side's logprobs as they would have been without a cause."""
        side = replace(side, logprobs=np.where(side.valid, np.minimum(logprobs, 0), logprobs))
        return replace(self, baseline=side) if side.name == "baseline" else replace(self, candidate=side)
