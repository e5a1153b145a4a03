"""Scoring over HTTP at a server's limits, against the toy server. test_engines.py has the real ones."""

import time
from itertools import pairwise

import numpy as np
import pytest

from rolltape.replayer.backends.http.server import Client, HttpSettings, Refused
from rolltape.replayer.driver import replay
from rolltape.traces.errors import RolltapeError
from tests.replayer.toy_server import logprobs_after, refusing, serving, toy_trace
from tests.support import write_trace

pytestmark = pytest.mark.usefixtures("own_cache")


def logprobs_of(trace):
    return np.array([rollout.logprobs for rollout in sorted(trace.rollouts(), key=lambda rollout: rollout.id)])


@pytest.mark.parametrize("processed", [False, True])
def test_prompt_logprobs_stay_within_their_limit(server, baseline, tmp_path, processed):
    server.processed = processed
    replayed = replay(baseline, tmp_path / "out", engine=server.url, settings={"prompt_logprobs_limit": 4})
    np.testing.assert_allclose(logprobs_of(replayed), logprobs_of(baseline), atol=1e-5)
    assert {len(body["prompt"]) for body in server.bodies if "prompt_logprobs" in body} == {4}


def test_the_default_limit_keeps_a_long_prompt_from_prompt_logprobs(server, tmp_path):
    [rollout] = toy_trace(tmp_path / "toy", count=1).rollouts()
    rollout.prompt_token_ids, server.max_model_len = np.full(2000, 7), 4096
    baseline = write_trace(tmp_path / "baseline", [rollout], model="toy")
    replayed = replay(baseline, tmp_path / "out", engine=server.url)
    np.testing.assert_allclose(logprobs_of(replayed), logprobs_of(baseline), atol=1e-5)
    assert not any("prompt_logprobs" in body for body in server.bodies)


def test_a_v0_server_gets_one_request_for_prompt_logprobs_at_a_time(server, tmp_path):
    baseline, running, peaks = toy_trace(tmp_path / "baseline", temperature=0.6), [], []

    def count(number):
        running.append(number)
        time.sleep(0.01)
        peaks.append(len(running))
        running.remove(number)

    server.processed, server.processes_prompts, server.before = True, True, count
    replayed = replay(baseline, tmp_path / "out", engine=server.url)
    np.testing.assert_allclose(logprobs_of(replayed), logprobs_of(baseline), atol=1e-5)
    assert peaks == [1] * 12


def test_rollouts_that_fill_the_context_are_scored(server, baseline, tmp_path):
    expected, server.max_model_len = logprobs_of(baseline), 8
    np.testing.assert_allclose(logprobs_of(replay(baseline, tmp_path / "full", engine=server.url)), expected, atol=1e-5)

    server.max_model_len = 7
    one_past = replay(baseline, tmp_path / "one-past", engine=server.url)
    np.testing.assert_allclose(logprobs_of(one_past)[:, :-1], expected[:, :-1], atol=1e-5)
    assert all(rollout.unknown.tolist() == [False] * 5 + [True] for rollout in one_past.rollouts())
    assert "max_model_len" in str(one_past.replay["not_reproduced"])

    server.max_model_len = 6
    with pytest.raises(RolltapeError, match="longer than the server's max_model_len"):
        replay(baseline, tmp_path / "too-long", engine=server.url)


@pytest.mark.parametrize("has_field", [False, True])
def test_unlisted_tokens_under_truncation_are_asked_for_only_where_the_server_can_tell(server, tmp_path, has_field):
    rollouts = list(toy_trace(tmp_path / "toy", count=6).rollouts())
    for rollout in rollouts:
        rollout.sampling = {"temperature": 1.0, "top_k": 35}
        rollout.logprobs = [logprobs_after(a, top_k=35)[b] for a, b in pairwise([7, *rollout.token_ids])]
    baseline = write_trace(tmp_path / "baseline", rollouts, model="toy")
    server.processed, server.has_logprob_token_ids = True, has_field
    found = logprobs_of(replay(baseline, tmp_path / "out", engine=server.url))
    known = ~np.isnan(found)
    np.testing.assert_allclose(found[known], logprobs_of(baseline)[known], atol=1e-5)
    assert known.all() == np.isneginf(found).any() == has_field
    assert any("logprob_token_ids" in body for body in server.bodies) == has_field


def test_a_list_that_another_request_spoilt_is_asked_for_again(server, tmp_path):
    baseline, complete = toy_trace(tmp_path / "baseline", count=2, temperature=0.6), server.complete

    def spoil_every_other(body):
        answer = complete(body)
        if len(server.bodies) % 2:
            answer["choices"][0]["logprobs"]["top_logprobs"] = [{"token_id:3": -1.0, "token_id:0": -9999.0}]
        return answer

    server.processed, server.complete = True, spoil_every_other
    replayed = replay(baseline, tmp_path / "out", engine=server.url, settings={"concurrency": 1})
    np.testing.assert_allclose(logprobs_of(replayed), logprobs_of(baseline), atol=1e-5)


@pytest.mark.parametrize(
    ("status", "requests", "error", "said"),
    [(400, 1, Refused, "answered 400"), (500, 2, Refused, "answered 500"), (429, 2, RolltapeError, "unavailable")],
)
def test_only_a_failure_that_may_pass_is_tried_again(server, status, requests, error, said):
    server.before = lambda number: status
    with pytest.raises(error, match=said):
        Client(server.url, HttpSettings(retries=1)).call("/v1/completions", {"prompt": [5], "max_tokens": 1})
    assert len(server.asked) == requests


def test_a_server_that_is_down_is_named():
    with refusing() as url, pytest.raises(RolltapeError, match=f"cannot reach {url}: .*refused. Check"):
        Client(url, HttpSettings(retries=1)).call("/version")


def test_the_api_key_does_not_follow_a_redirect_to_another_server(server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a-key-for-the-test")
    with serving() as other:
        server.moved_to = other.url
        Client(server.url, HttpSettings()).call("/version")
    assert "Authorization" in server.last_request[1] and "Authorization" not in other.last_request[1]


def test_the_proxy_variables_are_obeyed(server, monkeypatch):
    monkeypatch.delenv("NO_PROXY", raising=False)
    with serving() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:word@"))
        for exempt in ("", "127.0.0.1"):
            monkeypatch.setenv("no_proxy", exempt)
            Client(server.url, HttpSettings()).call("/version")
            assert bool(server.last_request) == bool(exempt)
    path, headers = proxy.last_request
    assert path == f"{server.url}/version" and headers["Proxy-Authorization"] == "Basic bWU6d29yZA=="
