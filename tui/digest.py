"""What the overview and the report say about a comparison, before either lays it out."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rolltape.analysis.summary import Summary
from rolltape.diagnosis.result import Cause
from rolltape.traces.engine import Engine
from rolltape.traces.text import counted
from rolltape.tui.model.formatting import figure, percent, short, tick
from rolltape.tui.model.plots import Bars, Plot, curves

_METRICS = {
    "mean_abs_diff": "mean |delta|",
    "abs_diff_p99": "p99 |delta|",
    "max_abs_diff": "max |delta|",
    "mean_delta": "mean delta",
    "k3_kl": "KL (k3)",
    "mult_prob_error": "mean exp |delta|",
    "clip_rate_ppo": "PPO clip rate, ε {epsilon:g}",
    "clip_rate_gspo": "GSPO clip rate",
    "ess_unclamped": "effective sample size",
    "top1_agreement": "top-1 agreement",
}
ADVICE = "From the traces alone. rolltape diagnose also tests with the model."
_SHARES = ("clip_rate_ppo", "clip_rate_gspo", "ess_unclamped", "top1_agreement")


class Metric(NamedTuple):
    title: str
    value: str
    interval: str


def verdict_mark(verdict: str) -> tuple[str, str]:
    """Words, and their role in the palette."""
    return (f"✗ {verdict}", "bad_badge") if verdict == "diverged" else (f"✓ {verdict}", "good_badge")


def headline(summary: Summary) -> str:
    rollouts, tokens = counted(summary.rollouts, "rollout"), counted(summary.tokens, "token")
    if summary.verdict == "identical":
        return f"Every logprob is the same: {rollouts}, {tokens}."
    if summary.verdict == "parity":
        return f"The two agree within the noise floor: {rollouts}, {tokens}."
    if not summary.diverged_rollouts:
        return f"No one rollout diverges, but taken together they do; {tokens} compared."
    return f"{summary.diverged_rollouts:,} of {rollouts} diverge; {tokens} compared."


def engine_facts(engine: Engine) -> str:
    return " · ".join(filter(None, [engine.runner, engine.dtype, engine.logprobs_mode, engine.model]))


def cause_facts(cause: Cause) -> str:
    side = {"both": "in both", "unknown": None}.get(cause.side, f"in the {cause.side}")
    return " · ".join(filter(None, [f"{cause.share:.0%} of the mismatch", side]))


def findings(summary: Summary) -> list[str]:
    return list(dict.fromkeys([*summary.reasons, *[finding.message for finding in summary.findings]]))


def metrics(summary: Summary) -> list[Metric]:
    rows = []
    for name, title in _METRICS.items():
        if name in summary.metrics:
            shown = percent if name in _SHARES else figure
            interval = " to ".join(map(shown, summary.intervals.get(name, [])))
            rows.append(Metric(title.format(epsilon=summary.epsilon), shown(summary.metrics[name]), interval))
    return rows


def plots(summary: Summary) -> list[Plot]:
    versions = [each | each["metrics"] for each in summary.by_weight_version]
    bars = [_histogram(summary), _by_position(summary)] if summary.verdict != "identical" else []
    return [*filter(None, bars), *curves(versions)]


def _histogram(summary: Summary) -> Bars | None:
    edges, counts = summary.histogram["edges"], np.array(summary.histogram["counts"], np.int64)
    if not counts.any():
        return None
    bins = list(pairwise(edges))
    roles = ["higher" if low > 0 else "lower" if high < 0 else "muted" for low, high in bins]
    marked = (0, len(bins) // 4, len(bins) - len(bins) // 4, len(bins))
    ticks = {edge / len(bins): tick(edges[edge]) for edge in marked} | {0.5: "0"}
    details = [
        f"{tick(low)} to {tick(high)}: {counted(count, 'token')}"
        for (low, high), count in zip(bins, counts.tolist(), strict=True)
    ]
    return Bars("Tokens by delta (log scales)", np.log1p(counts), roles, ticks, details, short(counts.max()))


def _by_position(summary: Summary) -> Bars | None:
    if not (spans := summary.by_position):
        return None
    heights = np.nan_to_num([span["mean_abs_diff"] for span in spans], posinf=0)
    middle = len(spans) // 2
    ticks = {middle / len(spans): str(spans[middle]["start"]), 0: str(spans[0]["start"]), 1: str(spans[-1]["end"])}
    details = [
        f"tokens {span['start']} to {span['end'] - 1}: mean |delta| {figure(span['mean_abs_diff'])}, "
        f"mean delta {figure(span['mean_delta'], True)}"
        for span in spans
    ]
    return Bars("Mean |delta| by position", heights, ["accent"] * len(spans), ticks, details, figure(heights.max()))
