"""Two free runs draw different tokens from distributions that agree."""

import numpy as np

from rolltape.diagnosis.case import Case
from rolltape.diagnosis.check import Check, Explanation, explain_ids
from rolltape.diagnosis.signals.ids import are_retokenised, forks_of

_FIX = "One seed gives different text on different engines. Replay with --mode forced, or compare with --free."


def find(case: Case) -> Explanation | None:
    forks = [fork for fork in forks_of(case) if not fork.is_gap]
    if are_retokenised(forks):
        return None

    pairs = case.pairs
    same_prompt = [np.array_equal(one.prompt_token_ids, other.prompt_token_ids) for one, other in pairs]
    forks = [fork for fork in forks if same_prompt[fork.row]]
    if not forks or not case.agrees():
        return None

    rows = [fork.row for fork in forks]
    if np.median(case.fork_severities[rows]) >= 1:
        return None

    middle = np.median([fork.position for fork in forks])
    evidence = (
        f"{len(forks)} of {len(pairs)} sampled rollouts fork, at a median position of {middle:.0f}. "
        f"The distributions agree on the {case.usable.sum():,} tokens before the forks "
        f"(mean |delta| {case.mean():.3g}), and nothing shows that they differ at them."
    )
    return explain_ids(case, "both", evidence, _FIX, rows, forks[0].position)


CHECK = Check("seed", "path", 95, find)
