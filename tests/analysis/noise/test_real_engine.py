"""The verdict on fresh bfloat16 rollouts from real vLLM."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rolltape import compare, replay
from tests.analysis.made import codes, first_divergences
from tests.support import MODEL, write_trace
from tests.support.engines import IN_PROCESS, V32, on_path, run

pytestmark = pytest.mark.engine

HERE = Path(__file__).parent


def recorded(folder, model):
    run("record", "-o", folder / "engine", "--engine", V32, "--", "python", HERE / "sampled.py", model, env=IN_PROCESS)
    return folder / "engine"


@pytest.mark.parametrize("model", [MODEL, "distilbert/distilgpt2"])
def test_measured_noise_fits_the_engine_and_planted_faults_show(tmp_path, monkeypatch, model):
    baseline = recorded(tmp_path, model)
    healthy = compare(baseline, replay(baseline, tmp_path / "reference", engine="transformers"))
    assert (healthy.verdict, healthy.summary.diverged_rollouts, healthy.noise.source) == ("parity", 0, "measured")
    assert healthy.metrics["mean_abs_diff"] > 0.005, "this is not bfloat16's noise"
    assert healthy.metrics["noise"] == pytest.approx(1 / healthy.noise.tail, rel=0.35)

    onsets = {rollout.id: 5 + number % 10 for number, rollout in enumerate(healthy.candidate.rollouts())}
    lowered = [
        replace(rollout, logprobs=rollout.logprobs - 4 * (np.arange(20) >= onsets[rollout.id]))
        for rollout in healthy.candidate.rollouts()
    ]
    assert first_divergences(compare(baseline, write_trace(tmp_path / "lowered", lowered, dtype="float32"))) == onsets

    if model == MODEL:
        monkeypatch.setenv("PYTHONPATH", on_path(HERE)["PYTHONPATH"])
        faulty = replay(baseline, tmp_path / "halved", engine=V32, settings={"worker_cls": "halving.HalvingWorker"})
        assert "context of 15 tokens" in codes(compare(baseline, faulty))["spread"].message
