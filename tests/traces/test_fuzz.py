import subprocess
import sys
from pathlib import Path


def test_mutated_dumps_and_traces_are_read_or_refused():
    command = [sys.executable, "-m", "tests.traces.fuzz", "400"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stdout + done.stderr
