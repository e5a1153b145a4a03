"""examples/grpo: TRL's own trainer and a real vLLM."""

import re
import subprocess
from pathlib import Path

import pytest
from uv import find_uv_bin

from rolltape.analysis.compare import compare
from rolltape.replayer.environments import prepare
from rolltape.traces.reader import Trace
from tests.support import cli
from tests.support.engines import V32, on_path

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo"


def install_beside(python, folder):
    """Puts what TRL adds to the shared engine environment into a folder of its own."""
    install = [find_uv_bin(), "pip", "install", "--python", python]
    plan = subprocess.run([*install, "--dry-run", "-r", EXAMPLE / "requirements.txt"], capture_output=True, text=True)
    assert plan.returncode == 0, plan.stderr
    if added := re.findall(r"^ \+ (\S+)", plan.stderr, re.MULTILINE):
        subprocess.run([*install, "--quiet", "--no-deps", "--target", folder, *added], check=True)


@pytest.mark.engine
def test_trl_trains_under_record_and_its_logprobs_pair_up(tmp_path):
    install_beside(prepare(V32).python, tmp_path / "trl")
    run = tmp_path / "run"
    command = ["python", EXAMPLE / "train.py", "--steps", 3]
    variables = on_path(tmp_path / "trl") | {"TORCHDYNAMO_DISABLE": "1"}
    done = cli("record", "-o", run, "--engine", V32, "--", *command, env=variables, cwd=tmp_path)
    comparison = compare(run, run / "trainer")
    assert (comparison.verdict, comparison.summary.rollouts, Trace(run / "trainer").dropped) == ("parity", 24, {})
    assert comparison.metrics["max_abs_diff"] < 1e-3
    assert sorted({int(rollout.versions[0]) for rollout in Trace(run).rollouts()}) == [0, 1, 2]
    rewards = [float(reward) for reward in re.findall(r"'reward': '?([\d.]+)", done.stdout)]
    assert comparison.metrics["candidate_reward"] == pytest.approx(sum(rewards) / 3, abs=1e-3)
