"""Compares a candidate with a baseline."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rolltape.analysis.cache import Result, cached
from rolltape.analysis.control import control_scale
from rolltape.analysis.listing import Listing, TraceLike, list_trace, numbered, opened
from rolltape.analysis.pairing.alignment import Rules
from rolltape.analysis.pairing.join import Progress, scan
from rolltape.analysis.pairing.side import sides_of
from rolltape.analysis.summarizing import summarize
from rolltape.analysis.summary import Summary, Verdict
from rolltape.analysis.tally import Tally, measure
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace

# Percentiles and the series by position come from about this many tokens: all, in a smaller pair.
SAMPLED_TOKENS = 500_000


@dataclass(frozen=True, eq=False)
class Comparison(Listing):
    candidate: Trace
    summary: Summary

    @property
    def verdict(self) -> Verdict:
        return self.summary.verdict

    @property
    def metrics(self) -> dict[str, float]:
        return self.summary.metrics

    def __repr__(self) -> str:
        return f"<Comparison of {self.baseline.location} and {self.candidate.location}: {self.verdict}>"


def compare(
    baseline: TraceLike,
    candidate: TraceLike,
    *,
    control: TraceLike | None = None,
    epsilon: float = 0.2,
    free: bool = False,
    progress: Progress | None = None,
) -> Comparison:
    """Pairs two traces by rollout id and compares them token by token. The result is kept until either changes.

    `control` is a replay of the baseline that you trust: its noise replaces the built-in floor's. `epsilon` is the
    clip range of the clip rates. `free` says that the candidate chose its own tokens, which a free replay says itself.
    """
    if not 0 < epsilon < 1:
        raise RolltapeError(f"epsilon must be between 0 and 1, such as 0.2, and is {epsilon}.")
    traces = [opened(baseline), opened(candidate)]
    rules = Rules(free or any(trace.replay.get("mode") == "free" for trace in traces), epsilon)
    if control is not None:
        rules = replace(rules, control_scale=control_scale(compare(traces[0], control, free=free, progress=progress)))
    rollouts, summary = cached(traces, asdict(rules), lambda: _compute(traces[0], traces[1], rules, progress))
    return Comparison(traces[0], traces[1], rollouts, rules, Summary.from_json(summary))


def compare_or_list(baseline: Trace, candidate: Trace | None, progress: Progress | None, **options: Any) -> Listing:
    """`options` are those of `compare`."""
    if candidate:
        return compare(baseline, candidate, progress=progress, **options)
    if options.get("control") or options.get("free"):
        raise RolltapeError("--control and --free apply to a pair. Name the candidate too.")
    return list_trace(baseline, progress)


def _compute(baseline: Trace, candidate: Trace, rules: Rules, progress: Progress | None) -> Result:
    stride = max(min(baseline.token_count, candidate.token_count) // SAMPLED_TOKENS, 1)
    tally = Tally()
    sides = sides_of(baseline, candidate, rules.free)
    for measured in scan(*sides, lambda matched: measure(matched, rules, stride), progress):
        tally.add(measured)
    rollouts = numbered(tally.rows)
    _refuse_duplicates(rollouts, baseline, candidate)
    subsets = {"baseline-only": candidate, "candidate-only": baseline}
    summary = summarize(tally, rollouts, rules, {code for code, trace in subsets.items() if trace.replay.get("subset")})
    return rollouts, summary.to_json()


def _refuse_duplicates(rollouts: pa.Table, baseline: Trace, candidate: Trace) -> None:
    """An id that either side has twice ends up in two rows."""
    counts = pc.value_counts(rollouts["id"])
    if len(counts) < len(rollouts):
        twice = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0]
        held = rollouts["baseline_row"].filter(pc.equal(rollouts["id"], twice))
        trace = baseline if len(held.drop_null()) > 1 else candidate
        raise RolltapeError(
            f"{trace.location} has several rollouts with the id {twice.as_py()!r}, so they cannot be paired. "
            "Export it, give each rollout its own id, and import it again."
        )
