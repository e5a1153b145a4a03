from typing import Annotated

import typer

from rolltape.commands.common import (
    Baseline,
    Candidate,
    Json,
    Salvage,
    progress_bar,
    reading,
    reading_if_given,
    say,
    show,
    show_json,
)

Limits = Annotated[
    list[str] | None,
    typer.Option("--limit", metavar="LIMIT", help="Fail unless a metric is within it, as in 'k3_kl<=0.001'."),
]
Exact = Annotated[bool, typer.Option("--exact", help="Fail unless the verdict is identical.")]
RequireAll = Annotated[bool, typer.Option("--require-all", help="Fail if a rollout or a token was not compared.")]
Control = Annotated[
    str | None,
    typer.Option(metavar="TRACE", help="A replay of the baseline that you trust; its noise counts as healthy."),
]
Epsilon = Annotated[float, typer.Option(help="The clip range of the clip_rate metrics.")]
Free = Annotated[bool, typer.Option("--free", help="The candidate chose its own tokens: compare up to each fork.")]


def run(
    baseline: Baseline,
    candidate: Candidate,
    json: Json = False,
    limit: Limits = None,
    exact: Exact = False,
    require_all: RequireAll = False,
    control: Control = None,
    epsilon: Epsilon = 0.2,
    free: Free = False,
    salvage: Salvage = False,
) -> None:
    """Compare two traces. Exits with 1 if they diverge or fail a limit, and with 2 if too little was compared.

    Example: rolltape diff baseline candidate --limit 'k3_kl<=0.001'
    """
    from rolltape.analysis.compare import compare
    from rolltape.analysis.gate import failures, parse_limit
    from rolltape.analysis.wording import describe

    limits = [parse_limit(text) for text in limit or []]
    with (
        reading(baseline, salvage) as one,
        reading(candidate, salvage) as other,
        reading_if_given(control, salvage) as trusted,
        progress_bar("comparing") as progress,
    ):
        comparison = compare(one, other, control=trusted, epsilon=epsilon, free=free, progress=progress)
    failed = failures(comparison, limits, exact, require_all)
    if json:
        dropped = {"baseline": one.dropped, "candidate": other.dropped}
        warnings = dict.fromkeys(warning for trace in (one, other, trusted) if trace for warning in trace.warnings())
        notes = {"failures": failed, "warnings": list(warnings), "dropped": dropped}
        show_json(comparison.summary.to_json() | notes)
    else:
        show(describe(comparison.summary))
    if failed:
        say(f"failed: {'; '.join(failed)}.")
        raise typer.Exit(2 if comparison.verdict == "inconclusive" else 1)
