"""The two sides hold different weights where they claim the same."""

from collections.abc import Iterator

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.diagnosis.check import Check, Context, Explanation, Hypothesis
from rolltape.diagnosis.signals.subgroups import LOUDER, after_onsets, contrast

_FIX = (
    "Make the weight sync complete before sampling resumes: check that every tensor is loaded (tied and fused ones "
    "too), on every rank, and that both sides start from one checkpoint."
)
_MOST_CHECKPOINTS = 6


def find(case: Case) -> Explanation | None:
    return _digests(case) or _later_versions(case) or _mid_rollout(case)


def _digests(case: Case) -> Explanation | None:
    finding = case.finding("weights-differ")
    if not finding or digests_differ_by_lag(case):
        return None

    # A side whose updates changed nothing, while the other's did.
    stuck = [side.name for side in case.sides if any(event.details.get("changed") is False for event in side.events)]
    blame = finding.side or (stuck[0] if len(stuck) == 1 else None)

    # The versions before the first update are spared unless they differ too.
    tokens = case.lag == 0
    first = tokens & (case.versions <= 0)
    if (tokens & ~first).any() and case.agrees(first):
        tokens = tokens & ~first

    mean = case.mean(tokens)
    evidence = f"{finding.message} The mean |delta| there is {mean:.3g}."
    figures = {"mean_abs_diff": mean, "tokens": finding.tokens}
    return Explanation(blame or case.farther(tokens), evidence, _FIX, case.without(tokens), figures, certain=True)


def digests_differ_by_lag(case: Case) -> bool:
    """Whether the sides' digests differ only as they must, where the sides declare different weight versions."""
    finding = case.finding("weights-differ")
    return bool(finding and not finding.side and case.lag.any() and case.agrees(case.lag == 0))


def _later_versions(case: Case) -> Explanation | None:
    alike = case.lag == 0
    present = np.unique(case.versions[alike & case.usable])
    if len(present) < 2:
        return None

    for last_good in np.unique(np.quantile(present[:-1], [0, 0.5], method="lower")):
        later = alike & (case.versions > last_good)
        if found := contrast(case, later, alike & ~later):
            evidence = (
                f"The mean |delta| is {found.control:.3g} up to weight version {last_good}, "
                f"and {found.suspect:.3g} in {found.rollouts} sampled rollouts after it."
            )
            return Explanation(case.farther(found.tokens), evidence, _FIX, case.without(later), found.figures)
    return None


def _mid_rollout(case: Case) -> Explanation | None:
    after = after_onsets(case, case.lag == 0)
    rows, firsts = np.unique(case.rows[after], return_index=True)
    if len(rows) < 2 or case.divergent[after].sum() < 0.8 * case.divergent.sum():
        return None

    # If depth in the context decides, the same depths would not be sound in one rollout and broken in another.
    onset_depths = case.depths[after][firsts]
    sound = case.usable & ~after & (case.depths >= np.quantile(onset_depths, 0.25) + 8)
    broken = after & (case.depths <= case.depths[sound].max(initial=0))
    if sound.sum() < 20 or not case.agrees(sound) or case.level(broken) < LOUDER * case.level(sound):
        return None

    before = np.isin(case.rows, rows) & ~after
    evidence = (
        f"{len(rows)} sampled rollouts agree (mean |delta| {case.mean(before):.3g}) and then abruptly do not "
        f"({case.mean(after):.3g}), at different depths: the weights changed under them on one side."
    )
    figures = {"rollouts": len(rows), "before": case.mean(before), "after": case.mean(after)}

    # An update near either end of a rollout shows no onset.
    rest = case.without(~before & (case.lag == 0))
    return Explanation(case.farther(after), evidence, _FIX, rest, figures)


def hypotheses(context: Context) -> Iterator[Hypothesis]:
    if not context.checkpoints:
        return

    declared = np.maximum(context.side.versions[context.case.open], 0)
    if len(np.unique(declared)) > 1:
        yield Hypothesis("version_offset", -1, "runs one weight version behind the one that it declares", _FIX)

    nearest = sorted({0, *context.checkpoints}, key=lambda version: np.abs(declared - version).min())
    for version in nearest[:_MOST_CHECKPOINTS]:
        if (declared != version).any():
            name = context.checkpoints.get(version, "the model as it started")
            yield Hypothesis("version", version, f"holds the weights of version {version} ({name})", _FIX)


CHECK = Check("weights", "path", 70, find, hypotheses, groupings=("version",))
