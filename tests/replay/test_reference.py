"""The ways in which the transformers back end cuts up its work, against scoring each sequence plainly."""

import json
import subprocess
from pathlib import Path

import pytest

from rolltape.replayer.environments import prepare

pytestmark = pytest.mark.engine

# Several passes of several windows, and one sequence that runs alone.
PROGRAM = """
import json, torch
from rolltape.replayer.reference import forward
from tests.diagnosis.tiny_models import build, largest_error

torch.set_grad_enabled(False)
forward.WINDOW["cpu"], forward.PASS["cpu"], forward.ALONE = 7, 20, range(2, 100)
print(json.dumps([largest_error(build(name)) for name in ("llama", "qwen3_moe", "gemma2")]))
"""


def test_passes_windows_and_lone_sequences_change_no_number():
    environment = prepare("transformers")
    command, root = [environment.python, "-c", PROGRAM], Path(__file__).parents[2]
    done = subprocess.run(command, env=environment.variables(), cwd=root, stdout=subprocess.PIPE, check=True)
    assert max(json.loads(done.stdout)) < 1e-4
