"""Runs the examples in docs/api.md, docs/import.md and docs/trainers.md."""

import json
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import rolltape
from rolltape.replayer.environments import prepare
from tests.engines import IN_PROCESS, V18
from tests.formats.dumps import NEMO_RL, PRIME_RL, import_lines, write_lines
from tests.support import cli, make_rollout, write_trace

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, heading, language="python"):
    """The code under one heading."""
    [section] = [part for part in re.split(r"^#+ ", (DOCS / page).read_text(), flags=re.M) if part.startswith(heading)]
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", section, re.M | re.S))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_public_name_is_on_the_page():
    assert [
        name for name in rolltape.__all__ if f"`{name}`" not in (DOCS / "api.md").read_text().replace("rolltape.", "")
    ] == []


def test_api_on_traces(tmp_path):
    rollouts = [make_rollout(number) for number in range(8)]
    write_trace(tmp_path / "baseline", rollouts)
    write_trace(tmp_path / "fixed", rollouts)
    write_trace(tmp_path / "candidate", [replace(r, logprobs=np.roll(r.logprobs, 1)) for r in rollouts])
    names = {}
    for heading in ("Read a trace", "Compare", "Diagnose", "Import and export"):
        exec(examples("api.md", heading), names)
    assert (names["diagnosis"].causes[0].code, names["again"].rollout_count) == ("alignment", 8)


@pytest.mark.engine
def test_api_on_engines():
    Path("app.py").write_text(examples("api.md", "Record"))
    engine = prepare(V18)
    subprocess.run(
        [engine.python, "app.py"], env=engine.variables() | IN_PROCESS | {"TORCHDYNAMO_DISABLE": "1"}, check=True
    )
    [source] = rolltape.Trace("recorded").sources
    assert source.finished
    assert "step-0" in [event.details.get("label") for event in source.events]
    exec(examples("api.md", "Replay"), {})


@pytest.mark.parametrize(("page", "heading"), [("import.md", "Import and export"), ("trainers.md", "prime-rl")])
def test_commands(tmp_path, page, heading):
    write_lines(tmp_path / "logs/exp_001/train_data_step1.jsonl", NEMO_RL)
    write_lines(tmp_path / "OUTPUT_DIR/token_exports/step_3/rank_1.jsonl", PRIME_RL | {"trainer_logprobs": [-0.5] * 4})
    for command in examples(page, heading, "sh").splitlines():
        cli(*shlex.split(command)[1:])
    assert rolltape.Trace("run/trainer").rollout_count


def test_the_plain_line(tmp_path):
    assert import_lines(tmp_path, json.loads(examples("import.md", "Plain JSONL", "json"))).token_count == 2


@pytest.mark.parametrize("heading", ["Trainers", "PipelineRL", "verl", "NeMo-RL"])
def test_recipes_on_arrays_of_each_frameworks_shapes(tmp_path, monkeypatch, heading):
    """The frameworks themselves need GPUs."""
    write_trace(tmp_path / "run", [make_rollout(0, 2, prompt_token_ids=[1, 2], token_ids=[3, 4])])
    monkeypatch.setenv("ROLLTAPE_RECORD", "run")
    ids, ones, mask = np.array([[1, 2, 3, 4]]), np.ones((1, 4)), np.array([[0, 0, 1, 1]])
    logprobs = np.array([[0, -9, -1, -2]])
    verl = {"input_ids": ids, "attention_mask": ones, "response_mask": mask[:, 2:], "old_log_probs": logprobs[:, 2:]}
    batch = SimpleNamespace(
        input_ids=ids, attention_mask=ones, position_ids=ids - 1, rewards=ones, old_logprobs=logprobs
    )
    batch.batch = verl | {"token_level_scores": np.array([[0, 1]])}
    names = {"batch": batch, "masks": mask, "new_logprobs": logprobs[:, 1:], "entropy": ones[:, 1:], "rewards": [1]}
    names["train_data"] = {
        "input_ids": ids,
        "input_lengths": np.array([4]),
        "token_mask": mask,
        "prev_logprobs": logprobs,
    }
    with rolltape.TrainerLog() as log:
        exec(
            examples("trainers.md", heading),
            names | {"log": log, "torch": np, "batches": [(ids, ones, mask, logprobs, [1])]},
        )
    [rollout] = rolltape.Trace("run/trainer").rollouts()
    assert (rollout.id, rollout.logprobs.tolist(), rollout.reward) == ("r0", [-1, -2], 1)
