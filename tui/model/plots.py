"""What is plotted, for the terminal and the report alike."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from rolltape.analysis.summary import Summary
from rolltape.traces.columns import Array
from rolltape.traces.text import counted
from rolltape.tui.model.formatting import number
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import BackgroundTask

SERIES_ROLES = ("higher", "lower")

# Curves by weight version. Under each title, the metric of each series.
_CURVES_COMPARED = {
    "Clip rate (PPO)": {"": "clip_rate_ppo"},
    "KL (k3)": {"": "k3_kl"},
    "Entropy": {"baseline": "baseline_entropy", "candidate": "candidate_entropy"},
    "Reward": {"baseline": "reward", "candidate": "candidate_reward"},
}
_CURVES_ALONE = {"Mean logprob": {"": "logprob"}, "Mean length": {"": "tokens"}, "Reward": {"": "reward"}}
_VERSIONS_ALONE = """
SELECT weight_version, avg(mean_logprob) FILTER (isfinite(mean_logprob)) AS logprob, avg(reward) AS reward,
       avg(tokens) AS tokens
FROM rollouts GROUP BY weight_version ORDER BY weight_version
"""


@dataclass(frozen=True, eq=False)
class Bars:
    title: str
    heights: Array  # [bars]
    roles: list[str]  # in the palette
    details: list[str]  # each bar in words
    ticks: dict[float, str]  # by the share of the way across
    top: str  # the label of the greatest height
    bottom: str = ""


@dataclass(frozen=True, eq=False)
class Curve:
    name: str
    role: str  # in the palette
    across: Array  # [points], as shares of the plot's width
    up: Array  # [points], as shares of its height


@dataclass(frozen=True, eq=False)
class Curves:
    title: str
    series: list[Curve]
    ticks: dict[float, str]
    top: str
    bottom: str


Plot = Bars | Curves


def comparison_plots(summary: Summary) -> list[Plot]:
    versions = [version | version["metrics"] for version in summary.by_weight_version]
    bars = [_by_delta(summary), _by_position(summary)] if summary.metrics.get("max_abs_diff") else []
    return [*filter(None, bars), *_by_version(versions, _CURVES_COMPARED)]


def trace_plots(session: Session, task: BackgroundTask) -> list[Plot]:
    rollouts = session.listing.rollouts
    bars = [
        _histogram("Rollouts by length", rollouts["tokens"].to_numpy(), digits=0),
        _histogram("Rollouts by mean logprob", rollouts["mean_logprob"].to_numpy(), digits=2),
    ]
    versions = session.query(_VERSIONS_ALONE, task).to_pylist()
    return [*filter(None, bars), *_by_version(versions, _CURVES_ALONE)]


def _by_delta(summary: Summary) -> Bars | None:
    edges = summary.histogram["edges"]
    counts = np.array(summary.histogram["counts"], np.int64)
    if not counts.any():
        return None

    roles, details = [], []
    for (low, high), count in zip(pairwise(edges), counts.tolist(), strict=True):
        roles.append("higher" if low > 0 else "lower" if high < 0 else "muted")
        details.append(f"{_edge(low)} to {_edge(high)}: {counted(count, 'token')}")

    bins = len(counts)
    ticks = {edge / bins: _edge(edges[edge]) for edge in (0, bins // 4, bins - bins // 4, bins)}
    ticks[0.5] = "0"
    return Bars("Tokens by delta (log scales)", np.log1p(counts), roles, details, ticks, _short(counts.max()))


def _by_position(summary: Summary) -> Bars | None:
    if not (bins := summary.by_position):
        return None

    heights = np.nan_to_num([each["mean_abs_diff"] for each in bins], posinf=0)
    details = [
        f"tokens {each['start']} to {each['end'] - 1}: mean |delta| {number(each['mean_abs_diff'])}, "
        f"mean delta {number(each['mean_delta'], signed=True)}"
        for each in bins
    ]

    middle = len(bins) // 2
    ticks = {middle / len(bins): str(bins[middle]["start"]), 0: str(bins[0]["start"]), 1: str(bins[-1]["end"])}
    return Bars("Mean |delta| by position", heights, ["accent"] * len(bins), details, ticks, number(heights.max()))


def _histogram(title: str, values: Array, digits: int) -> Bars | None:
    values = values[np.isfinite(values)].astype(float)
    if not len(values):
        return None

    counts, edges = np.histogram(values, 32)
    details = [counted(count, "rollout") for count in counts.tolist()]
    ticks = {share: number(edges[round(share * len(counts))], digits=digits) for share in (0, 0.5, 1)}
    return Bars(title, counts, ["accent"] * len(counts), details, ticks, _short(counts.max()))


def _by_version(versions: list[dict[str, Any]], wanted: dict[str, dict[str, str]]) -> list[Curves]:
    """One plot for each of `wanted` that has values. A single weight version makes no curve."""
    versions = [version for version in versions if version["weight_version"] is not None]
    if len(versions) < 2:
        return []

    x = np.array([version["weight_version"] for version in versions])
    plots = []
    for title, metrics in wanted.items():
        series = {}
        for name, metric in metrics.items():
            y = np.array([version.get(metric) for version in versions], float)
            if np.isfinite(y).any():
                series[name] = np.where(np.isfinite(y), y, np.nan)

        if len(series) == 2 and np.array_equal(series["baseline"], series["candidate"], equal_nan=True):
            del series["candidate"]
        if series:
            plots.append(_curves(title, x, series))
    return plots


def _curves(title: str, x: Array, series: dict[str, Array]) -> Curves:
    # Zero is always in sight, so that noise around a steady value looks steady.
    values = np.concatenate([[0], *series.values()])
    low, high = np.nanmin(values), np.nanmax(values)
    across = (x - x[0]) / (x[-1] - x[0])

    curves = []
    for (name, y), role in zip(series.items(), SERIES_ROLES, strict=False):
        known = ~np.isnan(y)
        curves.append(Curve(name, role, across[known], (y[known] - low) / (high - low or 1)))

    ticks = {0: str(x[0]), 0.5: "weight version", 1: str(x[-1])}
    return Curves(title, curves, ticks, number(high), number(low))


def _edge(delta: float) -> str:
    return f"{delta:+.2g}" if abs(delta) >= 0.01 else f"{delta:+.0e}".replace("e-0", "e-")


def _short(count: int) -> str:
    if count >= 10**6:
        return f"{count / 1e6:.1f}M"
    return f"{count / 1e3:.0f}k" if count >= 10**4 else str(count)
