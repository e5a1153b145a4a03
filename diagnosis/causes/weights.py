"""The two sides hold different weights where they claim the same."""

from collections.abc import Iterator

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.check import Check, Context, Explanation, Hypothesis
from rolltape.diagnosis.signals.subgroups import after_onsets, contrast

_FIX = (
    "Make the weight sync complete before sampling resumes: check that every tensor is loaded (tied and fused ones "
    "too), on every rank, and that both sides start from one checkpoint."
)
_MOST_CHECKPOINTS = 6


def find(case: Case) -> Explanation | None:
    return _digests(case) or _later_versions(case) or _mid_rollout(case)


def _digests(case: Case) -> Explanation | None:
    ours, theirs = map(_digests_by_version, case.sides)
    differing = [version for version in ours if theirs.get(version, ours[version]) != ours[version]]
    tokens = (case.lag == 0) & np.isin(np.maximum(case.baseline.versions, 0), differing)
    one_in_float16 = sum(side.engine.dtype == "float16" for side in case.sides) == 1
    if one_in_float16 or case.agrees(tokens):
        return None

    first, mean = min(differing), case.mean(tokens)
    evidence = (
        f"The weights' digests differ at version {first} ({ours[first]} against {theirs[first]}), "
        f"and there the mean |delta| is {mean:.3g}."
    )
    return Explanation(case.farther(tokens), evidence, _FIX, case.without(tokens), {"mean_abs_diff": mean}, True)


def _digests_by_version(side: Scores) -> dict[int, str]:
    digests = {0: side.engine.weights_digest}
    for event in side.events:
        if event.kind == "weights":
            digests[event.weight_version] = event.details.get("weights_digest")
    return {version: digest for version, digest in digests.items() if digest}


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
    if sound.sum() < 20 or case.level(broken) < 3 * case.level(sound):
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


CHECK = Check("weights", "path", 70, find, hypotheses)
