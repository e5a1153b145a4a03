"""What is left above the noise floor."""

from rolltape.diagnosis.case import Case
from rolltape.diagnosis.check import Check, Explanation
from rolltape.diagnosis.signals.subgroups import concentration

_FIX = (
    "Run rolltape bisect between the two engines. If the weights may differ, pass the checkpoints with --weights; "
    "if the traces lack top-k logprobs, record them."
)


def find(case: Case) -> Explanation | None:
    return None if case.agrees() else remainder(case)


def remainder(case: Case) -> Explanation:
    above = int(case.divergent.sum())
    evidence = (
        f"No known cause fits a mean |delta| of {case.mean():.3g}, "
        f"with {above:,} of {case.usable.sum():,} sampled tokens above the noise floor.{concentration(case)}"
    )
    return Explanation(case.farther(), evidence, _FIX, case.without(case.open), {"mean_abs_diff": case.mean()})


CHECK = Check("unexplained", None, 1000, find)
