"""A comparison as a pass or a fail, for CI."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from rolltape.analysis.compare import Comparison, compare
from rolltape.analysis.listing import TraceLike
from rolltape.analysis.metrics.figures import metric_names
from rolltape.analysis.noise.verdict import NOT_COMPARED
from rolltape.analysis.wording import describe
from rolltape.traces.errors import RolltapeError

_LIMIT = re.compile(r"\s*(\w+)\s*(<=|>=|<|>)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")
_HOLDS = {"<=": float.__le__, ">=": float.__ge__, "<": float.__lt__, ">": float.__gt__}


@dataclass(frozen=True)
class Limit:
    metric: str
    relation: str
    bound: float


def parse_limit(text: str) -> Limit:
    if not (match := _LIMIT.fullmatch(text)):
        raise RolltapeError(f"cannot read the limit {text!r}. Write it in quotes, like 'k3_kl<=0.001'.")
    if match[1] not in (names := [*metric_names(), "diverged_rollouts"]):
        known = get_close_matches(match[1], names) or names
        raise RolltapeError(f"there is no metric {match[1]!r}. Choose from: {', '.join(known)}.")
    return Limit(match[1], match[2], float(match[3]))


def failures(comparison: Comparison, limits: Sequence[Limit], exact: bool, require_all: bool) -> list[str]:
    """Why the comparison fails the gate; empty if it passes."""
    summary = comparison.summary
    failed = []
    if summary.verdict in ("diverged", "inconclusive") or (exact and summary.verdict != "identical"):
        failed.append(f"the verdict is {summary.verdict}" + (", not identical" if exact else ""))
    if require_all:
        gaps = [finding.code for finding in summary.findings if finding.code in NOT_COMPARED]
        failed += [f"not everything was compared: {code}" for code in gaps]

    figures = summary.metrics | {"diverged_rollouts": float(summary.diverged_rollouts)}
    for limit in limits:
        if math.isnan(value := figures.get(limit.metric, math.nan)):
            raise RolltapeError(f"these traces do not hold what {limit.metric} needs. Drop that limit.")
        if not _HOLDS[limit.relation](value, limit.bound):
            failed.append(f"{limit.metric} is {value:.6g}, and must be {limit.relation} {limit.bound:g}")
    return failed


def assert_parity(
    baseline: TraceLike,
    candidate: TraceLike,
    *limits: str,
    exact: bool = False,
    require_all: bool = False,
    control: TraceLike | None = None,
    epsilon: float = 0.2,
    free: bool = False,
) -> Comparison:
    """Raises AssertionError unless the traces are at parity and within every limit, such as "k3_kl<=0.001".

    `exact` asks for `identical`, and `require_all` that every rollout and token was compared. The rest is `compare`'s.
    """
    __tracebackhide__ = True
    parsed = [parse_limit(limit) for limit in limits]
    comparison = compare(baseline, candidate, control=control, epsilon=epsilon, free=free)
    if failed := failures(comparison, parsed, exact, require_all):
        warnings = dict.fromkeys(comparison.baseline.warnings() + comparison.candidate.warnings())
        raise AssertionError("\n".join(["; ".join(failed), *warnings, describe(comparison.summary)]))
    return comparison
