"""The reference and the diagnosis on real models, in the real transformers environment."""

import shutil
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest

from rolltape.analysis.compare import compare
from rolltape.diagnosis.diagnose import diagnose
from rolltape.replayer.backends.reference.client import Reference
from rolltape.replayer.driver import replay
from rolltape.traces.reader import Trace
from rolltape.traces.storage.manifest import update_manifest
from tests.diagnosis.scenarios.suite import MODELS, outcomes, plant
from tests.support import corpus, make_rollout, write_trace

pytestmark = pytest.mark.engine
MODEL = MODELS[0]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return {Path(case["path"]).name: case for case in plant(MODEL, 0, tmp_path_factory.mktemp("planted"), quick=True)}


@pytest.fixture(scope="module")
def reference():
    """One process for every diagnosis here: starting it takes longer than most of them."""
    with Reference(print) as shared:
        yield shared


def rollouts(case, side):
    return list(Trace(f"{case['path']}/{side}").rollouts())


def test_the_planted_cause_comes_first(cases, reference):
    found = list(outcomes(cases.values(), reference))
    missed = {outcome.case["title"]: outcome.named() for outcome in found if not outcome.is_right()}
    assert len(missed) <= 0.05 * len(found), missed
    assert all(outcome.is_right() for outcome in found if not outcome.case["codes"])


def test_the_old_cpu_build_is_named_as_the_noisy_side_in_bfloat16(tmp_path):
    """These are the demo's baseline, replayed with dtype=bfloat16 and processed logprobs, which takes minutes."""
    stored = Path(__file__).with_name("bfloat16")
    old, new = stored / "0.8.5", shutil.copytree(stored / "0.18.1", tmp_path / "new")

    # They are from before a replay measured the noise.
    noise = {"bfloat16": msgspec.to_builtins(corpus.measurement(corpus.DENSE, "bfloat16"))}
    update_manifest(new, replay={"noise": noise})

    [cause] = diagnose(compare(old, new)).causes
    assert (cause.code, cause.side) == ("numerics", "baseline")
    assert cause.figures["baseline_distance"] > 2 * cause.figures["candidate_distance"]


def test_a_dump_without_a_temperature_still_shows_raw_logprobs(cases, reference, tmp_path):
    bare = {"sampling": {}, "top_ids": None, "top_logprobs": None}
    traces = [
        write_trace(tmp_path / side, [replace(r, **bare) for r in rollouts(cases["raw-half-0"], side)], dtype="float16")
        for side in ("baseline", "candidate")
    ]
    [cause] = diagnose(compare(*traces), use_model=reference, model=MODEL).causes
    assert (cause.code, cause.side) == ("raw-vs-processed", "candidate")


def test_a_penalty_is_fitted_from_stretches_in_mid_rollout(cases, reference, monkeypatch):
    monkeypatch.setattr("rolltape.diagnosis.reference.rescore._PER_ROLLOUT", 24)
    monkeypatch.setattr("rolltape.diagnosis.reference.rescore._LEAD", 0)
    path = cases["presence-half-0"]["path"]
    [cause] = diagnose(compare(f"{path}/baseline", f"{path}/candidate"), use_model=reference).causes
    assert (cause.code, cause.figures["presence_penalty"]) == ("sampling-params", 1.2)


def test_a_model_that_cannot_be_loaded_only_skips_tests(cases, reference, tmp_path):
    path = cases["noise-half-0"]["path"]
    diagnosis = diagnose(compare(f"{path}/baseline", f"{path}/candidate"), use_model=reference, model=str(tmp_path))
    assert diagnosis.causes and "cannot load" in diagnosis.skipped["model-config"]


def test_each_span_is_scored_under_its_own_checkpoint(cases, tmp_path):
    # Its candidate has the original weights up to a position, and a checkpoint's from there on.
    planted = rollouts(cases["mid_rollout-half-0"], "candidate")[:3]
    spanning = [replace(r, version_starts=[0, 12 + 3 * n], versions=[0, 1]) for n, r in enumerate(planted)]
    unscorable = make_rollout(99, token_ids=np.full(20, 60_000))
    source = write_trace(tmp_path / "source", [*spanning, unscorable], model=MODEL, dtype="float32")
    checkpoint = dict(cases["other_checkpoint-half-0"]["weights"])[1]
    replayed = replay(source, tmp_path / "replayed", engine="transformers", weights={1: checkpoint})
    comparison = compare(source, replayed)
    assert comparison.summary.tokens == 3 * 56 and comparison.metrics["max_abs_diff"] < 1e-3
    assert replayed.replay["skipped"] == {"a token is outside the model's vocabulary": 1}
    assert next(replayed.rollouts()).top_k == 5
