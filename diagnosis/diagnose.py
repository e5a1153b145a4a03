"""Names the causes of a divergence: from the traces if they suffice, and otherwise with the reference's help."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rolltape.analysis.compare import Comparison
from rolltape.diagnosis.breakdown import Breakdown
from rolltape.diagnosis.case import Case
from rolltape.diagnosis.causes import unexplained
from rolltape.diagnosis.check import all_checks
from rolltape.diagnosis.reference.explain import with_reference
from rolltape.diagnosis.result import Diagnosis
from rolltape.diagnosis.sample import draw
from rolltape.diagnosis.signals.subgroups import levels
from rolltape.replayer.backends.reference.client import Reference
from rolltape.replayer.checkpoints import checkpoints_of
from rolltape.traces.errors import RolltapeError


def diagnose(
    comparison: Comparison,
    *,
    use_model: bool | Reference = True,
    model: str | None = None,
    weights: str | Sequence[str] | Mapping[int, str] = (),
    say: Callable[[str], None] | None = None,
) -> Diagnosis:
    """Explains why a comparison diverged.

    The model is loaded only if the traces leave a doubt, and never without `use_model`; pass an open `Reference`
    there to share one load among diagnoses. `model` says where it is, and `weights` where its checkpoints are.
    """
    if comparison.verdict != "diverged":
        return Diagnosis(comparison.verdict, [], reasons=comparison.summary.reasons)

    case = draw(comparison)
    checkpoints = checkpoints_of(weights, _versions_near(case), case.baseline.events)

    start = Breakdown(case)
    start.run(check for check in all_checks() if check.structural)
    breakdown = _completed(start)

    unasked = None if use_model else "it needs the model, which was not loaded"
    if use_model and not breakdown.certain:
        start.adopt_subgroups(breakdown)
        with Reference(say or (lambda text: None)) as own:
            reference = use_model if isinstance(use_model, Reference) else own
            try:
                breakdown = _completed(with_reference(start, reference, model, checkpoints))
            except RolltapeError as error:
                unasked = f"it needs the model: {str(error).rstrip('.')}"

    skipped = {} if breakdown.certain else _skipped(breakdown, unasked, bool(checkpoints))
    return Diagnosis(
        verdict=comparison.verdict,
        causes=breakdown.causes(),
        skipped=skipped,
        suspects=case.settings,
        sampled_rollouts=len(case.weights),
        sampled_tokens=len(case.rows),
        reasons=comparison.summary.reasons,
    )


def _completed(start: Breakdown) -> Breakdown:
    breakdown = start.copy()
    breakdown.run(check for check in all_checks() if check is not unexplained.CHECK)

    case = start.case
    groupings = {finding.grouping for finding in case.findings}
    if not breakdown.found and (by_rollout := list(levels(case, case.usable).values())):
        # The comparison can find a group that is louder than the rest, yet within the noise that the model allows.
        # The causes that show in such a group are then held to the noise of this pair's quieter rollouts.
        quiet = min(1, float(np.quantile(by_rollout, 0.25)) / case.noise.slack)
        breakdown.case = replace(case, floor=case.floor * quiet)
        breakdown.run(check for check in all_checks() if groupings & set(check.groupings))
        breakdown.case = replace(breakdown.case, floor=case.floor)

    breakdown.run([unexplained.CHECK])

    if not breakdown.found:
        breakdown.add(unexplained.CHECK, unexplained.remainder(case))
    return breakdown


def _versions_near(case: Case) -> list[int]:
    present = np.union1d(case.baseline.versions, case.candidate.versions).tolist()
    return sorted({0} | {max(version + step, 0) for version in present for step in (-1, 0, 1)})


def _skipped(breakdown: Breakdown, unasked: str | None, has_checkpoints: bool) -> dict[str, str]:
    skipped = {} if has_checkpoints else {"weights": "scoring under each checkpoint needs --weights"}
    for check in all_checks():
        if check.lacks and (lack := check.lacks(breakdown.case)):
            skipped[check.code] = lack
        elif unasked and (check.hypotheses or check.code == "numerics"):
            skipped[check.code] = f"only the traces were tested; for the rest {unasked}"

    proven = {part.check.code for part in breakdown.found if part.certain}
    return {code: why for code, why in skipped.items() if code not in proven}
