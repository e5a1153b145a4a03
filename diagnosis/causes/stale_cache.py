"""KV computed under earlier weights was used after an update, on one side only."""

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.check import Check, Explanation
from rolltape.diagnosis.fixes import fixes_for
from rolltape.diagnosis.signals.subgroups import Contrast, contrast, was_preempted
from rolltape.traces.columns import Array


def find(case: Case) -> Explanation | None:
    return _from_events(case) or _from_deltas(case)


def _from_events(case: Case) -> Explanation | None:
    finding = case.finding("stale-cache")
    if not finding or not finding.side:
        return None

    side: Scores = getattr(case, finding.side)
    stale = _cached(case, side) & (side.versions > 0)
    mean = case.mean(stale)
    evidence = f"{finding.message} The mean |delta| there is {mean:.3g}."
    figures = {"rollouts": finding.rollouts, "mean_abs_diff": mean}
    return Explanation(side.name, evidence, fixes_for(side).prefix_cache, case.without(stale), figures, certain=True)


def _from_deltas(case: Case) -> Explanation | None:
    versions = case.versions
    alike = case.lag == 0
    updated = (versions != 0) | _may_hide_updates(case)
    in_flight = versions > versions[np.searchsorted(case.rows, case.rows)]
    cached = _cached(case, case.baseline) | _cached(case, case.candidate)

    # Cold prompts under the new weights tell a stale cache from wrong weights. So do equal digests.
    controls = alike & updated & ~cached & ~in_flight
    if not controls.any() and _same_updates(case):
        controls = alike & ~updated

    if found := contrast(case, alike & cached & updated & ~in_flight, controls):
        if contrast(case, alike & cached & ~updated, controls):
            return None
        holders = [side for side in case.sides if _cached(case, side)[found.tokens].mean() > 0.5]
        fix = fixes_for(*holders or case.sides).prefix_cache
        return _explain(case, found, alike & cached & updated, holders, "with a cached prefix", fix)

    if found := contrast(case, alike & in_flight, controls):
        holders = [side for side in case.sides if _keeps_kv(side, np.unique(case.rows[found.tokens]))]
        fix = fixes_for(*case.sides).running_kv
        return _explain(case, found, alike & in_flight, holders, "after a weight update in mid-rollout", fix)
    return None


def _explain(case: Case, found: Contrast, stale: Array, holders: list[Scores], where: str, fix: str) -> Explanation:
    blame = holders[0].name if len(holders) == 1 else case.farther(found.tokens)
    evidence = (
        f"{found.rollouts} sampled rollouts differ {where} (mean |delta| {found.suspect:.3g}), "
        f"while tokens with no KV from before an update do not ({found.control:.3g})."
    )
    return Explanation(blame, evidence, fix, case.without(stale), found.figures, certain=blame != "unknown")


def _may_hide_updates(case: Case) -> bool:
    """Digests of the weights reveal every update, but not another adapter under an old name."""
    is_tracked = any(side.engine.weights_digest for side in case.sides)
    return not case.versions.any() and (not is_tracked or any(rollout.lora for rollout in case.baseline.rollouts))


def _cached(case: Case, side: Scores) -> Array:
    return case.by_token([bool(rollout.cached_tokens) for rollout in side.rollouts])


def _keeps_kv(side: Scores, rows: Array) -> bool:
    outlived = any(event.details.get("cached_kv_outlived") for event in side.events)
    return outlived and not all(was_preempted(side.rollouts[row]) for row in rows)


def _same_updates(case: Case) -> bool:
    baseline, candidate = (
        {event.details.get("weights_digest") for event in side.events if event.kind == "weights"} for side in case.sides
    )
    return any(baseline) and baseline == candidate


def lacks(case: Case) -> str | None:
    if all(rollout.cached_tokens is None for side in case.sides for rollout in side.rollouts):
        return "neither trace says which prompts were cached; a trace from `rolltape record` does"
    return None


CHECK = Check("stale-cache", "path", 60, find, by_subgroups=True, lacks=lacks, groupings=("cached",))
