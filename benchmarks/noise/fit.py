"""Fits the prior to the corpus, and writes analysis/noise/prior.json: python -m benchmarks.noise.fit"""

from statistics import geometric_mean
from typing import get_args

import msgspec

from rolltape.analysis.noise.model import PRIOR_FILE, Architecture, Measurement, architecture_of
from tests.support import corpus

# The run that stands for each dtype.
RUNS = {"bfloat16": "engine", "float16": "float16", "float32": "engine-float32"}


def fit_prior(models):
    """An architecture that none of the models has gets the prior for an unknown one."""
    # Its mismatch harms training, so it is no example of healthy rounding.
    models = [model for model in models if model != corpus.LARGE_LOGITS]
    kinds = {model: architecture_of(corpus.engine_of(model, "engine")) for model in models}
    # A GPT-2 is known by its name.
    usual = [model for model in models if kinds[model] != "gpt2"]

    prior = {}
    for architecture in get_args(Architecture):
        alike = [model for model in models if kinds[model] == architecture]
        prior[architecture] = {dtype: pooled(alike or usual, run) for dtype, run in RUNS.items()}
    return prior


def pooled(models, run):
    found = [corpus.measurement(model, run) for model in models]
    body, tail = (geometric_mean(getattr(each, name) for each in found) for name in ("body", "tail"))
    return Measurement(float(f"{body:.3g}"), float(f"{tail:.3g}"), sum(each.tokens for each in found))


if __name__ == "__main__":
    PRIOR_FILE.write_bytes(msgspec.json.format(msgspec.json.encode(fit_prior(corpus.models()))) + b"\n")
