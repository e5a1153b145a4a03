"""What a real vLLM and a real torch wrote, held against the recorder's trace of the same run."""

from pathlib import Path

import numpy as np
import pytest

from rolltape.traces.importers.dumps import import_dumps
from rolltape.traces.reader import Trace
from tests.support import MODEL
from tests.support.engines import V18, free_port, run
from tests.traces.importers.dumps import listed

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    program = ["python", Path(__file__).with_name("write_dumps.py"), folder, MODEL, free_port()]
    run("record", "-o", folder / "recorded", "--engine", V18, "--", *program, env={"TORCHDYNAMO_DISABLE": "1"})
    return folder


def identity(rollout):
    return rollout.sampling["seed"], rollout.prompt_token_ids.tobytes()


@pytest.mark.parametrize(
    ("files", "count", "with_top", "dropped"),
    [("http.jsonl", 17, 12, {"the request failed": 1}), ("batch_*.jsonl", 3, 2, {})],
)
def test_an_import_equals_the_recording(written, tmp_path, files, count, with_top, dropped):
    recorded = {identity(rollout): rollout for rollout in Trace(written / "recorded").rollouts()}
    trace = import_dumps(written / files, tmp_path / "trace")
    assert (trace.rollout_count, trace.dropped, trace.engine.model) == (count, dropped, MODEL)
    assert sum(rollout.top_k > 0 for rollout in trace.rollouts()) == with_top
    for rollout in trace.rollouts():
        truth = recorded[identity(rollout)]
        np.testing.assert_equal([rollout.token_ids, rollout.logprobs], [truth.token_ids, truth.logprobs])
        assert rollout.sampling.items() <= truth.sampling.items()
        assert rollout.finish_reason == truth.finish_reason
        if rollout.top_k:
            listed_here = rollout.top_ids >= 0
            np.testing.assert_equal(rollout.top_ids[listed_here], truth.top_ids[:, : rollout.top_k][listed_here])


def test_tensors_from_torch_save(written, tmp_path):
    trace = import_dumps(written / "train.pt", tmp_path / "trace")
    assert listed(trace) == [("4/7", [2, 4, 6], [8, 10], [-0.5, -1.0])]
    assert listed(Trace(tmp_path / "trace" / "trainer")) == [("4/7", [2, 4, 6], [8, 10], [-0.75, -1.0])]
    assert next(trace.rollouts()).reward == 0.5
