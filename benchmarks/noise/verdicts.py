"""How often the verdict is right on the corpus: python -m benchmarks.noise.verdicts [SEED]

Each model is judged under a prior that was fitted without it: with noise measured as a replay does, and without.
"""

import sys
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.noise.fit import fit_prior
from rolltape.analysis.compare import compare
from rolltape.traces.storage.manifest import update_manifest
from tests.support import corpus

IN_16_BITS = [("engine", "float32"), ("engine", "bfloat16"), ("float32", "engine")]
FINER = [("float16", "float32"), ("engine-float32", "float32")]
SIZES = [1000] * 11 + [2000] * 5 + [4000] * 2 + [8000]
RESAMPLED = {("engine", "float32"): [10**5, 10**6, 10**7], ("engine", "bfloat16"): [10**5, 10**6]}
TRIALS = 20
FAULTS = {
    "temperature 1% off": lambda pairs, sign, _: corpus.wrong_temperature(pairs, sign * 0.01),
    "0.01 nats in one engine of 16": lambda pairs, sign, _: corpus.bias(pairs[5::16], sign * 0.01),
    "0.01 nats in the last eighth": lambda pairs, sign, _: corpus.bias(pairs, sign * 0.01, start=7 / 8),
    "1.3 times the noise when cached": lambda pairs, _, random: corpus.noisy_cache(pairs, 1.3, random),
}


@cache
def prior_without(model):
    return fit_prior([other for other in corpus.models() if other != model])


def judge(model, runs, pairs, random, engines=1):
    """The summaries with measured noise and without."""
    prior = prior_without(model)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict("os.environ", ROLLTAPE_COMPARISONS=folder),
        patch("rolltape.analysis.noise.model.prior", lambda: prior),
        patch("rolltape.analysis.noise.verdict.prior", lambda: prior),
    ):
        paths = corpus.write_pair(Path(folder), model, runs, pairs, random, engines)
        measured = compare(*paths).summary
        update_manifest(paths[1], replay={})
        return {"measured": measured, "prior": compare(*paths).summary}


def report(title, summaries, right):
    wrong = Counter(source for each in summaries for source, summary in each.items() if summary.verdict != right)
    count = len(summaries)
    print(f"| {title} | {count} | {count - wrong['measured']} | {count - wrong['prior']} |", flush=True)


def healthy(model, random):
    real, resampled = [], []
    for runs in FINER + IN_16_BITS * (model != corpus.LARGE_LOGITS):
        prompts = corpus.paired(model, *runs)
        held = corpus.size_of(prompts)
        for tokens in [size for size in SIZES if size < held] + [held] + RESAMPLED.get(runs, []):
            summaries = judge(
                model, runs, corpus.drawn(prompts, tokens, random), random, int(random.choice([1, 4, 16]))
            )
            (real if tokens <= held else resampled).append(summaries)
            if summaries["measured"].verdict != "parity":
                print(model, *runs, tokens, *summaries["measured"].reasons, file=sys.stderr)

    report(f"{model}, healthy", real, "parity")
    if resampled:
        report(f"{model}, healthy, resampled", resampled, "parity")


def faulty(title, model, runs, tokens, plant, random):
    summaries = []
    for trial in range(TRIALS):
        pairs = corpus.drawn(corpus.paired(model, *runs), tokens, random)
        plant(pairs, (-1) ** trial, random)
        summaries.append(judge(model, runs, pairs, random, engines=16))
    report(f"{model}, {title}", summaries, "diverged")


def main(seed=0):
    random = np.random.default_rng(seed)
    print("| Pairs | Number | Right, with measured noise | Right, by the prior |\n|---|--:|--:|--:|")
    for model in corpus.models():
        healthy(model, random)
    for title, plant in FAULTS.items():
        faulty(title, corpus.MOE, ("engine", "float32"), 500_000, plant, random)
    for model in corpus.models():
        if model != corpus.LARGE_LOGITS:
            faulty("FP8 KV cache", model, ("engine", "fp8"), 1800, lambda *_: None, random)
    faulty("harmful rounding", corpus.LARGE_LOGITS, ("engine", "bfloat16"), 1000, lambda *_: None, random)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
