"""Two free runs draw different tokens from distributions that agree."""

import numpy as np

from rolltape.analysis.noise.model import noise_floor
from rolltape.analysis.noise.precision import arithmetic
from rolltape.diagnosis.case import Case
from rolltape.diagnosis.check import Check, Finding, ids_finding
from rolltape.diagnosis.partings import are_retokenised, partings
from rolltape.traces.columns import Array
from rolltape.traces.rollout import Rollout


def find(case: Case) -> Finding | None:
    pairs = list(zip(case.baseline.rollouts, case.candidate.rollouts, strict=True))
    replaced = [parting for parting in partings(case) if not parting.is_gap]
    forks = {
        parting.row: parting.position
        for parting in replaced
        if np.array_equal(pairs[parting.row][0].prompt_token_ids, pairs[parting.row][1].prompt_token_ids)
    }
    if not forks or are_retokenised(replaced) or not case.agrees():
        return None
    at_forks = np.concatenate([_floors_apart(case, *pairs[row], position) for row, position in forks.items()])
    if len(at_forks) and np.median(at_forks) > 1:
        return None
    evidence = (
        f"{len(forks)} of {len(pairs)} sampled rollouts fork, at a median position of "
        f"{np.median(list(forks.values())):.0f}. The distributions agree on the {case.usable.sum():,} tokens before "
        f"the forks (mean |delta| {case.mean():.3g}) and on {len(at_forks)} top-k entries at them."
    )
    fix = "One seed gives different text on different engines. Replay with --mode forced, or compare with --free."
    return ids_finding(case, "both", evidence, fix, list(forks), next(iter(forks.values())))


def _floors_apart(case: Case, baseline: Rollout, candidate: Rollout, position: int) -> Array:
    """|delta| over the noise floor, for the tokens that both sides list at the fork."""
    if baseline.top_ids is None or candidate.top_ids is None:
        return np.empty(0)
    assert baseline.top_logprobs is not None and candidate.top_logprobs is not None
    _, here, there = np.intersect1d(baseline.top_ids[position], candidate.top_ids[position], return_indices=True)
    listed = np.stack([baseline.top_logprobs[position, here], candidate.top_logprobs[position, there]])
    ours, theirs = listed[:, np.isfinite(listed).all(0)]
    dtypes = [arithmetic(side.engine) for side in case.sides]
    floors: Array = np.abs(theirs - ours) / noise_floor(ours, theirs, baseline.sampling.get("temperature"), dtypes)
    return floors


CHECK = Check("seed", "path", 95, find)
