"""The main job on a trained model in bfloat16, with the device's own defaults: record, replay, diff and diagnose."""

import pytest

from rolltape import compare, diagnose, replay
from tests.support.engines import NEWEST, OLDER, ON_DEVICE, ON_GPU, assert_trace_is_what_was_received, record

pytestmark = [pytest.mark.engine, pytest.mark.gpu]


def test_an_upgrade_that_changes_what_logprobs_mean_is_found_and_its_fix_gives_parity(tmp_path):
    arguments = {"dtype": "bfloat16", "enforce_eager": False, "logprobs_mode": "processed_logprobs"} | ON_DEVICE
    # 0.18's CPU build dies on a grammar in a mixed batch. An empty `env` leaves the engine core its own process.
    trace, received = record(tmp_path, OLDER, "offline", "--top-k", 5, env={}, without=["grammar"], **arguments)
    assert_trace_is_what_was_received(trace, received)
    assert trace.engine.config["scheduler_config.async_scheduling"] == ON_GPU
    assert trace.engine.config["model_config.enforce_eager"] != ON_GPU

    broken = compare(trace, replay(trace, tmp_path / "raw", engine=NEWEST, settings={"logprobs_mode": "raw_logprobs"}))
    assert broken.verdict == "diverged"
    assert diagnose(broken, use_model=False).causes[0].code == "raw-vs-processed"

    for mode in ("forced", "score"):
        fixed = compare(trace, replay(trace, tmp_path / mode, engine=NEWEST, mode=mode))
        assert fixed.verdict in ("identical", "parity") and fixed.summary.tokens == trace.token_count
