"""What is left above the noise, or what the comparison found and no cause accounts for."""

from rolltape.diagnosis.case import CAP, Case
from rolltape.diagnosis.check import Check, Explanation
from rolltape.diagnosis.signals.subgroups import concentration

_FIX = (
    "Run rolltape bisect between the two engines. If the weights may differ, pass the checkpoints with --weights; "
    "if the traces lack top-k logprobs, record them."
)
_CRASH_FIX = "Read the engine's error in the replay's output, and replay on the last release that worked."


def find(case: Case) -> Explanation | None:
    if not case.agrees():
        return remainder(case)

    if crash := case.finding("crash"):
        figures = {"rollouts": float(crash.rollouts)}
        return Explanation("candidate", crash.message, _CRASH_FIX, case, figures, True, CAP * crash.rollouts)
    return None


def remainder(case: Case) -> Explanation:
    sentences = [finding.message for finding in case.findings if finding.code not in ("weights-differ", "stale-cache")]
    sentences.append(
        f"No known cause fits a mean |delta| of {case.mean():.3g}, "
        f"with {case.divergent.sum():,} of {case.usable.sum():,} sampled tokens divergent.{concentration(case)}"
    )
    figures = {"mean_abs_diff": case.mean()}
    return Explanation(case.farther(), " ".join(sentences), _FIX, case.without(case.open), figures)


CHECK = Check("unexplained", None, 1000, find)
