"""Compares a candidate with a baseline."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltape.analysis.cache import Result, cached
from rolltape.analysis.listing import Listing, TraceLike, list_trace, opened
from rolltape.analysis.metrics.tally import Tally, measure_piece
from rolltape.analysis.noise.control import controlled
from rolltape.analysis.noise.divergence import Rules
from rolltape.analysis.noise.model import Noise, noise_of
from rolltape.analysis.noise.observe import Strides
from rolltape.analysis.noise.parameters import BROKEN_CONTROL
from rolltape.analysis.pairing.alignment import align
from rolltape.analysis.pairing.join import Progress, scan
from rolltape.analysis.pairing.side import Side
from rolltape.analysis.summary import Summary, Verdict
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace

# Beyond twice these counts of tokens, an even sample stands for the pair: in percentiles and in the tests by position,
# token and temperature; in comparing top-k lists; and in measuring a control.
SAMPLED_TOKENS, _LISTED_TOKENS, _CONTROL_TOKENS = 150_000, 50_000, 300_000
_CONTROL_ROLLOUTS = 4000


@dataclass(frozen=True, eq=False)
class Comparison(Listing):
    candidate: Trace
    rules: Rules
    summary: Summary

    @property
    def verdict(self) -> Verdict:
        return self.summary.verdict

    @property
    def metrics(self) -> dict[str, float]:
        return self.summary.metrics

    @property
    def noise(self) -> Noise:
        return self.rules.noise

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

    `control` is a replay of the baseline that you trust: its noise is taken as healthy. `epsilon` is the clip range of
    the clip rates. `free` says that the candidate chose its own tokens, which a free replay says itself.
    """
    if not 0 < epsilon < 1:
        raise RolltapeError(f"epsilon must be between 0 and 1, such as 0.2, and is {epsilon}.")

    traces = opened(baseline), opened(candidate)
    rules = Rules(noise_of(*traces), free or any(trace.replay.get("mode") == "free" for trace in traces), epsilon)
    if control is not None:
        trusted = compare(traces[0], control, free=free, progress=progress)
        rules = replace(rules, noise=_noise_under(trusted, rules.noise))

    rollouts, summary = cached(traces, msgspec.to_builtins(rules), lambda: _compute(traces, rules, progress))
    return Comparison(*traces, rollouts, rules, msgspec.convert(summary, Summary))


def compare_or_list(baseline: Trace, candidate: Trace | None, progress: Progress | None, **options: Any) -> Listing:
    """`options` are those of `compare`."""
    if candidate:
        return compare(baseline, candidate, progress=progress, **options)
    if options.get("control") or options.get("free"):
        raise RolltapeError("--control and --free apply to a pair. Name the candidate too.")
    return list_trace(baseline, progress)


def _noise_under(control: Comparison, default: Noise) -> Noise:
    scored = np.flatnonzero(control.rollouts["noise"].is_valid().to_numpy())
    if not len(scored):
        raise RolltapeError("the control trace has no finite logprobs. Give a replay of the baseline that you trust.")
    if (largest := control.metrics["max_abs_diff"]) > BROKEN_CONTROL:
        raise RolltapeError(
            f"the control trace is {largest:.3g} nats from the baseline at one token, which no rounding gives. "
            "Diff the two to see where, and give a replay that you trust."
        )

    stride = max(len(scored) // _CONTROL_ROLLOUTS, control.summary.tokens // _CONTROL_TOKENS, 1)
    matched = control.matched(scored[::stride].tolist())
    return controlled(default, align(matched.baseline, matched.candidate), control.noise)


def _compute(traces: tuple[Trace, Trace], rules: Rules, progress: Progress | None) -> Result:
    tokens = min(trace.token_count for trace in traces)
    strides = Strides(max(tokens // SAMPLED_TOKENS, 1), max(tokens // _LISTED_TOKENS, 1))
    # Any rollout of a free run may fork, and the lists tell why.
    sides = [Side(trace, rules.noise.body_of, 1 if rules.free else strides.lists) for trace in traces]

    tally = Tally()
    for measured in scan(sides, lambda matched: measure_piece(matched, rules, strides), progress):
        tally.add(measured)

    rollouts = tally.table()
    _refuse_duplicates(rollouts, *traces)
    return rollouts, tally.summary(traces, rollouts, rules).to_json()


def _refuse_duplicates(rollouts: pa.Table, baseline: Trace, candidate: Trace) -> None:
    """An id that either side has twice ends up in two rows."""
    counts = pc.value_counts(rollouts["id"])
    if len(counts) == len(rollouts):
        return

    twice = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0]
    held = rollouts["baseline_row"].filter(pc.equal(rollouts["id"], twice))
    trace = baseline if len(held.drop_null()) > 1 else candidate
    raise RolltapeError(
        f"{trace.location} has several rollouts with the id {twice.as_py()!r}, so they cannot be paired. "
        "Export it, give each rollout its own id, and import it again."
    )
