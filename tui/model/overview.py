"""What the overview and the report say about a comparison."""

from dataclasses import dataclass

from rolltape.analysis.summary import Finding, Summary, Verdict
from rolltape.analysis.wording import describe_finding, describe_sensitivity, other_reasons
from rolltape.diagnosis.result import Cause
from rolltape.traces.engine import Engine
from rolltape.traces.text import counted
from rolltape.tui.model.formatting import Phrase, number, percent

ABOUT_CAUSES = "From the traces alone. rolltape diagnose also tests with the model."
ABOUT_SETTINGS = "A difference is a suspect, never a proof."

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
_SHOWN_IN_PERCENT = ("clip_rate_ppo", "clip_rate_gspo", "ess_unclamped", "top1_agreement")
_BADGES = {
    "identical": ("✓", "good_badge"),
    "parity": ("✓", "good_badge"),
    "inconclusive": ("?", "unsure_badge"),
    "diverged": ("✗", "bad_badge"),
}


@dataclass(frozen=True)
class FindingRow:
    """A reason for the verdict, or a finding."""

    text: str
    finding: Finding | None = None

    @property
    def mark(self) -> Phrase:
        return Phrase("✗", "lower") if self.finding and self.finding.diverges else Phrase("•", "muted")


@dataclass(frozen=True)
class MetricRow:
    title: str
    value: str
    interval: str


def badge(verdict: Verdict) -> Phrase:
    mark, role = _BADGES[verdict]
    return Phrase(f" {mark} {verdict} ", role)


def headline(summary: Summary) -> str:
    rollouts = counted(summary.rollouts, "rollout")
    tokens = counted(summary.tokens, "token")

    if summary.verdict == "identical":
        return f"Every logprob is the same: {rollouts}, {tokens}."
    if summary.verdict == "parity":
        return f"The two agree within the noise floor: {rollouts}, {tokens}."
    if summary.verdict == "inconclusive":
        return f"Too little was compared to tell: {rollouts}, {tokens}."
    if not summary.diverged_rollouts:
        return f"No sampled token diverges, but the pair does: {rollouts}, {tokens} compared."
    return f"{summary.diverged_rollouts:,} of {rollouts} diverge; {tokens} compared."


def engine_facts(engine: Engine) -> str:
    return " · ".join(filter(None, [engine.runner, engine.dtype, engine.logprobs_mode, engine.model]))


def cause_facts(cause: Cause) -> str:
    side = {"both": " · in both", "unknown": ""}.get(cause.side, f" · in the {cause.side}")
    return f"{cause.share:.0%} of the mismatch{side}"


def finding_rows(summary: Summary) -> list[FindingRow]:
    """In the order and the words of `diff`."""
    rows = [FindingRow(reason) for reason in other_reasons(summary)]
    rows += [FindingRow(describe_finding(finding), finding) for finding in summary.findings]

    if summary.sensitivity:
        rows.append(FindingRow(describe_sensitivity(summary.sensitivity)))
    return rows


def findings_come_first(summary: Summary) -> bool:
    """Without a divergent token to show, they are what accounts for the verdict."""
    return summary.verdict != "diverged" or not summary.worst


def metric_rows(summary: Summary) -> list[MetricRow]:
    rows = []
    for name, title in _METRICS.items():
        if name in summary.metrics:
            shown = percent if name in _SHOWN_IN_PERCENT else number
            interval = " to ".join(map(shown, summary.intervals.get(name, [])))
            rows.append(MetricRow(title.format(epsilon=summary.epsilon), shown(summary.metrics[name]), interval))
    return rows
