"""The engines agree, but the two sides scored the tokens under different weight versions, and say so."""

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.diagnosis.check import Check, Finding


def find(case: Case) -> Finding | None:
    lagged = case.usable & (case.lag > 0)
    if case.agrees(lagged) or case.level(lagged) < 1.5 * case.level(~lagged):
        return None
    lags = np.unique(case.lag[case.usable])
    shown = lags[np.unique(np.linspace(0, len(lags) - 1, 4).astype(int))]
    figures = {f"lag_{lag}": case.mean(case.lag == lag) for lag in shown}
    by_lag = ", ".join(f"{mean:.3g} at {lag}" for lag, mean in zip(shown, figures.values(), strict=True))
    is_baseline = (case.baseline.versions < case.candidate.versions)[lagged].mean() > 0.5
    older = (case.baseline if is_baseline else case.candidate).name
    evidence = f"The {older} used older weights. By the gap in weight versions, the mean |delta| is {by_lag}."
    fix = "This is off-policy data, not an engine fault: lower the allowed lag, or correct it with importance weights."
    # Without tokens at lag 0, nothing shows that the engines agree.
    return Finding(older, evidence, fix, case.without(lagged), figures, certain=bool(lags[0] == 0))


def lacks(case: Case) -> str | None:
    if any((side.versions < 0).all() for side in case.sides):
        return "it needs weight versions on both sides; record the engine, and pass TrainerLog's weight_version"
    return None


CHECK = Check("policy-lag", "objective", 100, find, by_subgroups=True, lacks=lacks)
