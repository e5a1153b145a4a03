"""The two sides hold different weights where they claim the same."""

from collections.abc import Iterator

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.check import Check, Context, Finding, Hypothesis
from rolltape.diagnosis.subgroups import contrast, onsets

_FIX = (
    "Make the weight sync complete before sampling resumes: check that every tensor is loaded (tied and fused ones "
    "too), on every rank, and that both sides start from one checkpoint."
)
_MOST_CHECKPOINTS = 6


def find(case: Case) -> Finding | None:
    return _digests(case) or _later_versions(case) or _mid_rollout(case)


def _digests(case: Case) -> Finding | None:
    ours, theirs = map(_digests_by_version, case.sides)
    differing = [version for version in ours if theirs.get(version, ours[version]) != ours[version]]
    tokens = (case.lag == 0) & np.isin(np.maximum(case.baseline.versions, 0), differing)
    in_float16 = sum(side.engine.dtype == "float16" for side in case.sides) == 1
    if in_float16 or case.agrees(tokens):
        return None
    evidence = (
        f"The weights' digests differ at version {min(differing)} ({ours[min(differing)]} against "
        f"{theirs[min(differing)]}), and there the mean |delta| is {case.mean(tokens):.3g}."
    )
    figures = {"mean_abs_diff": case.mean(tokens)}
    return Finding(case.farther(tokens), evidence, _FIX, case.without(tokens), figures, certain=True)


def _digests_by_version(side: Scores) -> dict[int, str]:
    digests = {
        event.weight_version: event.details.get("weights_digest") for event in side.events if event.kind == "weights"
    }
    return {version: digest for version, digest in ({0: side.engine.weights_digest} | digests).items() if digest}


def _later_versions(case: Case) -> Finding | None:
    versions, alike = np.maximum(case.baseline.versions, case.candidate.versions), case.lag == 0
    present = np.unique(versions[alike & case.usable])
    if len(present) < 2:
        return None
    for last_good in np.unique(np.quantile(present[:-1], [0, 0.5], method="lower")):
        later = alike & (versions > last_good)
        if found := contrast(case, later, alike & ~later):
            evidence = (
                f"The mean |delta| is {found.control:.3g} up to weight version {last_good}, "
                f"and {found.suspect:.3g} in {found.rollouts} sampled rollouts after it."
            )
            return Finding(case.farther(found.tokens), evidence, _FIX, case.without(later), found.figures)
    return None


def _mid_rollout(case: Case) -> Finding | None:
    starts = onsets(case, case.lag == 0)
    indices = list(starts.values())
    after = np.arange(len(case.rows)) >= case.by_token(
        [starts.get(r, len(case.rows)) for r in range(len(case.weights))]
    )
    if len(starts) < 2 or case.divergent[after].sum() < 0.8 * case.divergent.sum():
        return None
    # If depth in the context decides, the same depths would not be sound in one rollout and broken in another.
    sound = case.usable & ~after & (case.depths >= np.quantile(case.depths[indices], 0.25) + 8)
    broken = after & (case.depths <= case.depths[sound].max(initial=0))
    if sound.sum() < 20 or case.level(broken) < 3 * case.level(sound):
        return None
    before = np.isin(case.rows, list(starts)) & ~after
    evidence = (
        f"{len(starts)} sampled rollouts agree (mean |delta| {case.mean(before):.3g}) and then abruptly do not "
        f"({case.mean(after):.3g}), at different depths: the weights changed under them on one side."
    )
    figures = {"rollouts": len(starts), "before": case.mean(before), "after": case.mean(after)}
    # An update near either end of a rollout shows no onset.
    rest = case.without(~before & (case.lag == 0))
    return Finding(case.farther(after), evidence, _FIX, rest, figures)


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
