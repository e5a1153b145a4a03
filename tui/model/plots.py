"""What is plotted, for the terminal and the report alike."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rolltape.traces.columns import Array

_BY_VERSION = {
    "Clip rate (PPO)": {"": "clip_rate_ppo"},
    "KL (k3)": {"": "k3_kl"},
    "Entropy": {"baseline": "baseline_entropy", "candidate": "candidate_entropy"},
    "Reward": {"baseline": "reward", "candidate": "candidate_reward"},
}


@dataclass(frozen=True, eq=False)
class Bars:
    title: str
    heights: Array  # [bars]
    roles: list[str]  # in the palette
    ticks: dict[float, str]  # by the share of the way across
    details: list[str]  # each bar in words
    top: str  # the label of the greatest height


@dataclass(frozen=True, eq=False)
class Curves:
    title: str
    x: Array  # [points]
    series: dict[str, Array] = field(default_factory=dict)  # NaN where there is no value

    @property
    def bounds(self) -> tuple[float, float]:
        """Zero is always in sight, so that noise around a steady value looks steady."""
        values = np.concatenate([[0], *self.series.values()])
        return float(np.nanmin(values)), float(np.nanmax(values))

    @property
    def ticks(self) -> dict[float, str]:
        return {0: str(self.x[0]), 0.5: "weight version", 1: str(self.x[-1])}

    def points(self, name: str) -> tuple[Array, Array]:
        """A series as shares of the way across and up."""
        (low, high), values = self.bounds, self.series[name]
        known = ~np.isnan(values)
        up = (values[known] - low) / (high - low) if high > low else values[known]
        return (self.x[known] - self.x[0]) / (self.x[-1] - self.x[0]), up


Plot = Bars | Curves
SERIES_ROLES = ("higher", "lower")


def curves(versions: list[dict[str, Any]], wanted: dict[str, dict[str, str]] = _BY_VERSION) -> list[Plot]:
    """One plot for each of `wanted` that has values. A single weight version makes no curve."""
    versions = [version for version in versions if version["weight_version"] is not None]
    if len(versions) < 2:
        return []
    x = np.array([version["weight_version"] for version in versions])
    plots: list[Plot] = []
    for title, metrics in wanted.items():
        series = {name: np.array([v.get(metric) for v in versions], float) for name, metric in metrics.items()}
        series = {name: np.where(np.isfinite(y), y, np.nan) for name, y in series.items() if np.isfinite(y).any()}
        if len(series) == 2 and np.array_equal(series["baseline"], series["candidate"], equal_nan=True):
            series = {"": series["baseline"]}
        if series:
            plots.append(Curves(title, x, series))
    return plots
