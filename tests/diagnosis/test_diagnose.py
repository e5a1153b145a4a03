"""The command, the sample, and traces that hold little."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltape.analysis.compare import compare
from rolltape.analysis.noise.evidence import CRASHED
from rolltape.diagnosis import causes, sample
from rolltape.diagnosis.check import all_checks
from rolltape.diagnosis.diagnose import diagnose
from rolltape.diagnosis.wording import describe
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from tests.diagnosis.toy import TOYS, Toy, compared
from tests.support import cli, cli_json, make_rollout, write_trace
from tests.support.pairs import write_pair

RAW = [{"dtype": "float32", "logprobs_mode": mode} for mode in ("processed_logprobs", "raw_logprobs")]


def test_the_command_names_raw_logprobs_without_loading_a_model(tmp_path):
    compared(tmp_path, Toy.rollout, lambda toy: toy.rollout(temperature=1), engines=RAW)
    found = cli_json("diagnose", tmp_path / "baseline", tmp_path / "candidate", code=1)
    assert [cause["code"] for cause in found["causes"]] == ["raw-vs-processed"]
    assert found["skipped"] == {}
    assert found["suspects"]["logprobs_mode"] == ["processed_logprobs", "raw_logprobs"]
    text = cli("diagnose", tmp_path / "baseline", tmp_path / "candidate", code=1).stdout
    assert "logprobs_mode=processed_logprobs" in text
    assert cli_json("diagnose", tmp_path / "baseline", tmp_path / "baseline")["causes"] == []


def test_a_pair_that_was_hardly_compared_is_inconclusive(tmp_path):
    write_trace(tmp_path / "baseline", map(make_rollout, range(50)))
    write_trace(tmp_path / "candidate", [make_rollout(0)])
    traces = tmp_path / "baseline", tmp_path / "candidate"

    text = cli("diagnose", *traces, code=2).stdout
    assert text.startswith("inconclusive") and "2%" in text and "nothing to explain" not in text
    assert cli_json("diagnose", *traces, code=2)["verdict"] == "inconclusive"


def test_a_crash_is_reported_without_loading_a_model(tmp_path):
    baseline = write_trace(tmp_path / "baseline", map(make_rollout, range(8)))
    candidate = write_trace(tmp_path / "candidate", map(make_rollout, range(7)))
    candidate.manifest["replay"] = {"skipped": {CRASHED: 1}}

    diagnosis = diagnose(compare(baseline, candidate))
    [cause] = diagnosis.causes
    assert (cause.code, cause.side, diagnosis.skipped) == ("unexplained", "candidate", {})
    assert "crashed on 1 rollout" in cause.evidence


def test_tests_that_need_a_model_are_named_when_there_is_none(tmp_path):
    comparison = compared(tmp_path, Toy.rollout, lambda toy: toy.rollout(toy.logits + toy.noise(0.3)))
    diagnosis = diagnose(comparison)
    assert [cause.code for cause in diagnosis.causes] == ["unexplained"]
    assert "--model" in diagnosis.skipped["model-config"]
    assert "--model" in describe(diagnosis)
    with pytest.raises(RolltapeError, match="no checkpoint"):
        diagnose(comparison, weights=str(tmp_path / "absent"))


def test_escape_sequences_in_a_trace_stay_text(tmp_path):
    def rollout(temperature):
        return lambda toy: toy.rollout(temperature=temperature, id=f"\x1b[2J{toy.number}\n")

    text = describe(diagnose(compared(tmp_path, rollout(0.7), rollout(1), engines=RAW)))
    assert "\x1b" not in text and "␛[2J" in text


def test_a_large_pair_costs_a_few_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.pairs.BATCH_TOKENS", 2000)
    comparison = compare(*write_pair(tmp_path, 200_000, mean_length=30, fault="temperature"))
    read, chunks = Trace.read_together, []
    monkeypatch.setattr(Trace, "read_together", lambda *arguments: chunks.extend(arguments[1]) or read(*arguments))
    diagnosis = diagnose(comparison, use_model=False)
    assert diagnosis.causes and diagnosis.sampled_rollouts < 2 * sample.ROLLOUTS
    assert len(chunks) < len(comparison.baseline.chunks) / 2


def test_the_sample_stands_for_all_the_rollouts(tmp_path):
    comparison = compare(*write_pair(tmp_path, 100_000, mean_length=50, fault="few"))
    assert sample.draw(comparison).weights.sum() == pytest.approx(len(comparison.rollouts))


def test_rollouts_that_were_cut_off_or_are_unknown_are_no_cause(tmp_path):
    def candidate(toy):
        rollout = toy.rollout(temperature=1, unknown=np.arange(64) == 3)
        if toy.number % 2:
            return rollout
        cut = {name: getattr(rollout, name)[:20] for name in ("token_ids", "logprobs", "top_ids", "top_logprobs")}
        return replace(rollout, **cut, unknown=None, finish_reason="partial")

    found = diagnose(compared(tmp_path, Toy.rollout, candidate, toys=TOYS, engines=RAW)).causes
    assert [cause.code for cause in found] == ["raw-vs-processed"]


values = st.floats(-30, 0, width=32) | st.sampled_from([0.0, np.nan, -np.inf, np.inf, 2.0, -3e38])
sides = st.tuples(st.lists(values, max_size=40), st.integers(0, 1), st.booleans())


@pytest.mark.filterwarnings("error::RuntimeWarning:rolltape.diagnosis")
@given(st.lists(st.tuples(sides, sides), max_size=3), st.sampled_from([None, 0, 0.7, 1]))
def test_any_diverged_pair_gets_a_cause_and_shares_that_add_up(tmp_path_factory, pairs, temperature):
    def rollout(number, logprobs, version, top):
        made = make_rollout(number, 40, sampling={"temperature": temperature}, version_starts=[0], versions=[version])
        ids = made.token_ids[: len(logprobs)]
        if top:
            made = replace(made, top_ids=np.c_[ids, ids + 1], top_logprobs=np.c_[logprobs, np.roll(logprobs, 1)])
        return replace(made, token_ids=ids, logprobs=logprobs)

    path, pairs = tmp_path_factory.mktemp("pair"), [(([-1.0], 0, False), ([-9.0], 0, False)), *pairs]
    traces = [
        write_trace(path / str(side), [rollout(n, *pair[side]) for n, pair in enumerate(pairs)]) for side in (0, 1)
    ]
    diagnosis = diagnose(compare(*traces), use_model=False)
    assert bool(diagnosis.causes) == (diagnosis.verdict == "diverged")
    assert not diagnosis.causes or sum(cause.share for cause in diagnosis.causes) == pytest.approx(1)
    json.dumps(asdict(diagnosis), allow_nan=False)


@pytest.mark.parametrize("name", ["Explanation", "Finding"])
def test_the_cause_that_the_manual_adds_is_found(tmp_path, monkeypatch, name):
    """`Finding` is the name that the manual used to give."""
    manual = (Path(__file__).parents[2] / "docs" / "causes.md").read_text()
    example = manual.split("```python")[1].split("```")[0]
    (tmp_path / f"first_token_{name}.py").write_text(example.replace("Explanation", name))
    monkeypatch.setattr(causes, "__path__", [*causes.__path__, str(tmp_path)])
    monkeypatch.setattr("rolltape.diagnosis.diagnose.all_checks", all_checks.__wrapped__)
    comparison = compared(tmp_path, Toy.rollout, lambda toy: toy.rollout(toy.logits + toy.noise(np.arange(64) == 0)))
    assert [cause.code for cause in diagnose(comparison).causes] == ["first-token"]
