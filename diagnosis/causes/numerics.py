"""Rounding in kernels, above the noise floor: no sign, no pattern, and low precision to blame."""

import numpy as np

from rolltape.analysis.noise.model import dtype_scale
from rolltape.analysis.noise.precision import arithmetic
from rolltape.diagnosis.case import Case, Scores
from rolltape.diagnosis.check import Check, Finding
from rolltape.diagnosis.result import Side
from rolltape.diagnosis.subgroups import concentration, levels

# The `Case.level` of bfloat16 beyond which even poor kernels are an unlikely story, unless something is quantised.
_PLAUSIBLE = 1.0
_QUANTISED = {"model_config.quantization": (None,), "cache_config.cache_dtype": (None, "auto")}


def find(case: Case) -> Finding | None:
    among = case.usable & (case.lag == 0)
    rounding = [side for side in case.sides if arithmetic(side.engine) != "float32" or _is_quantised(side)]
    if case.agrees(among) or not rounding:
        return None
    higher = float((case.delta[among & (case.delta != 0)] > 0).mean())
    by_rollout = list(levels(case, among).values()) or [0.0]
    is_everywhere = np.median(by_rollout) > 0.4 * case.level(among)
    coarsest = max(dtype_scale(arithmetic(side.engine)) for side in rounding)
    is_plausible = case.level(among) < _PLAUSIBLE * coarsest / dtype_scale("bfloat16") or any(
        map(_is_quantised, case.sides)
    )
    if not (is_everywhere and is_plausible and 0.3 < higher < 0.7):
        return None
    evidence = f"A mean |delta| of {case.mean(among):.3g} has no sign ({higher:.0%} positive) and is in most rollouts."
    evidence += concentration(case)
    figures = {"mean_abs_diff": case.mean(among), "positive": higher}
    side: Side = rounding[0].name if len(rounding) == 1 else "unknown"
    if case.reference is not None:
        baseline, candidate = case.distances(among)
        side = case.farther(among)
        if side in ("baseline", "candidate") and side not in [suspect.name for suspect in rounding]:
            return None
        evidence += f" From the reference, the baseline is {baseline:.3g} away and the candidate {candidate:.3g}."
        figures |= {"baseline_distance": baseline, "candidate_distance": candidate}
    who = f"the {side}" if side in ("baseline", "candidate") else "both sides"
    in_tf32 = any(arithmetic(one.engine) != one.engine.dtype for one in rounding)
    setting = "dtype=float32" + (" and TRITON_F32_DEFAULT=ieee, without which a GPU uses TF32" if in_tf32 else "")
    fix = f"Run {who} with {setting}. If the mismatch goes, try another build or attention back end; "
    fix += "if it stays, the weights differ."
    if suspects := case.settings_like("quantization", "cache_dtype", "attention_backend", "parallel_size"):
        fix += f" These differ: {', '.join(suspects)}."
    return Finding(side, evidence, fix, case.without(among), figures)


def _is_quantised(side: Scores) -> bool:
    return any(side.engine.config.get(name) not in plain for name, plain in _QUANTISED.items())


CHECK = Check("numerics", "path", 90, find)
