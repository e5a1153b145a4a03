import pytest

from rolltape.traces.secrets import scrub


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
    ],
)
def test_credentials_are_removed(setting):
    assert "hunter2" not in str(scrub(setting))


def test_a_secret_from_the_environment_is_removed_wherever_it_appears(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "hunter2hunter2")
    assert scrub({"served_model_name": "run-hunter2hunter2"}) == {"served_model_name": "run-<redacted>"}


def test_ordinary_settings_are_kept():
    settings = {"tokenizer": "org/name", "max_num_batched_tokens": 8, "tokenizer_mode": "auto", "hf_token": True}
    assert scrub(settings) == settings
