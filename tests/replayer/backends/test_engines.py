"""Free replays, the HTTP back end and bisect on real vLLM, with a tiny model."""

import shlex
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import psutil
import pytest

from rolltape.analysis.compare import compare
from rolltape.replayer.backends.http.server import Client, HttpSettings
from rolltape.replayer.driver import replay
from rolltape.replayer.environments import prepare
from rolltape.traces.reader import Trace
from tests.replayer.running import wait_for
from tests.support import cli, cli_json, make_rollout, write_trace
from tests.support.engines import V0, V18, V32, free_port, quick_replay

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
    page = (Path(__file__).parents[3] / "docs" / "bisect.md").read_text()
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
        scored = quick_replay(recording, tmp_path / "scored", engine=url, where="prompt_tokens < 50")
        free = quick_replay(recording, tmp_path / "free", engine=url, mode="free", where="temperature = 0")
        short = {"prompt_logprobs_limit": 9}
        stepped = quick_replay(recording, tmp_path / "stepped", engine=url, limit=3, settings=short)
    assert scored.replay["skipped"] == {"frequency_penalty, bad_words cannot be reproduced over HTTP": 1}
    for candidate in (scored, free, stepped):
        comparison = compare(recording, candidate)
        assert comparison.verdict == "parity" and comparison.metrics["max_abs_diff"] < 1e-3


def test_a_newer_server_scores_and_regenerates_what_older_ones_cannot(tiny_model, tmp_path):
    """The server samples the baseline itself, so each logprob has a known right value."""
    prompt, likeliest = [100, 200, 300], {"temperature": 0}

    def sampled(url, name, sampling, prompt=prompt, tokens=10):
        rollout = make_rollout(0, tokens, prompt_token_ids=prompt, sampling={"seed": 1} | sampling)
        source = write_trace(tmp_path / f"{name}-source", [rollout], model=str(tiny_model))
        [generated] = quick_replay(source, tmp_path / name, engine=url, mode="free", top_k=20).rollouts()
        return replace(generated, id=name)

    with vllm_serve(V32, tiny_model, tmp_path / "log", "--logprobs-mode", "processed_logprobs") as url:
        client = Client(url, HttpSettings())
        greedy = sampled(url, "greedy", likeliest)
        word = client.call("/detokenize", {"tokens": greedy.token_ids[:1].tolist()})["prompt"]
        made = [
            sampled(url, "banned", likeliest | {"bad_words": [word]}),
            sampled(url, "truncated", {"temperature": 0.8, "top_p": 0.9}),
            sampled(url, "penalised", {"temperature": 0.8, "repetition_penalty": 1.3}),
            sampled(url, "full", {"temperature": 1}, prompt=list(range(100, 602))),
            sampled(url, "grammar", likeliest | {"structured_outputs": {"choice": ["yes"]}}),
        ]
        spelled = client.call("/detokenize", {"tokens": made[-1].token_ids.tolist()})["prompt"]
        begun = client.call("/tokenize", {"prompt": "la la"})["tokens"]
        made.append(replace(greedy, id="begun", token_ids=np.resize(begun, 10), sampling={"bad_words": ["la la"]}))
        baseline = write_trace(tmp_path / "baseline", made, model=str(tiny_model))
        scored = quick_replay(baseline, tmp_path / "scored", engine=url)
    banned, truncated, _, full, *_ = made
    assert banned.token_ids[0] != greedy.token_ids[0] and spelled.startswith("yes")
    assert len(full.prompt_token_ids) + len(full.token_ids) == 512
    assert (truncated.top_ids != truncated.token_ids[:, None]).all(axis=1).any()
    assert scored.replay["skipped"] == {
        "structured_outputs cannot be reproduced over HTTP": 1,
        "a bad word that the rollout begins to spell cannot be scored over HTTP": 1,
    }
    found = {rollout.id: rollout for rollout in scored.rollouts()}
    for rollout in made[:4]:
        np.testing.assert_allclose(found[rollout.id].logprobs, rollout.logprobs, atol=1e-3, err_msg=rollout.id)
        np.testing.assert_allclose(found[rollout.id].top_logprobs, rollout.top_logprobs, atol=1e-3, err_msg=rollout.id)


def test_a_free_replay_repeats_its_own_engine_and_tells_another_ones_random_numbers_from_a_change(recording, tmp_path):
    same = compare(recording, replay(recording, tmp_path / "same", engine=V0, mode="free"))
    assert same.summary.tokens == recording.token_count and same.metrics["max_abs_diff"] < 1e-4

    settings = {"logprobs_mode": "processed_logprobs"}
    forked = compare(recording, replay(recording, tmp_path / "forked", engine=V18, mode="free", settings=settings))
    assert forked.verdict == "parity" and forked.summary.tokens < recording.token_count
    assert "fork" in [finding.code for finding in forked.summary.findings]
    # This build packs its linear weights away, and V0's does not.
    assert "down_proj" in forked.candidate.engine.part_digests == recording.engine.part_digests


def test_a_forced_token_that_the_grammar_forbids_is_a_finding_and_no_crash(tiny_model, tmp_path):
    rollout = make_rollout(0, sampling={"temperature": 1.0, "structured_outputs": {"json_object": True}})
    baseline = write_trace(tmp_path / "baseline", [rollout], model=str(tiny_model), dtype="float32")
    [replayed] = replay(baseline, tmp_path / "out", engine=V0).rollouts()
    assert np.isneginf(replayed.logprobs).tolist() == [True] + [False] * 19
