"""What a diagnosis says."""

from dataclasses import dataclass, field
from typing import Literal

Layer = Literal["meaning", "path", "objective"]
Blame = Literal["baseline", "candidate", "both", "unknown"]


@dataclass(frozen=True)
class Cause:
    code: str
    layer: Layer | None  # None for `unexplained`
    side: Blame  # which trace is at fault
    share: float  # of the mismatch, from 0 to 1
    evidence: str
    fix: str
    # One token that shows it.
    rollout: str | None = None
    position: int | None = None
    # The numbers in `evidence`, by name.
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Diagnosis:
    verdict: str  # the comparison's
    causes: list[Cause]  # strongest first; empty unless the verdict is "diverged"
    # Tests that could not be run, by the cause's code, with the reason.
    skipped: dict[str, str] = field(default_factory=dict)
    # Settings that differ, as (baseline, candidate). They are suspects, never proof.
    suspects: dict[str, tuple[object, object]] = field(default_factory=dict)
    sampled_rollouts: int = 0
    sampled_tokens: int = 0
    reasons: list[str] = field(default_factory=list)  # the comparison's, for its verdict
