"""Helpers that tests share."""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np

from rolltape.traces.engine import Engine
from rolltape.traces.reader import Trace
from rolltape.traces.rollout import Rollout
from rolltape.traces.writer import TraceWriter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_WEIGHTS = "HuggingFaceTB/SmolLM2-135M"


def cli(*arguments, code=0, env=None, cwd=None):
    """Runs the real command, and checks its exit code and that it printed no traceback."""
    command = [sys.executable, "-m", "rolltape", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd, check=False)
    assert done.returncode == code, done.stdout[-3000:] + done.stderr[-6000:]
    assert "Traceback" not in done.stderr, done.stderr[-6000:]
    assert code or "the engine died" not in done.stderr, done.stderr[-6000:]
    return done


def cli_json(*arguments, **options):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads(cli(*arguments, "--json", **options).stdout, parse_constant=refuse)


def make_rollout(number, tokens=20, **fields):
    """A made-up rollout; the same number gives the same one."""
    random = np.random.default_rng(number)
    made = {
        "id": f"r{number}",
        "prompt_token_ids": random.integers(0, 40_000, 8, np.int32),
        "token_ids": random.integers(0, 40_000, tokens, np.int32),
        "logprobs": -random.exponential(1, tokens).astype(np.float32),
        "sampling": {"temperature": 1.0},
    }
    return Rollout(**made | fields)


def write_trace(path, rollouts, **engine):
    with TraceWriter(path, Engine(**engine)) as writer:
        for rollout in rollouts:
            writer.add(rollout)
    return Trace(path)


def assert_same_rollouts(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_equal(dataclasses.asdict(one), dataclasses.asdict(other))
