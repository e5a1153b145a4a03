"""KV computed under earlier weights was used after an update, on one side only."""

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.check import Check, Finding
from rolltape.diagnosis.result import Side
from rolltape.diagnosis.subgroups import Contrast, contrast, was_preempted
from rolltape.traces.columns import Array

_PREFIX_FIX = (
    "Set enable_prefix_caching=false (--no-enable-prefix-caching), or call reset_prefix_cache() after each update "
    "and check that it returns True, or put the weight version in cache_salt."
)
_IN_FLIGHT_FIX = (
    'Treat running requests alike on both sides. To keep their KV, as V0 does: pause_generation(mode="keep", '
    "clear_cache=False), load, resume. To recompute it, as a trainer does: clear_cache=True."
)


def find(case: Case) -> Finding | None:
    versions = np.maximum(case.baseline.versions, case.candidate.versions)
    updated = versions > 0 if versions.any() else np.ones(len(versions), bool)
    updated |= versions < 0
    cached = _cached(case, case.baseline) | _cached(case, case.candidate)
    starts = np.searchsorted(case.rows, case.rows)
    in_flight = versions > versions[starts]
    alike = case.lag == 0
    # Cold prompts under the new weights tell a stale cache from wrong weights. So do equal digests.
    controls = alike & ~cached & ~in_flight & updated
    if not controls.any() and _same_updates(case):
        controls = alike & ~updated
    if found := contrast(case, alike & cached & updated & ~in_flight, controls):
        if not contrast(case, alike & cached & ~updated, controls):
            holders = [side for side in case.sides if _cached(case, side)[found.tokens].mean() > 0.5]
            rest = case.without(alike & cached & updated)
            return _finding(case, found, rest, holders, "with a cached prefix", _PREFIX_FIX)
    elif found := contrast(case, alike & in_flight, controls):
        holders = [side for side in case.sides if _keeps_kv(side, np.unique(case.rows[found.tokens]))]
        rest = case.without(alike & in_flight)
        return _finding(case, found, rest, holders, "after a weight update in mid-rollout", _IN_FLIGHT_FIX)
    return None


def _finding(case: Case, found: Contrast, rest: Case, holders: list[Scores], where: str, fix: str) -> Finding:
    side: Side = holders[0].name if len(holders) == 1 else case.farther(found.tokens)
    evidence = (
        f"{found.rollouts} sampled rollouts differ {where} (mean |delta| {found.suspect:.3g}), "
        f"while tokens with no KV from before an update do not ({found.control:.3g})."
    )
    return Finding(side, evidence, fix, rest, found.figures, certain=side != "unknown")


def _cached(case: Case, side: Scores) -> Array:
    return case.by_token([bool(rollout.cached_tokens) for rollout in side.rollouts])


def _keeps_kv(side: Scores, rows: Array) -> bool:
    recomputed = (was_preempted(side.rollouts[row]) for row in rows)
    return any(event.details.get("cached_kv_outlived") for event in side.events) and not all(recomputed)


def _same_updates(case: Case) -> bool:
    baseline, candidate = (
        {e.details.get("weights_digest") for e in s.events if e.kind == "weights"} for s in case.sides
    )
    return bool(baseline - {None}) and baseline == candidate


def lacks(case: Case) -> str | None:
    if all(rollout.cached_tokens is None for side in case.sides for rollout in side.rollouts):
        return "neither trace says which prompts were cached; a trace from `rolltape record` does"
    return None


CHECK = Check("stale-cache", "path", 60, find, by_subgroups=True, lacks=lacks)
