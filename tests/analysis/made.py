"""Made-up pairs whose noise has the shape of a real engine's."""

from dataclasses import replace

import numpy as np

from rolltape.analysis.compare import compare
from tests.support import make_rollout, write_trace

BFLOAT16_NOISE = 0.06


def logprobs_of(odds):
    return -np.logaddexp(0, -odds).astype(np.float32)


def healthy(count=24, tokens=96, noise=BFLOAT16_NOISE, temperature=1.0, seed=0, **fields):
    """Baseline and candidate rollouts whose logits differ by `noise`, with a tail heavier than a Gaussian's."""
    random = np.random.default_rng(seed)
    baseline, candidate = [], []
    for number in range(count):
        odds = random.gumbel(-0.5, 3, tokens)
        rollout = make_rollout(number, tokens, **{"sampling": {"temperature": temperature}} | fields)
        baseline.append(replace(rollout, logprobs=logprobs_of(odds)))
        error = random.standard_t(10, tokens) * noise / (temperature or 1)
        candidate.append(replace(rollout, logprobs=logprobs_of(odds + error), token_ids=rollout.token_ids.copy()))
    return baseline, candidate


def compared(folder, baseline, candidate, engine=None, candidate_engine=None, **options):
    one = write_trace(folder / "baseline", baseline, **engine or {})
    other = write_trace(folder / "candidate", candidate, **candidate_engine or engine or {})
    return compare(one, other, **options)


def codes(comparison):
    return {finding.code: finding for finding in comparison.summary.findings}


def first_divergences(comparison):
    rows = comparison.rollouts.select(["id", "first_divergence"]).to_pylist()
    return {row["id"]: row["first_divergence"] for row in rows if row["first_divergence"] is not None}


def cut(rollout, length, **fields):
    return replace(rollout, token_ids=rollout.token_ids[:length], logprobs=rollout.logprobs[:length], **fields)
