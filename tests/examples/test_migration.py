"""The scripts in examples/migration, on real engines."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def migration(tmp_path_factory):
    return tmp_path_factory.mktemp("migration")


@pytest.mark.parametrize(
    ("example", "code", "fix"),
    [
        ("1-logprobs-mode", "raw-vs-processed", "logprobs_mode=processed_logprobs"),
        ("2-prefix-cache", "stale-cache", "enable_prefix_caching=false"),
        ("3-weight-updates", "stale-cache", "clear_cache=False"),
        ("4-float32-head", "head-precision", "head_dtype=float32"),
    ],
)
def test_a_migration_example_names_its_fault_and_ends_at_parity(migration, example, code, fix):
    script = Path(__file__).parents[2] / "examples" / "migration" / f"{example}.sh"
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([script, migration], env=os.environ | path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert f"1. {code} " in done.stdout and "\n2. " not in done.stdout and fix in done.stdout, done.stdout
