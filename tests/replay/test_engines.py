"""The driver, the HTTP back end and bisect on real vLLM, with a tiny model."""

import shlex
import socket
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
from tests.engines import V0, V18, record
from tests.replay.running import are_gone, started, wait_for, whole_rollouts
from tests.support import cli, cli_json, make_rollout, write_trace
from tests.tiny import write_model

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    model = write_model(folder / "model")
    # V0 applies min_p after top-p and V1 before it, which no setting changes.
    # The CPU build of 0.18.1 dies on a grammar.
    record(folder, V0, "offline", model=model, without=["truncated", "grammar"])
    return Trace((folder / "trace").rename(folder / "baseline"))


@contextmanager
def vllm_serve(spec, model, log, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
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


def test_a_server_with_processed_logprobs_matches_the_v0_recording(recording, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a-key-for-the-test")
    with vllm_serve(V18, recording.engine.model, tmp_path / "log", "--logprobs-mode", "processed_logprobs") as url:
        scored = replay(recording, tmp_path / "scored", engine=url, where="prompt_tokens < 50")
        free = replay(recording, tmp_path / "free", engine=url, mode="free", where="temperature = 0")
    assert scored.replay["skipped"] == {"frequency_penalty cannot be reproduced over HTTP": 1}
    for candidate in (scored, free):
        comparison = compare(recording, candidate)
        assert comparison.verdict == "parity" and comparison.metrics["max_abs_diff"] < 1e-3


def test_a_killed_replay_resumes_on_two_ray_workers(recording, tmp_path):
    # Made-up tokens keep the engine busy after the recorded rollouts are done.
    long = [make_rollout(number, tokens=700) for number in range(2)]
    baseline = write_trace(tmp_path / "baseline", [*recording.rollouts(), *long], **vars(recording.engine))
    command = ["replay", baseline.location, "-o", tmp_path / "out", "--engine", V0, "--set", "max_model_len=2048"]
    with started(*command) as driver:
        wait_for(lambda: whole_rollouts(tmp_path / "out"), seconds=600)
        children = driver.children(recursive=True)
        driver.kill()
    wait_for(lambda: are_gone(children))
    assert "Resuming" in cli(*command, "--workers", 2, env={"OMP_NUM_THREADS": "1"}).stderr
    replayed = Trace(tmp_path / "out")
    assert replayed.finished and len(replayed.sources) == 3
    found = {rollout.id: rollout.logprobs for rollout in replayed.rollouts()}
    assert replayed.rollout_count == len(found) == baseline.rollout_count
    for rollout in recording.rollouts():
        np.testing.assert_allclose(found[rollout.id], rollout.logprobs, atol=1e-3)


def test_a_selected_rollout_still_meets_the_stale_cache_that_it_read(tmp_path):
    weights = [write_model(tmp_path / f"version-{seed}", seed) for seed in range(2)]
    baseline, _ = record(tmp_path, V18, "updates", model=weights[0], updated=weights[1])
    replayed = replay(baseline, tmp_path / "out", engine=V18, where="cached_tokens > 0", weights=weights)
    assert replayed.rollout_count == 1
    assert compare(baseline, replayed).metrics["max_abs_diff"] < 1e-3
