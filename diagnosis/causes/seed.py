"""Two free runs draw different tokens from distributions that agree."""

import numpy as np

from rolltape.analysis.noise.model import dtype_of, floor_at, lower_probability, prior
from rolltape.diagnosis.case import Case
from rolltape.diagnosis.check import Check, Explanation, explain_ids
from rolltape.diagnosis.signals.ids import are_retokenised, forks_of
from rolltape.traces.columns import Array
from rolltape.traces.rollout import Rollout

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

    at_forks = np.concatenate([_floors_apart(case, *pairs[fork.row], fork.position) for fork in forks])
    if len(at_forks) and np.median(at_forks) > 1:
        return None

    middle = np.median([fork.position for fork in forks])
    evidence = (
        f"{len(forks)} of {len(pairs)} sampled rollouts fork, at a median position of {middle:.0f}. "
        f"The distributions agree on the {case.usable.sum():,} tokens before the forks "
        f"(mean |delta| {case.mean():.3g}) and on {len(at_forks)} top-k entries at them."
    )
    return explain_ids(case, "both", evidence, _FIX, [fork.row for fork in forks], forks[0].position)


def _floors_apart(case: Case, baseline: Rollout, candidate: Rollout, position: int) -> Array:
    """|delta| over the noise floor, for the tokens that both sides list at the fork."""
    if baseline.top_ids is None or candidate.top_ids is None:
        return np.empty(0)
    assert baseline.top_logprobs is not None and candidate.top_logprobs is not None
    _, here, there = np.intersect1d(baseline.top_ids[position], candidate.top_ids[position], return_indices=True)
    listed = np.stack([baseline.top_logprobs[position, here], candidate.top_logprobs[position, there]])
    ours, theirs = listed[:, np.isfinite(listed).all(0)]
    known = [prior()["unknown"][dtype_of(side.engine)] for side in case.sides]
    scale = max(1e-3, *(each.body * each.tail for each in known)) / (baseline.sampling.get("temperature") or 1)
    floors: Array = np.abs(theirs - ours) / floor_at(lower_probability(ours, theirs), scale)
    return floors


CHECK = Check("seed", "path", 95, find)
