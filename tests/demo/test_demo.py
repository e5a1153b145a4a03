import os
import shutil

import pytest

from rolltape import Trace, compare, diagnose, replay
from rolltape.demo.migration import FIX
from tests.support import cli, cli_json
from tests.support.engines import PROGRAMS, V0, V18


def assert_tells_the_story(folder, printed):
    assert printed.index("diverged") < printed.index("logprobs_mode=processed_logprobs") < printed.index("parity")
    assert cli_json("diff", folder / "baseline", folder / "candidate", code=1)["verdict"] == "diverged"
    fixed = cli_json("diff", folder / "baseline", folder / "fixed")
    assert (fixed["verdict"], fixed["rollouts"]) == ("parity", 16)
    assert fixed["metrics"]["max_abs_diff"] < 1e-3


def test_the_recorded_demo(tmp_path):
    assert_tells_the_story(tmp_path, cli("demo", "--recorded", "-o", tmp_path).stdout)
    assert "--force" in cli("demo", "--recorded", "-o", tmp_path, code=2).stderr


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder, cli("demo", "-o", folder, "--no-view")


@pytest.mark.engine
def test_the_live_demo(live):
    folder, done = live
    assert done.stderr.startswith("The demo downloads")
    assert_tells_the_story(folder, done.stdout)


@pytest.mark.engine
def test_the_fix_gives_parity_where_float32_attention_runs_in_tf32(live, tmp_path, monkeypatch):
    shutil.copy(PROGRAMS / "ampere.py", tmp_path / "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    baseline = live[0] / "baseline"
    fixed = compare(baseline, replay(baseline, tmp_path / "fixed", engine=V18, settings=FIX))
    assert fixed.verdict == "parity" and fixed.metrics["mean_abs_diff"] > 3e-4
    assert "float32 matmuls tf32 (recorded: ieee)" in str(fixed.candidate.replay["conditions"])

    broken = compare(baseline, replay(baseline, tmp_path / "candidate", engine=V18))
    assert [cause.code for cause in diagnose(broken, use_model=False).causes] == ["raw-vs-processed"]


@pytest.mark.engine
@pytest.mark.parametrize(("name", "engine"), [("baseline", V0), ("fixed", V18)])
def test_an_engine_replays_its_own_recording_identically(live, name, engine, tmp_path):
    trace = Trace(live[0] / name)
    assert compare(trace, replay(trace, tmp_path / "again", engine=engine)).verdict == "identical"
