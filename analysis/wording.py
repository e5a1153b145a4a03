"""A summary as the text that `diff` prints."""

from rolltape.analysis.noise.model import Noise
from rolltape.analysis.summary import Finding, Sensitivity, Summary
from rolltape.traces.text import counted, printable

_SHOWN = """mean_abs_diff abs_diff_p99 max_abs_diff mean_delta k3_kl mult_prob_error rollout_probs_diff_mean kl_new_old
ratio_new_old ess clip_rate_ppo clip_rate_gspo top1_agreement baseline_entropy candidate_entropy reward
candidate_reward"""
_BY_VERSION = ["mean_abs_diff", "k3_kl", "clip_rate_ppo", "clip_rate_gspo", "candidate_entropy", "reward"]
_VERSIONS_SHOWN = 12
_ARCHITECTURES = {
    "dense": "dense models",
    "experts": "mixtures of experts",
    "gpt2": "GPT-2 models",
    "unknown": "a model of unknown architecture",
}


def describe(summary: Summary) -> str:
    compared = f"{counted(summary.rollouts, 'rollout')}, {counted(summary.tokens, 'token')}"
    lines = [f"{summary.verdict}: {compared}" + (", each up to its fork" if summary.mode == "free" else "")]

    lines += [f"  {reason}" for reason in other_reasons(summary)]
    lines += [f"  {finding.code}: {describe_finding(finding)}" for finding in summary.findings]
    if summary.worst:
        lines.append(f"  First divergence of the worst rollout: {_place(**summary.worst)}.")
    if summary.sensitivity:
        lines.append(f"  {describe_sensitivity(summary.sensitivity)}")

    facts = [*summary.engines.items(), ("model", summary.model or "unknown"), ("noise", describe_noise(summary.noise))]
    lines += ["", *_table([[name, printable(value)] for name, value in facts])]
    return "\n".join([*lines, "", *_metric_lines(summary), *_version_lines(summary)])


def other_reasons(summary: Summary) -> list[str]:
    """Those that no finding gives."""
    said = {finding.message for finding in summary.findings}
    return [reason for reason in summary.reasons if reason not in said]


def describe_finding(finding: Finding) -> str:
    example = f" See {_place(finding.rollout, finding.position)}." if finding.rollout else ""
    return printable(finding.message) + example


def describe_sensitivity(smallest: Sensitivity) -> str:
    faults = [f"a bias of {smallest.bias:.2g} nats"]
    if smallest.temperature:
        faults.append(f"a temperature that is {100 * smallest.temperature:.2g}% off")
    faults.append(f"a mean |delta| of {smallest.noise:.2g} nats")
    return f"This would have shown {', '.join(faults)}, or one token that is {smallest.token:.2g} nats off."


def describe_noise(noise: Noise) -> str:
    sources = {
        "control": "from the control trace",
        "measured": "measured on this model by a replay",
        "prior": f"from the prior for {_ARCHITECTURES[noise.architecture]}",
    }
    return f"{sources[noise.source]}; an unlikely token's floor is {noise.body * noise.tail:.2g} nats at temperature 1"


def _place(rollout: str, position: int | None) -> str:
    return f"rollout {printable(rollout)}" + ("" if position is None else f", position {position}")


def _metric_lines(summary: Summary) -> list[str]:
    rows = [["metric", "value", "95% interval"]]
    for name in filter(summary.metrics.__contains__, _SHOWN.split()):
        label = f"{name} (epsilon {summary.epsilon:g})" if name.startswith("clip_rate") else name
        rows.append([label, _number(summary.metrics[name]), " to ".join(map(_number, summary.intervals.get(name, [])))])
    return _table(rows)


def _version_lines(summary: Summary) -> list[str]:
    versions = summary.by_weight_version
    if len(versions) < 2:
        return []
    worst = sorted(versions, key=lambda version: -version["metrics"]["mean_abs_diff"])[:_VERSIONS_SHOWN]
    names = [name for name in _BY_VERSION if name in summary.metrics]
    rows = [["weight version", "tokens", *names]]
    for version in sorted(worst, key=lambda version: version["weight_version"]):
        figures = [_number(version["metrics"][name]) if name in version["metrics"] else "" for name in names]
        rows.append([str(version["weight_version"]), f"{version['tokens']:,}", *figures])
    note = f"These are the {len(worst)} worst of {len(versions):,} weight versions; --json has them all."
    return ["", *_table(rows), *([note] if len(worst) < len(versions) else [])]


def _number(value: float) -> str:
    return f"{value:.4f}" if 0.9 < value < 1.1 else f"{value:.3g}"


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
