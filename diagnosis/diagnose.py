"""Names the causes of a divergence: from the traces if they suffice, and otherwise with the reference's help."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rolltape.analysis.compare import Comparison
from rolltape.diagnosis.case import Case
from rolltape.diagnosis.causes import unexplained
from rolltape.diagnosis.check import all_checks
from rolltape.diagnosis.inquiry import Inquiry
from rolltape.diagnosis.result import Diagnosis
from rolltape.diagnosis.sample import draw
from rolltape.diagnosis.third_opinion import ThirdOpinion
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
        return Diagnosis(comparison.verdict, [])
    case = draw(comparison)
    checkpoints = checkpoints_of(weights, _versions_near(case), case.baseline.events)
    start = Inquiry(case)
    start.run(check for check in all_checks() if check.structural)
    inquiry, unasked = _completed(start), None
    if not inquiry.certain and not use_model:
        unasked = "it needs the model, which was not loaded"
    elif not inquiry.certain:
        start.adopt_subgroups(inquiry)
        with Reference(say or (lambda text: None)) as own:
            reference = use_model if isinstance(use_model, Reference) else own
            try:
                inquiry = _completed(ThirdOpinion(reference, model, checkpoints).apply(start))
            except RolltapeError as error:
                unasked = f"it needs the model: {str(error).rstrip('.')}"
    skipped = {} if inquiry.certain else _skipped(inquiry, unasked, bool(checkpoints))
    return Diagnosis(comparison.verdict, inquiry.causes(), skipped, case.settings, len(case.weights), len(case.rows))


def _completed(start: Inquiry) -> Inquiry:
    inquiry = start.copy()
    inquiry.run(all_checks())
    if not inquiry.found:
        # The verdict rests on all the tokens, and can see a fault that is too faint to stand out in a sample.
        inquiry.case = replace(inquiry.case, floor=inquiry.case.floor / 3)
        inquiry.run(all_checks())
    if not inquiry.found:
        inquiry.add(unexplained.CHECK, unexplained.remainder(start.case))
    return inquiry


def _versions_near(case: Case) -> list[int]:
    versions = np.unique(np.concatenate([side.versions for side in case.sides]))
    return sorted({0} | {int(near) for near in np.concatenate([versions - 1, versions, versions + 1]) if near >= 0})


def _skipped(inquiry: Inquiry, unasked: str | None, has_checkpoints: bool) -> dict[str, str]:
    skipped = {} if has_checkpoints else {"weights": "scoring under each checkpoint needs --weights"}
    for check in all_checks():
        if lack := check.lacks and check.lacks(inquiry.case):
            skipped[check.code] = lack
        elif unasked and (check.hypotheses or check.code == "numerics"):
            skipped[check.code] = f"only the traces were tested; for the rest {unasked}"
    proven = {step.check.code for step in inquiry.found if step.certain}
    return {code: why for code, why in skipped.items() if code not in proven}
