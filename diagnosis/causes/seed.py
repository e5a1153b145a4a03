"""Two free runs draw different tokens from distributions that agree."""

import numpy as np

from rolltape.analysis.floor import noise_floor
from rolltape.diagnosis.case import CAP, Case
from rolltape.diagnosis.check import Check, Finding
from rolltape.replayer.reference.tree import common_prefix
from rolltape.traces.columns import Array
from rolltape.traces.rollout import Rollout


def find(case: Case) -> Finding | None:
    pairs = list(zip(case.baseline.rollouts, case.candidate.rollouts, strict=True))
    forks = {row: at for row, (b, c) in enumerate(pairs) if (at := _fork(b, c)) is not None}
    if case.is_free or not forks or not case.agrees():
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
    row, position = next(iter(forks.items()))
    extra = CAP * case.weights[list(forks)].sum()
    return Finding("both", evidence, fix, case, {"rollouts": len(forks)}, True, extra, (pairs[row][0].id, position))


def _fork(baseline: Rollout, candidate: Rollout) -> int | None:
    """Where the two texts part for good."""
    ours, theirs = baseline.token_ids, candidate.token_ids
    start, end = common_prefix(ours, theirs), common_prefix(ours[::-1], theirs[::-1])
    same_prompt = np.array_equal(baseline.prompt_token_ids, candidate.prompt_token_ids)
    return start if same_prompt and start + end < min(len(ours), len(theirs)) and end < 4 else None


def _floors_apart(case: Case, baseline: Rollout, candidate: Rollout, position: int) -> Array:
    """|delta| over the noise floor, for the tokens that both sides list at the fork."""
    if baseline.top_ids is None or candidate.top_ids is None:
        return np.empty(0)
    assert baseline.top_logprobs is not None and candidate.top_logprobs is not None
    _, here, there = np.intersect1d(baseline.top_ids[position], candidate.top_ids[position], return_indices=True)
    listed = np.stack([baseline.top_logprobs[position, here], candidate.top_logprobs[position, there]])
    ours, theirs = listed[:, np.isfinite(listed).all(0)]
    dtypes = [side.engine.dtype for side in case.sides]
    floors: Array = np.abs(theirs - ours) / noise_floor(ours, theirs, baseline.sampling.get("temperature"), dtypes)
    return floors


CHECK = Check("seed", "path", 95, find)
