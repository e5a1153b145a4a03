"""A stand-in for a vLLM server, with a toy model, for faults that a real one cannot be made to show on cue."""

import json
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import numpy as np

from tests.support import make_rollout, write_trace

VOCABULARY = 50


def logprobs_after(token, temperature=1.0, allowed=None, top_k=-1):
    logits = np.random.default_rng(token).normal(0, 2, VOCABULARY) / temperature
    if allowed:
        logits[~np.isin(np.arange(VOCABULARY), allowed)] = -np.inf
    if top_k > 0:
        logits[logits < np.sort(logits)[-top_k]] = -np.inf
    return logits - np.logaddexp.reduce(logits)


def toy_trace(path, count=12, temperature=1.0, **engine):
    """Groups of three, with the toy model's own logprobs."""
    rollouts = []
    for number in range(count):
        prompt, tokens = [number, 7], np.random.default_rng(number).integers(0, VOCABULARY, 6).tolist()
        logprobs = [logprobs_after(a, temperature)[b] for a, b in pairwise([7, *tokens])]
        fields = {"sampling": {"temperature": temperature}, "group": f"g{number // 3}"}
        rollouts.append(make_rollout(number, prompt_token_ids=prompt, logprobs=logprobs, **fields))
        rollouts[-1].token_ids = tokens
    return write_trace(path, rollouts, **{"model": "toy"} | engine)


class Toy(ThreadingHTTPServer):
    request_queue_size = 64
    processed = False
    processes_prompts = False
    key = None
    moved_to = None
    max_model_len = 100
    has_logprob_token_ids = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked = []  # the number of each rollout that was asked for, which its prompt starts with
        self.bodies = []
        self.last_request = None  # its path and headers
        self.before = lambda number: None  # may block, or return a status to fail with

    def is_invalid(self, body):
        is_malformed = self.has_logprob_token_ids and not isinstance(body.get("logprob_token_ids", []), list)
        return is_malformed or len(body["prompt"]) + body["max_tokens"] > self.max_model_len

    def complete(self, body):
        prompt = body["prompt"]
        choice = {}
        if "prompt_logprobs" in body:
            temperature = body["temperature"] if self.processes_prompts else 1.0
            rows = [_top(logprobs_after(a, temperature), body["prompt_logprobs"], b) for a, b in pairwise(prompt)]
            choice["prompt_logprobs"] = [None, *({t: {"logprob": v} for t, v in row.items()} for row in rows)]
        if "logprobs" in body:
            processed = logprobs_after(prompt[-1], body["temperature"], body.get("allowed_token_ids"), body["top_k"])
            chosen = body.get("logprob_token_ids", []) if self.has_logprob_token_ids else []
            reported = processed if self.processed else logprobs_after(prompt[-1])
            row = _top(reported, 0 if chosen else body["logprobs"], processed.argmax(), *chosen)
            choice["logprobs"] = {"top_logprobs": [{f"token_id:{token}": value for token, value in row.items()}]}
        return {"choices": [choice]}


def _top(logprobs, width, *also):
    return {int(token): max(logprobs[token], -9999) for token in [*np.argsort(-logprobs)[:width], *also]}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(None, {"version": "0.18.1", "data": [{"id": "toy", "max_model_len": self.server.max_model_len}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = 400 if self.server.is_invalid(body) else None
        if body["prompt"] != [1, 2, 3]:
            self.server.asked.append(body["prompt"][0])
            self.server.bodies.append(body)
            status = self.server.before(body["prompt"][0]) or status
        self._answer(status, None if status else self.server.complete(body))

    def _answer(self, status, content):
        self.server.last_request = self.path, self.headers
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            status = 401
        with suppress(ConnectionError):
            self.send_response(307 if self.server.moved_to else status or 200)
            if self.server.moved_to:
                self.send_header("Location", self.server.moved_to + self.path)
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"message": "too long: 99"}} if status else content).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with Toy() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def refusing():
    """The URL of a port that is held, so that nothing else can listen there."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
