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
from tests.support import cli, make_rollout, write_trace
from tests.support.engines import IN_PROCESS, V18
from tests.traces.importers.dumps import NEMO_RL, PRIME_RL, import_lines, write_lines, write_slime_details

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


@pytest.mark.parametrize(
    ("page", "heading"), [("import.md", "Import and export"), ("trainers.md", "prime-rl"), ("trainers.md", "slime")]
)
def test_commands(tmp_path, page, heading):
    write_lines(tmp_path / "logs/exp_001/train_data_step1.jsonl", NEMO_RL)
    write_lines(tmp_path / "OUTPUT_DIR/token_exports/step_3/rank_1.jsonl", PRIME_RL | {"trainer_logprobs": [-0.5] * 4})
    write_slime_details(tmp_path / "DUMP_DIR")
    for command in examples(page, heading, "sh").splitlines():
        cli(*shlex.split(command)[1:])
    assert rolltape.Trace("run/trainer").rollout_count


def test_the_plain_line(tmp_path):
    assert import_lines(tmp_path, json.loads(examples("import.md", "Plain JSONL", "json"))).token_count == 2


def framework_batches():
    """Two sequences as each framework holds them: [1, 2] then [3, 4], and [5, 6, 7, 8] then [9]."""
    ids, attended = np.array([[1, 2, 3, 4, 0], [5, 6, 7, 8, 9]]), np.array([[1, 1, 1, 1, 0], [1] * 5])
    mask, logprobs = np.array([[0, 0, 1, 1, 0], [0, 0, 0, 0, 1]]), np.array([[0, -9, -1, -2, -9], [0, -9, -9, -9, -3]])
    rewards, real = np.array([1, 0.5]), attended.astype(bool)

    packed = SimpleNamespace(
        input_ids=ids[real][None], attention_mask=np.ones((1, 9)), old_logprobs=logprobs[real][None]
    )
    packed.position_ids, packed.rewards = np.array([[*range(4), *range(5)]]), np.repeat(rewards, [4, 5])[None]
    shifted = packed.old_logprobs[:, 1:]

    verl = {"input_ids": [[1, 2, 3, 4], [5, 6, 7, 8, 9]], "response_mask": [[1, 1], [1]], "rm_scores": [[0, 1], [0.5]]}
    verl |= dict.fromkeys(["old_log_probs", "rollout_log_probs"], ([-1, -2], [-3]))
    queue = SimpleNamespace(kv_batch_get=lambda **_: {name: map(np.array, rows) for name, rows in verl.items()})

    nemo = {"input_ids": ids, "input_lengths": np.array([4, 5]), "token_mask": mask, "sample_mask": np.ones(2)}
    nemo |= {"generation_logprobs": logprobs, "prev_logprobs": logprobs}

    skyrl = {"sequences": [[0, 1, 2, 3, 4], ids[1]], "attention_mask": attended[:, ::-1], "loss_mask": [[1, 1], [0, 1]]}
    skyrl |= {"rewards": [[0, 1], [0, 0.5]], "rollout_logprobs": [[-1, -2], [0, -3]]}
    return {
        "Trainers": {"batches": [(ids, attended, mask, logprobs, rewards)]},
        "PipelineRL": {"batch": packed, "masks": mask[real][None], "new_logprobs": shifted, "entropy": -shifted},
        "verl": {"tq": queue, "batch": SimpleNamespace(keys=[], partition_id="train")},
        "NeMo-RL": {"train_data": nemo, "rewards": rewards, "torch": np},
        "SkyRL": {
            "training_input": {name: np.array(rows) for name, rows in skyrl.items()},
            "action_log_probs": np.array([[-1, -2], [-9, -3]]),
        },
    }


def run_recipe(heading, names, monkeypatch):
    first = make_rollout(0, 2, prompt_token_ids=[1, 2], token_ids=[3, 4])
    write_trace(Path("run"), [first, make_rollout(1, 1, prompt_token_ids=[5, 6, 7, 8], token_ids=[9])])
    monkeypatch.setenv("ROLLTAPE_RECORD", "run")
    with rolltape.TrainerLog() as log:
        exec(examples("trainers.md", heading), names | {"log": log})
    return [(r.id, r.logprobs.tolist(), r.reward) for r in rolltape.Trace("run/trainer").rollouts()]


@pytest.mark.parametrize("heading", framework_batches())
def test_recipes_on_arrays_of_each_frameworks_shapes(monkeypatch, heading):
    """The frameworks themselves need GPUs."""
    assert run_recipe(heading, framework_batches()[heading], monkeypatch) == [("r0", [-1, -2], 1), ("r1", [-3], 0.5)]


def test_the_nemo_rl_recipe_undoes_its_masking(monkeypatch):
    names = framework_batches()["NeMo-RL"]
    zeroed = np.array([[0, 0, 0, -2, 0], [0] * 5])
    names["train_data"] |= {"prev_logprobs": zeroed, "sample_mask": np.array([1, 0])}
    assert run_recipe("NeMo-RL", names, monkeypatch) == [("r0", [-np.inf, -2], 1)]
