"""What a comparison says. `diff --json` prints a Summary."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import msgspec

from rolltape.analysis.noise.model import Noise

Verdict = Literal["identical", "parity", "inconclusive", "diverged"]
SideName = Literal["baseline", "candidate"]
SIDES: tuple[SideName, SideName] = ("baseline", "candidate")
Figures = dict[str, float]
Intervals = dict[str, list[float]]


@dataclass(frozen=True)
class Finding:
    code: str
    diverges: bool  # whether it makes the verdict "diverged"
    rollouts: int
    tokens: int
    message: str
    # One place that shows it.
    rollout: str | None = None
    position: int | None = None
    side: SideName | None = None  # at fault, where evidence says so
    # What sets the tokens apart, if a group shows it: engine, version, temperature, cached, chunk, page, position,
    # preemption or token.
    grouping: str | None = None


@dataclass(frozen=True)
class Sensitivity:
    """The smallest faults that would have made the pair `diverged` nine times in ten."""

    bias: float  # a mean delta, in nats
    temperature: float | None  # an error, as a share; None if too few tokens would show one
    noise: float  # a mean |delta|, in nats
    token: float  # one unlikely token's |delta|, in nats


class Place(TypedDict):
    rollout: str
    position: int


class VersionFigures(TypedDict):
    weight_version: int
    rollouts: int
    tokens: int
    metrics: Figures
    intervals: Intervals


class PositionFigures(TypedDict):
    start: int
    end: int
    tokens: int
    mean_delta: float
    mean_abs_diff: float


class Histogram(TypedDict):
    edges: list[float]
    counts: list[int]


@dataclass(frozen=True)
class Summary:
    verdict: Verdict
    reasons: list[str]
    engines: dict[SideName, str]
    model: str | None
    mode: str  # "forced" or "free"
    rollouts: int  # that both sides have
    tokens: int  # compared
    coverage: float  # their share of those that were meant to be
    diverged_rollouts: int
    findings: list[Finding]
    worst: Place | None
    noise: Noise
    sensitivity: Sensitivity | None  # beside `parity`
    metrics: Figures
    intervals: Intervals
    epsilon: float
    by_weight_version: list[VersionFigures]
    by_position: list[PositionFigures]
    histogram: Histogram

    def to_json(self) -> dict[str, Any]:
        values: dict[str, Any] = msgspec.to_builtins(self)
        return values
