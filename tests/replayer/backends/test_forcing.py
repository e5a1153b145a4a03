"""A replay tries forcing before it trusts it, and says what it ran with."""

import pytest

from rolltape import RolltapeError, Trace, replay
from tests.support import cli, make_rollout, write_trace
from tests.support.engines import V18, V32

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    ("worker", "mode", "settings", "why"),
    [
        ("Bypassing", "forced", {}, "cannot be forced on this engine: it kept its own tokens.*worker_cls"),
        ("FeedingItsOwn", "forced", {}, "cannot be forced on this engine: it went on from its own tokens"),
        ("SkippingRows", "score", {}, "leaves most positions of a prefill uncomputed"),
        ("QuantizedHead", "forced", {"head_dtype": "float32"}, "head is quantized"),
    ],
)
def test_an_engine_that_would_mislead_is_refused_at_its_start(tiny, tmp_path, worker, mode, settings, why):
    settings = settings | {"worker_cls": f"planted_workers.{worker}"}
    trace = write_trace(tmp_path / "trace", [make_rollout(0)], model=str(tiny[0]), dtype="float32")
    with pytest.raises(RolltapeError, match=why):
        replay(trace, tmp_path / "out", engine=V18, mode=mode, settings=settings)
    assert not (tmp_path / "out").exists()


def test_a_replay_prints_once_and_stores_what_it_ran_with(tiny, tmp_path):
    arguments = {"model": str(tiny[0]), "dtype": "float32", "enable_sleep_mode": True, "max_model_len": 64}
    arguments |= {"enable_batch_sharded_sampling": True, "kv_sharing_fast_prefill": True}
    config = {"worker.attention_backend": "FlashAttentionImpl 3", "env.VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    rollouts = [make_rollout(version, versions=[version], version_starts=[0]) for version in range(3)]
    write_trace(tmp_path / "trace", rollouts, model=str(tiny[0]), dtype="float32", arguments=arguments, config=config)

    options = ["--engine", V32, "--mode", "score", "--weights", tiny[1], "--other-weights", "--set", "dtype=bfloat16"]
    options += ["--no-noise"]
    said = cli("replay", tmp_path / "trace", "-o", tmp_path / "out", *options, "--set", "hf_token=hunter2").stderr
    conditions = Trace(tmp_path / "out").replay["conditions"]
    assert all(said.count(sentence) == 1 for sentence in conditions)
    assert "hunter2" not in said
    for expected in [
        f"Weight versions 0 to 2: {tiny[1]}",
        "dtype bfloat16 (recorded: float32); head bfloat16",
        "attention CPUAttentionBackendImpl (recorded: FlashAttentionImpl 3)",
        "did not pass: dtype=bfloat16, enforce_eager=true",
        "left out: enable_sleep_mode.",
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN unset",
        "cannot take: enable_batch_sharded_sampling=true, kv_sharing_fast_prefill=true",
    ]:
        assert any(expected in sentence for sentence in conditions), (expected, conditions)
    assert "--other-weights" in cli("info", tmp_path / "out").stderr
