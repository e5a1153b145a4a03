"""Finds the fewest hypotheses with which the reference reproduces one side's logprobs."""

from typing import Any

import numpy as np

from rolltape.analysis.noise.precision import arithmetic
from rolltape.diagnosis.case import Scores
from rolltape.diagnosis.check import Check, Context, Hypothesis, all_checks
from rolltape.diagnosis.witness import MODEL_SETTINGS, Witness

# Accepted hypotheses, by the setting that each changes.
Account = dict[str, tuple[Check, Hypothesis]]

# A step must lower the misfit by this factor to be tried further, and by the second to be believed in the end.
_PROMISING = 0.97
_CONVINCING = 0.8
# Between a fitted value and a plain statement that do equally well, the plain one wins.
_FITTED_COST = 1.05
# The misfit that a sketch's histogram and float32 arithmetic leave.
_RESOLUTION = 2e-4
# Misfits at which a side is plainly sound, so that no pass through the model is spent on it.
_SOUND = {"float32": 1e-3, None: 0.09}
_ROUNDS = 8


def settings_of(account: Account) -> dict[str, Any]:
    return {name: hypothesis.value for name, (_, hypothesis) in account.items()}


class Fit:
    def __init__(self, witness: Witness, side: Scores) -> None:
        self._witness, self._side = witness, side
        self._counted = (witness.case.open & side.valid)[witness.indices]
        self._observed = side.logprobs[witness.indices][self._counted]
        # Errors in logits move a logprob in proportion to 1 - p.
        self._scale = 1.02 - np.exp(self._observed)
        self._misfits: dict[str, float] = {}

    def account(self) -> Account:
        if not self._counted.any():
            return {}
        account = self._grow({})
        if account and not self._is_sound(account):
            # The best single step can be a compromise between two causes, and bar the way to both.
            account = min(account, self._grow({}, banned=next(iter(account))), key=self._cost)
        if not self._is_sound(account):
            # Sampler settings fitted to the wrong logits mislead, so other logits are also tried without them.
            variants = [base | step for step in self._steps({}, of_model=True) for base in ({}, account)]
            if variants:
                account = min(account, self._grow(min(variants, key=self._cost)), key=self._cost)
        return self._prune(account)

    def _is_sound(self, account: Account) -> bool:
        return self._misfit(self._prune(account)) < _SOUND.get(arithmetic(self._side.engine), _SOUND[None])

    def _grow(self, account: Account, banned: str | None = None) -> Account:
        for _ in range(_ROUNDS):
            if self._misfit(account) < 2 * _RESOLUTION:
                break
            steps = [step for step in self._steps(account, of_model=False) if banned not in step]
            options = [account | step for step in steps]
            # A plain statement, or another value of an accepted setting, may do the work of one fitted earlier.
            swaps = [step for step in steps if not _count_fitted(step) or step.keys() <= account.keys()]
            fitted = [name for name, (_, hypothesis) in account.items() if hypothesis.fitted]
            options += [_without(account, name) | step for name in fitted for step in swaps]
            options += [_without(account, name) for name in account if name not in MODEL_SETTINGS]
            best = min(options, key=self._cost, default=account)
            # Changing an accepted value adds no assumption, so any gain will do.
            if self._cost(best) >= self._cost(account) * (_PROMISING if len(best) > len(account) else 1):
                break
            account = best
        return account

    def _prune(self, account: Account) -> Account:
        while account:
            simpler = min((_without(account, name) for name in account), key=self._misfit)
            if self._misfit(account) < _CONVINCING * self._misfit(simpler):
                break
            account = simpler
        return account

    def _steps(self, account: Account, of_model: bool) -> list[Account]:
        witness = self._witness
        context = Context(witness.case, self._side, settings_of(account), witness.facts, witness.checkpoints)
        return [
            {hypothesis.setting: (check, hypothesis)}
            for check in all_checks()
            for hypothesis in (check.hypotheses(context) if check.hypotheses else ())
            if (hypothesis.setting in MODEL_SETTINGS) == of_model
        ]

    def _cost(self, account: Account) -> float:
        return self._misfit(account) * _FITTED_COST ** _count_fitted(account) * 1.01 ** len(account)

    def _misfit(self, account: Account) -> float:
        settings = settings_of(account)
        key = repr(sorted(settings.items()))
        if key not in self._misfits:
            errors = np.abs(self._witness.predict(self._side, settings)[self._counted] - self._observed)
            self._misfits[key] = float(np.minimum(errors / self._scale, 2).mean()) + _RESOLUTION
        return self._misfits[key]


def _count_fitted(account: Account) -> int:
    return sum(hypothesis.fitted for _, hypothesis in account.values())


def _without(account: Account, name: str) -> Account:
    return {other: entry for other, entry in account.items() if other != name}
