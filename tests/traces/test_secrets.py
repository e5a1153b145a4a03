import json

import pytest

from rolltape import import_dumps
from rolltape.traces.info import summarize
from rolltape.traces.reader import Trace
from rolltape.traces.secrets import scrub, scrub_name
from rolltape.traces.storage.manifest import update_manifest
from tests.support import write_trace


@pytest.mark.parametrize(
    "setting",
    [
        {"hf_token": "hunter2"},
        {"api_key": ["hunter2"]},
        {"model_config.hf_token": "hunter2"},
        {"store": {"aws_secret_access_key": "hunter2"}},
        {"kv_transfer_config.kv_connector_extra_config.anything": "hunter2"},
        {"ray_runtime_env": {"env_vars": {"X": "hunter2"}}},
        {"model": "s3://user:hunter2@bucket/model"},
        {"endpoint": "https://example.org/traces?signature=hunter2"},
        {"note": "hf_hunter2hunter2hunter2hunter2"},
        {"model": "https://user:a/hunter2@example.org/model"},
        {"model": "https://user:hunter2?#@x@example.org/model"},
        {"model": "https://example.org/model#token=hunter2"},
        {"store": '{"nested": {"password": "hunter2"}}'},
        {"store": '{"url": "https:\\/\\/user:hunter2@example.org"}'},
        {"store": "{'password': 'a hunter2'}"},
        {"store": 'cut off: {"api_key": "hunter2", "'},
        {"label": "step 3 from user:hunter2@example.org"},
        {"label": "user:hunter2@10.0.0.1"},
        {"command": "vllm serve --api-key hunter2 --port 1"},
        {"dsn": "host=db;password=hunter2;user=me"},
        {"said": "Authorization: Bearer hunter2"},
        {"skipped": {"https://user:hunter2@example.org refused them": 3}},
    ],
)
def test_credentials_are_removed(setting):
    assert "hunter2" not in str(scrub(setting))
    assert scrub(scrub(setting)) == scrub(setting)


def test_a_secret_from_the_environment_is_removed_wherever_it_appears(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "hunter2hunter2")
    assert scrub({"served_model_name": "run-hunter2hunter2"}) == {"served_model_name": "run-<redacted>"}


def test_ordinary_settings_are_kept():
    settings = {"tokenizer": "org/name", "max_num_batched_tokens": 8, "tokenizer_mode": "auto", "hf_token": True}
    assert scrub(settings) == settings


@pytest.mark.parametrize(
    "text",
    [
        "hf://org/model@main",
        "https://example.org:8000/v1",
        "https://example.org/page#section",
        "vllm/vllm-openai:latest@sha256:0a1b",
        "/sweeps/lr=1e-5,pad_token=eos/step:3@best.pt",
        "o_proj:0-29/30=0a1b lm_head=2c3d",
        "they differ at the first token: 12",
        '{"rope_theta":  1e6}',
    ],
)
def test_ordinary_text_is_kept(text):
    assert scrub(text) == scrub_name(text) == text


def test_a_trace_keeps_what_only_sounds_like_a_secret(tmp_path):
    write_trace(tmp_path, [], packages={"tiktoken": "0.9.0"})
    replay = {"signature": "0a1b", "skipped": {"they have no generated token": 2}}
    update_manifest(tmp_path, replay=replay)
    assert (Trace(tmp_path).engine.packages, Trace(tmp_path).replay) == ({"tiktoken": "0.9.0"}, replay)


def test_no_part_of_an_imported_trace_holds_a_secret(tmp_path):
    def line(number):
        url = f"https://user:hunter2/{number}@example.org/a"
        labels = dict.fromkeys(["id", "request_id", "group", "cache_salt", "unreplayable", "model"], url)
        event = {"time": 1, "kind": "label", "weight_version": 0, "details": {"label": url}}
        writer = {"engine": {"config": {"x": '{"password": "hunter2"}'}}, "events": [event], "dropped": {url: 1}}
        notes = {"writers": [writer], "replay": {"settings": {"hf_token": "hunter2"}, "engine": url}}
        return json.dumps({"prompt_token_ids": [1], "token_ids": [2], "logprobs": [-1], "trace": notes} | labels)

    (tmp_path / "dump.jsonl").write_text(f"{line(1)}\n{line(2)}\n")
    trace = import_dumps(tmp_path / "dump.jsonl", tmp_path / "trace")
    assert "hunter2" not in str([summarize(trace), trace.manifest, trace.table().to_pylist()])
    assert len({rollout.group for rollout in trace.rollouts()}) == 2
