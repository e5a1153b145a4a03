"""The engines agree, but the two sides scored the tokens under different weight versions, and say so."""

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.diagnosis.causes.weights import digests_differ_by_lag
from rolltape.diagnosis.check import Check, Explanation

_FIX = "This is off-policy data, not an engine fault: lower the allowed lag, or correct it with importance weights."


def find(case: Case) -> Explanation | None:
    lagged = case.usable & (case.lag > 0)
    is_louder = not case.agrees(lagged) and case.level(lagged) >= 1.5 * case.level(~lagged)
    if not (is_louder or digests_differ_by_lag(case)):
        return None

    lags = np.unique(case.lag[case.usable])
    shown = lags[np.linspace(0, len(lags) - 1, 4).astype(int)]
    means = {lag: case.mean(case.lag == lag) for lag in shown}

    is_baseline = (case.baseline.versions < case.candidate.versions)[lagged].mean() > 0.5
    older = case.baseline if is_baseline else case.candidate
    by_lag = ", ".join(f"{mean:.3g} at {lag}" for lag, mean in means.items())
    evidence = f"The {older.name} used older weights. By the gap in weight versions, the mean |delta| is {by_lag}."
    figures = {f"lag_{lag}": mean for lag, mean in means.items()}

    # Without tokens at lag 0, nothing shows that the engines agree.
    return Explanation(older.name, evidence, _FIX, case.without(lagged), figures, certain=0 in means)


def lacks(case: Case) -> str | None:
    if any((side.versions < 0).all() for side in case.sides):
        return "it needs weight versions on both sides; record the engine, and pass TrainerLog's weight_version"
    return None


CHECK = Check("policy-lag", "objective", 100, find, by_subgroups=True, lacks=lacks, groupings=("version",))
