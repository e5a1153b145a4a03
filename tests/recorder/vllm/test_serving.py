"""`vllm serve` with two tensor-parallel workers, recorded until it is killed."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import psutil
import pytest

from rolltape import Trace
from tests.support.engines import SHARED_CORES, V18, free_port

pytestmark = pytest.mark.engine

API_KEY = "hunter2-on-the-command-line"
# Tokens that take far longer than the test.
ENDLESS = 200_000
ASKED = {"model": "tiny", "max_tokens": 6, "seed": 1, "ignore_eos": True, "return_token_ids": True}


def post(port, path, **body):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/{path}", json.dumps(ASKED | body).encode(), headers)
    return urllib.request.urlopen(request, timeout=300)


def chunks(stream):
    lines = (line.removeprefix(b"data: ").strip() for line in stream)
    return (json.loads(line)["choices"][0] for line in lines if line.startswith(b"{"))


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("serve")
    port = free_port()
    serve = ["vllm", "serve", tiny[0], "--served-model-name", "tiny", "--host", "127.0.0.1", "--port", port]
    serve += ["--api-key", API_KEY, "--enforce-eager", "--dtype", "float32", "--tensor-parallel-size", 2]
    serve += ["--hf-overrides", json.dumps({"max_position_embeddings": ENDLESS + 100})]
    command = [sys.executable, "-m", "rolltape", "record", "-o", folder / "trace", "--engine", V18, "--", *serve]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=os.environ | SHARED_CORES)
    try:
        while "startup complete" not in (text := (folder / "log").read_text()):
            assert process.poll() is None, text[-4000:]
            time.sleep(0.5)
        replies = {
            "completion": json.load(post(port, "completions", prompt="Hello", n=2, logprobs=0))["choices"],
            "chat": json.load(post(port, "chat/completions", messages=[{"role": "user", "content": "Hi"}]))["choices"],
            "stream": list(chunks(post(port, "completions", prompt="Once", stream=True, logprobs=0))),
        }
        with post(port, "completions", prompt="Gone", stream=True, max_tokens=ENDLESS) as abandoned:
            next(chunks(abandoned))
        with post(port, "completions", prompt="Endless", stream=True, max_tokens=ENDLESS) as endless:
            stream = chunks(endless)
            replies["in flight"] = next(stream)["token_ids"]
            while not shows_both_long_requests(Trace(folder / "trace")):
                replies["in flight"] += next(stream)["token_ids"]
            kill_children(process)
        yield Trace(folder / "trace"), replies, process.wait(60)
    finally:
        kill_children(process)
        process.kill()


def shows_both_long_requests(trace):
    reasons = {rollout.id: rollout.finish_reason for rollout in trace.rollouts() if len(rollout.token_ids)}
    return (reasons.get("0-4"), reasons.get("0-5")) == ("abort", "partial")


def kill_children(process):
    with suppress(psutil.NoSuchProcess):
        for child in reversed(psutil.Process(process.pid).children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                child.kill()


def test_completions_chat_and_streams_are_each_recorded_once(served):
    trace, replies, _ = served
    assert (len(trace.sources), trace.rollout_count) == (1, 6)
    assert "weights" not in [event.kind for event in trace.sources[0].events]
    logprobs = {tuple(rollout.token_ids.tolist()): rollout.logprobs.tolist() for rollout in trace.rollouts()}
    for choice in replies["completion"]:
        assert logprobs[tuple(choice["token_ids"])] == choice["logprobs"]["token_logprobs"]
    streamed = tuple(token for chunk in replies["stream"] for token in chunk["token_ids"])
    assert logprobs[streamed] == [value for chunk in replies["stream"] for value in chunk["logprobs"]["token_logprobs"]]
    (chat,) = replies["chat"]
    assert chat["logprobs"] is None
    assert max(logprobs[tuple(chat["token_ids"])]) < 0


def test_a_killed_server_leaves_an_unfinished_trace_with_its_rollouts_in_flight(served):
    trace, replies, code = served
    rollouts = {rollout.id: rollout for rollout in trace.rollouts()}
    assert code == 128 + signal.SIGKILL
    assert not trace.finished
    assert (rollouts["0-4"].finish_reason, rollouts["0-5"].finish_reason) == ("abort", "partial")
    shared = min(len(replies["in flight"]), len(rollouts["0-5"].token_ids))
    assert rollouts["0-5"].token_ids[:shared].tolist() == replies["in flight"][:shared]


def test_the_api_key_is_not_in_the_trace(served):
    assert API_KEY not in repr(served[0].engine)
    assert served[0].engine.arguments["tensor_parallel_size"] == 2
