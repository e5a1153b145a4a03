"""What a comparison says. `diff --json` prints a Summary."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

Verdict = Literal["identical", "parity", "diverged"]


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


@dataclass(frozen=True)
class Summary:
    verdict: Verdict
    reasons: list[str]
    mode: str  # "forced" or "free"
    rollouts: int  # that both sides have
    tokens: int  # compared
    diverged_rollouts: int
    findings: list[Finding]
    worst: dict[str, Any] | None  # rollout, position
    metrics: dict[str, float]
    intervals: dict[str, list[float]]
    epsilon: float
    control_scale: float | None  # the scale of the noise floor, if a control trace set it
    by_weight_version: list[dict[str, Any]]  # weight_version, rollouts, tokens, metrics, intervals
    by_position: list[dict[str, Any]]  # start, end, tokens, mean_delta, mean_abs_diff
    histogram: dict[str, list[float]]  # edges, counts

    def to_json(self) -> dict[str, Any]:
        """As `dataclasses.asdict`, without its deep copy of every weight version's figures."""
        return vars(self) | {"findings": [asdict(finding) for finding in self.findings]}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        values = values | {"findings": [Finding(**finding) for finding in values["findings"]]}
        return cls(**values)
