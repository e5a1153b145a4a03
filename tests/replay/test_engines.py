"""Free replays, the HTTP back end and bisect on real vLLM, with a tiny model."""

import shlex
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import psutil
import pytest

from rolltape.analysis.comparison import compare
from rolltape.replayer.driver import replay
from rolltape.replayer.environments import prepare
from rolltape.traces.reader import Trace
from tests.engines import V0, V18, free_port, record
from tests.replay.running import wait_for
from tests.support import cli, cli_json, make_rollout, write_trace
from tests.tiny import write_model

pytestmark = pytest.mark.engine


@contextmanager
def vllm_serve(spec, model, log, *flags):
    port = free_port()
    url, environment = f"http://127.0.0.1:{port}", prepare(spec)
    command = [environment.python.with_name("vllm"), "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--dtype", "float32", "--max-model-len", "512", "--enforce-eager", *flags]

    def is_up():
        assert server.poll() is None, log.read_text()[-3000:]
        with suppress(OSError), urlopen(f"{url}/health"):
            return True

    with log.open("w") as file:
        server = psutil.Popen(command, env=environment.variables(), stdout=file, stderr=subprocess.STDOUT)
    try:
        wait_for(is_up, seconds=600)
        yield url
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                process.kill()
        server.wait()


def test_bisect_finds_the_logprobs_mode_as_its_page_says_and_reuses_its_runs(recording):
    page = (Path(__file__).parents[2] / "docs" / "bisect.md").read_text()
    typed, _, printed = page.split("```console\n$ rolltape ")[1].split("```")[0].partition("\n")
    folder = Path(recording.location).parent
    assert cli(*shlex.split(typed), cwd=folder).stdout == printed
    assert "Replaying" not in cli(*shlex.split(typed), cwd=folder).stderr
    found = cli_json(*shlex.split(typed), cwd=folder)
    assert found["settings"] == {"logprobs_mode": "processed_logprobs"}
    assert [trial["verdict"] for trial in found["trials"]] == ["diverged", "parity", "diverged"]
    assert Trace(folder / found["minimal"]).rollout_count == 1


@pytest.mark.parametrize(("spec", "flags"), [(V0, []), (V18, ["--logprobs-mode", "processed_logprobs"])])
def test_a_server_with_processed_logprobs_matches_the_v0_recording(recording, spec, flags, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a-key-for-the-test")
    with vllm_serve(spec, recording.engine.model, tmp_path / "log", *flags) as url:
        scored = replay(recording, tmp_path / "scored", engine=url, where="prompt_tokens < 50")
        free = replay(recording, tmp_path / "free", engine=url, mode="free", where="temperature = 0")
    assert scored.replay["skipped"] == {"frequency_penalty, bad_words cannot be reproduced over HTTP": 1}
    for candidate in (scored, free):
        comparison = compare(recording, candidate)
        assert comparison.verdict == "parity" and comparison.metrics["max_abs_diff"] < 1e-3


def test_a_free_replay_repeats_its_own_engine_and_tells_another_ones_random_numbers_from_a_change(recording, tmp_path):
    same = compare(recording, replay(recording, tmp_path / "same", engine=V0, mode="free"))
    assert same.summary.tokens == recording.token_count and same.metrics["max_abs_diff"] < 1e-4

    settings = {"logprobs_mode": "processed_logprobs"}
    forked = compare(recording, replay(recording, tmp_path / "forked", engine=V18, mode="free", settings=settings))
    assert forked.verdict == "parity" and forked.summary.tokens < recording.token_count
    # This build packs its linear weights away, and V0's does not.
    assert "down_proj" in forked.candidate.engine.part_digests == recording.engine.part_digests


def test_a_forced_token_that_the_grammar_forbids_is_a_finding_and_no_crash(tiny_model, tmp_path):
    rollout = make_rollout(0, sampling={"temperature": 1.0, "structured_outputs": {"json_object": True}})
    baseline = write_trace(tmp_path / "baseline", [rollout], model=str(tiny_model), dtype="float32")
    [replayed] = replay(baseline, tmp_path / "out", engine=V0).rollouts()
    assert np.isneginf(replayed.logprobs).tolist() == [True] + [False] * 19


def test_a_selected_rollout_still_meets_the_stale_cache_that_it_read(tmp_path):
    weights = [write_model(tmp_path / f"version-{seed}", seed) for seed in range(2)]
    baseline, _ = record(tmp_path, V18, "updates", model=weights[0], updated=weights[1])
    replayed = replay(baseline, tmp_path / "out", engine=V18, where="cached_tokens > 0", weights=weights)
    assert replayed.rollout_count == 1
    assert compare(baseline, replayed).metrics["max_abs_diff"] < 1e-3
