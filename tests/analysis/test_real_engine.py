"""The floor on fresh bfloat16 rollouts from real vLLM."""

import pytest

from benchmarks.floor import MODELS, healthy_pair, lateness

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("model", MODELS)
def test_healthy_is_parity_and_a_planted_fault_is_located(tmp_path, model):
    healthy = healthy_pair(tmp_path, model, seed=11, count=2, tokens=40)
    assert (healthy.verdict, healthy.summary.diverged_rollouts) == ("parity", 0)
    assert healthy.metrics["mean_abs_diff"] > 0.005, "this is not bfloat16's noise"
    late = lateness(healthy, tmp_path, fault=4.0)
    assert len(late) == healthy.summary.rollouts
    assert 0 <= late.min() <= late.max() <= 3
