"""The temperature or the penalties that one side applied are not the declared ones."""

from collections.abc import Iterator

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.diagnosis.check import Check, Context, Finding, Hypothesis
from rolltape.diagnosis.fixes import PASS_EXPLICITLY
from rolltape.diagnosis.gaps import rescaled, shared
from rolltape.diagnosis.repeats import occurrences
from rolltape.diagnosis.sharpness import flatness
from rolltape.diagnosis.trials import trials

_GRIDS: dict[str, list[float]] = {
    "temperature": [tenths / 10 for tenths in range(2, 21)],
    "repetition_penalty": [1, 1.02, 1.05, 1.1, 1.2, 1.3, 1.5],
    "presence_penalty": [0, 0.1, 0.3, 0.5, 1, 1.5, 2],
    "frequency_penalty": [0, 0.1, 0.3, 0.5, 1, 2],
}


def find(case: Case) -> Finding | None:
    return _temperature(case) or _penalty(case)


def _temperature(case: Case) -> Finding | None:
    both = shared(case, case.candidate)
    if (stretch := both.stretch()) is not None:
        if not both.is_stretched():
            return None
        rest = rescaled(case, case.candidate, 1 / stretch)
        evidence = (
            f"The candidate's top-k gaps are {stretch:.3f} times the baseline's: the temperatures differ by that."
        )
    elif flatter := [side for side in case.sides if (flatness(case, side) or 1) < 0.97]:
        rest = case.without(case.usable)
        evidence = f"The {flatter[0].name}'s likely tokens are less likely and its unlikely ones more: it is hotter."
    else:
        return None
    fix = f"Use one temperature on both sides. If one side is at 1, it may report raw logprobs. {PASS_EXPLICITLY}"
    return Finding("unknown", evidence, fix, rest, {"gap_ratio": stretch} if stretch else {})


def _penalty(case: Case) -> Finding | None:
    """A penalty only lowers repeated tokens, so every other token gains."""
    counts, in_prompt = (values[:, 0] for values in occurrences(case, case.token_ids[:, None]))
    # Large enough to have a sign, whatever the dtype.
    moved = np.abs(case.delta) > np.maximum(0.4 * case.floor, min(0.5 * case.mean(), 0.2))
    for side, sign in zip(case.sides, (-1, 1), strict=True):
        gained = sign * case.delta > 0
        for repeated in ((counts > 0) | in_prompt, counts > 0):
            new, old = moved & ~repeated, moved & repeated
            if min(new.sum(), old.sum()) < 10 or gained[new].mean() < 0.93 or gained[old].mean() > 0.4:
                continue
            figures = {"new_tokens_raised": gained[new].mean(), "repeated_tokens_lowered": 1 - gained[old].mean()}
            evidence = (
                f"Of the tokens that differ, the {side.name} raises {gained[new].mean():.0%} of the new ones and "
                f"lowers {1 - gained[old].mean():.0%} of the repeated ones: only it applies a penalty."
            )
            fix = f"Set repetition_penalty=1, presence_penalty=0 and frequency_penalty=0. {PASS_EXPLICITLY}"
            return Finding(side.name, evidence, fix, case.without(case.usable), figures)
    return None


def hypotheses(context: Context) -> Iterator[Hypothesis]:
    for name, grid in _GRIDS.items():
        yield from trials(context, name, grid, steps=[0.01, 0.02, 0.05, 0.1])


CHECK = Check("sampling-params", "meaning", 40, find, hypotheses)
