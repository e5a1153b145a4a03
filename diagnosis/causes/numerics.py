"""Rounding in kernels, above the noise floor: no sign, no pattern, and low precision to blame."""

import re

import numpy as np

from rolltape.analysis.noise.model import dtype_of, prior
from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.check import Check, Explanation
from rolltape.diagnosis.fixes import fixes_for
from rolltape.diagnosis.result import Blame
from rolltape.diagnosis.signals.subgroups import concentration, levels
from rolltape.traces.engine import NUMERICS

# The `Case.level` of bfloat16 beyond which even poor kernels are an unlikely story, unless something is quantised.
_PLAUSIBLE = 1.0


def find(case: Case) -> Explanation | None:
    among = case.usable & (case.lag == 0)
    rounding = [side for side in case.sides if side.engine.arithmetic != "float32" or _is_quantised(side)]
    if case.agrees(among) or not rounding:
        return None

    higher = float((case.delta[among & (case.delta != 0)] > 0).mean())
    is_everywhere = np.median(list(levels(case, among).values()) or [0]) > 0.4 * case.level(among)
    known = prior()["unknown"]
    coarsest = max(known[dtype_of(side.engine)].body for side in rounding) / known["bfloat16"].body
    is_plausible = case.level(among) < _PLAUSIBLE * coarsest or any(map(_is_quantised, rounding))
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
