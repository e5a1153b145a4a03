"""Fits the prior to the corpus, and writes analysis/noise/prior.json: python -m benchmarks.noise.fit"""

from statistics import geometric_mean
from typing import get_args

import msgspec

from rolltape.analysis.noise.model import PRIOR_FILE, Architecture, Measurement, architecture_of
from tests.support import corpus

# The run that stands for each dtype.
RUNS = {"bfloat16": "engine", "float16": "float16", "float32": "engine-float32"}
# An unknown model is taken to be mostly like a dense one, since a false `parity` is worse than a false alarm.
DENSE_FOR_EACH_MIXTURE = 4


def fit_prior(models):
    """An architecture that none of the models has gets the prior for dense ones."""
    # Its mismatch harms training, so it is no example of healthy rounding.
    models = [model for model in models if model != corpus.LARGE_LOGITS]
    kinds = {kind: [] for kind in get_args(Architecture)}
    for model in models:
        kinds[architecture_of(corpus.engine_of(model, "engine"))].append(model)

    prior = {}
    for kind, alike in kinds.items():
        found = {
            dtype: [corpus.measurement(model, run) for model in alike or kinds["dense"]] for dtype, run in RUNS.items()
        }
        prior[kind] = {dtype: pooled(each) for dtype, each in found.items()}

    usual = ["dense"] * DENSE_FOR_EACH_MIXTURE + ["experts"]
    prior["unknown"] = {dtype: pooled([prior[kind][dtype] for kind in usual]) for dtype in RUNS}
    return prior


def pooled(found):
    body, tail = (geometric_mean(getattr(each, name) for each in found) for name in ("body", "tail"))
    return Measurement(float(f"{body:.3g}"), float(f"{tail:.3g}"), sum(each.tokens for each in set(found)))


if __name__ == "__main__":
    PRIOR_FILE.write_bytes(msgspec.json.format(msgspec.json.encode(fit_prior(corpus.models()))) + b"\n")
