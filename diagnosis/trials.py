"""Hypotheses that a sampling parameter had another value than the declared one."""

from collections.abc import Iterable, Iterator

from rolltape.diagnosis.check import Context, Hypothesis
from rolltape.diagnosis.fixes import PASS_EXPLICITLY, processed_fix
from rolltape.replayer.backends.sampling import NEUTRAL

_RANGES = {"temperature": (0.01, 5), "top_p": (0.01, 1), "top_k": (-1, 128), "min_p": (0, 1)}


def trials(
    context: Context, name: str, grid: Iterable[float], steps: list[float], fix: str | None = None
) -> Iterator[Hypothesis]:
    """Round values and the model's default at first; once a value is accepted, its neighbours too."""
    declared = {rollout.sampling.get(name, NEUTRAL.get(name)) for rollout in context.case.baseline.rollouts}
    default = context.facts["generation_config"].get(name)
    likely = [default, context.side.rollouts[0].sampling.get(name)]
    values = [*grid, *(value for value in likely if isinstance(value, int | float))]
    if name in context.settings:
        values += [context.settings[name] + sign * step for step in steps for sign in (-1, 1)]
    low, high = _RANGES.get(name, (-2, 3))
    shown = " or ".join(sorted("none" if value is None else f"{value:g}" for value in declared)[:3])
    for value in sorted({round(float(value), 3) for value in values}):
        if low <= value <= high and declared != {value}:
            origin = ", the value in generation_config.json," if value == default else ""
            claim = f"applies {name}={value:g}{origin} where the rollouts declare {shown}"
            remedy = (
                fix or f"Use the same {name} on both sides: the {context.side.name} has {value:g}. {PASS_EXPLICITLY}"
            )
            is_off = value == NEUTRAL.get(name)
            is_raw = is_off and context.side.engine.logprobs_mode == "raw_logprobs"
            yield Hypothesis(name, value, claim, processed_fix(context.side) if is_raw else remedy, fitted=not is_off)
