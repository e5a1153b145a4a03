"""Rounding in kernels, above the noise floor: no sign, no pattern, and low precision to blame."""

import re

import numpy as np

from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.check import Check, Explanation
from rolltape.diagnosis.fixes import fixes_for
from rolltape.diagnosis.result import Blame
from rolltape.diagnosis.signals.subgroups import concentration, levels
from rolltape.traces.engine import NUMERICS

# Beyond this many times the healthy noise, even poor kernels are an unlikely story.
_POOREST = 6


def find(case: Case) -> Explanation | None:
    among = case.usable & (case.lag == 0)
    rounding = [side for side in case.sides if side.engine.arithmetic != "float32" or _is_quantised(side)]
    if not rounding or not among.any():
        return None

    # Rounding has no direction and no address, so it is not what the comparison found in some group alone.
    is_located = any(finding.code in ("bias", "spread") for finding in case.findings)
    usual_level = np.median(list(levels(case, among).values()) or [0])
    is_loud = usual_level > case.noise.slack and not case.agrees(among)
    is_found = case.finding("spread", "harmful") and not case.lag.any()
    if not is_found and (is_located or not is_loud):
        return None

    higher = (case.delta[among] > 0).sum() / max(1, np.count_nonzero(case.delta[among]))
    is_everywhere = usual_level > 0.4 * case.level(among)

    # By the dtype's own noise, whatever a control shows.
    noise = case.noise
    is_plausible = case.level(among) * noise.body < _POOREST * noise.own_body or any(map(_is_quantised, rounding))
    if not (is_everywhere and is_plausible and 0.3 < higher < 0.7):
        return None

    evidence = f"A mean |delta| of {case.mean(among):.3g} has no sign ({higher:.0%} positive) and is in most rollouts."
    evidence += concentration(case)
    figures = {"mean_abs_diff": case.mean(among), "positive": higher}
    blame: Blame = rounding[0].name if len(rounding) == 1 else "unknown"

    if case.reference is not None:
        blame = case.farther(among)
        if len(rounding) == 1 and blame == case.other(rounding[0]).name:
            return None

        baseline, candidate = case.distances(among)
        evidence += f" From the reference, the baseline is {baseline:.3g} away and the candidate {candidate:.3g}."
        figures |= {"baseline_distance": baseline, "candidate_distance": candidate}

    return Explanation(blame, evidence, _fix(case, blame, rounding), case.without(among), figures)


def _fix(case: Case, blame: Blame, rounding: list[Scores]) -> str:
    who = f"the {blame}" if blame in ("baseline", "candidate") else "both sides"
    fix = f"Run {who} with dtype=float32"
    if in_tf32 := [side for side in rounding if side.engine.uses_tf32]:
        fix += f" and {fixes_for(*in_tf32).without_tf32}, without which a GPU uses TF32"
    fix += ". If the mismatch goes, try another build or attention back end; if it stays, the weights differ."

    if suspects := [name for name in case.settings if re.search(NUMERICS, name)]:
        fix += f" These differ: {', '.join(suspects)}."
    return fix


def _is_quantised(side: Scores) -> bool:
    return bool(side.engine.quantization or side.engine.kv_cache_dtype)


CHECK = Check("numerics", "path", 90, find)
