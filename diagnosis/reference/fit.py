"""Finds the fewest hypotheses with which the reference reproduces one side's logprobs."""

from dataclasses import replace
from typing import Any

import numpy as np

from rolltape.analysis.noise.model import floor_at
from rolltape.diagnosis.case import Scores
from rolltape.diagnosis.check import Context, Hypothesis, all_checks
from rolltape.diagnosis.reference.rescore import MODEL_SETTINGS, Rescorer

# Accepted hypotheses, by the setting that each changes.
Accepted = dict[str, Hypothesis]

# A hypothesis must lower the misfit by this factor to be tried further, and by the second to be believed in the end.
_PROMISING = 0.97
_CONVINCING = 0.8
# Between a fitted value and a plain statement that do equally well, the plain one wins.
_FITTED_COST = 1.05
# The misfit that a sketch's histogram and float32 arithmetic leave.
_RESOLUTION = 2e-4
_ROUNDS = 8


def values_of(accepted: Accepted) -> dict[str, Any]:
    return {setting: hypothesis.value for setting, hypothesis in accepted.items()}


def without(accepted: Accepted, *settings: str) -> Accepted:
    return {setting: hypothesis for setting, hypothesis in accepted.items() if setting not in settings}


class Fit:
    def __init__(self, rescorer: Rescorer, side: Scores) -> None:
        self._rescorer = rescorer
        self._side = side
        self._counted = (rescorer.case.open & side.valid)[rescorer.tokens]
        self._observed = side.logprobs[rescorer.tokens][self._counted]
        self._scale = floor_at(np.exp(self._observed), 1.0)
        self._misfits: dict[str, float] = {}

    def best(self) -> Accepted:
        if not self._counted.any():
            return {}

        best = self._grow({})
        if best and not self._is_sound(best):
            # The best single hypothesis can be a compromise between two causes, and bar the way to both.
            best = min(best, self._grow({}, banned=next(iter(best))), key=self._cost)

        if not self._is_sound(best):
            # Sampler settings fitted to the wrong logits mislead, so other logits are also tried without them.
            others = [hypothesis for hypothesis in self._offered({}) if hypothesis.setting in MODEL_SETTINGS]
            if starts := [base | {other.setting: other} for other in others for base in ({}, best)]:
                best = min(best, self._grow(min(starts, key=self._cost)), key=self._cost)

        return self._prune(best)

    def _is_sound(self, accepted: Accepted) -> bool:
        """Whether rounding covers the misfit, so that no further pass through the model is spent on this side."""
        noise = self._rescorer.case.noise
        return self._misfit(self._prune(accepted)) < noise.slack * noise.body_of(self._side.engine) + 4 * _RESOLUTION

    def _grow(self, accepted: Accepted, banned: str | None = None) -> Accepted:
        for _ in range(_ROUNDS):
            if self._misfit(accepted) < 2 * _RESOLUTION:
                break

            best = min(self._neighbours(accepted, banned), key=self._cost, default=accepted)
            # Changing an accepted value adds no assumption, so any gain will do.
            needed = _PROMISING if len(best) > len(accepted) else 1
            if self._cost(best) >= needed * self._cost(accepted):
                break
            accepted = best
        return accepted

    def _neighbours(self, accepted: Accepted, banned: str | None) -> list[Accepted]:
        """With one sampler setting added, changed, swapped for another or dropped."""
        offered = [new for new in self._offered(accepted) if new.setting not in (*MODEL_SETTINGS, banned)]
        options = [accepted | {new.setting: new} for new in offered]

        # A plain statement, or another value of an accepted setting, may do the work of one fitted earlier.
        swaps = [new for new in offered if not new.fitted or new.setting in accepted]
        for old in accepted.values():
            if old.fitted:
                options += [without(accepted, old.setting) | {new.setting: new} for new in swaps]

        return options + [without(accepted, setting) for setting in accepted if setting not in MODEL_SETTINGS]

    def _prune(self, accepted: Accepted) -> Accepted:
        while accepted:
            simpler = min((without(accepted, setting) for setting in accepted), key=self._misfit)
            if self._misfit(accepted) < _CONVINCING * self._misfit(simpler):
                break
            accepted = simpler
        return accepted

    def _offered(self, accepted: Accepted) -> list[Hypothesis]:
        rescorer = self._rescorer
        context = Context(
            case=rescorer.case,
            side=self._side,
            settings=values_of(accepted),
            config=rescorer.facts["config"],
            generation_config=rescorer.facts["generation_config"],
            checkpoints=rescorer.checkpoints,
        )
        return [
            replace(hypothesis, code=check.code)
            for check in all_checks()
            if check.hypotheses
            for hypothesis in check.hypotheses(context)
        ]

    def _cost(self, accepted: Accepted) -> float:
        fitted = sum(hypothesis.fitted for hypothesis in accepted.values())
        return self._misfit(accepted) * _FITTED_COST**fitted * 1.01 ** len(accepted)

    def _misfit(self, accepted: Accepted) -> float:
        settings = values_of(accepted)
        key = repr(sorted(settings.items()))
        if key not in self._misfits:
            rescored = self._rescorer.rescore(self._side, settings)[self._counted]
            errors = np.abs(rescored - self._observed) / self._scale
            self._misfits[key] = float(np.minimum(errors, 2).mean()) + _RESOLUTION
        return self._misfits[key]
