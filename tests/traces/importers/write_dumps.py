"""Runs in a vLLM environment: has the real server, run-batch and torch.save write their files into a folder."""

import json
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urljoin

import requests
import torch

FOLDER, MODEL, PORT = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
ENGINE = ["--model", MODEL, "--dtype", "float32", "--enforce-eager", "--max-model-len", "256"]
SAMPLING = {"max_tokens": 6, "temperature": 1.5}
COMMON = {"model": MODEL} | SAMPLING
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
AS_IDS = {"return_tokens_as_token_ids": True}
WITH_IDS = {"return_token_ids": True}
CHAT = {"messages": [{"role": "user", "content": "Name a fish."}], "logprobs": True, "top_logprobs": 3} | WITH_IDS
REQUESTS = [
    ("completions", {"prompt": ["The sea", "A train is"], "n": 2, "seed": 10, "logprobs": 3} | WITH_IDS | AS_IDS),
    ("completions", {"prompt": [[5, 6, 7], [8]], "n": 2, "seed": 20, "logprobs": 0} | AS_IDS),
    ("completions", {"prompt": [5, 6, 7, 8], "echo": True, "seed": 30, "logprobs": 1} | AS_IDS),
    ("chat/completions", CHAT | AS_IDS | {"n": 2, "seed": 40, "top_p": 0.9}),
    ("chat/completions", CHAT | AS_IDS | {"n": 2, "seed": 80} | STREAM),
    ("completions", {"prompt": ["The sea", "A train is"], "seed": 90, "logprobs": 3} | WITH_IDS | AS_IDS | STREAM),
    ("completions", {"prompt": [5, 6, 7, 8], "echo": True, "seed": 100, "logprobs": 1} | AS_IDS | STREAM),
    ("../inference/v1/generate", {"token_ids": [5, 6], "sampling_params": SAMPLING | {"seed": 110, "logprobs": 3}}),
    ("chat/completions", CHAT | {"seed": 50, "max_tokens": 9999}),
]


def write_lines(name, lines):
    (FOLDER / name).write_text("".join(json.dumps(line) + "\n" for line in lines))


def http_log():
    address = ["--host", "127.0.0.1", "--port", PORT]
    server = subprocess.Popen([sys.executable, "-m", "vllm.entrypoints.openai.api_server", *ENGINE, *address])
    try:
        for path, body in REQUESTS:
            while server.poll() is None:
                try:
                    sent = body if "sampling_params" in body else COMMON | body
                    response = requests.post(urljoin(f"http://127.0.0.1:{PORT}/v1/", path), json=sent)
                    yield {"request": sent, "response": response.text if "stream" in body else response.json()}
                    break
                except requests.ConnectionError:
                    time.sleep(0.5)
    finally:
        server.terminate()
        server.wait()


def run_batch():
    bodies = {"one": CHAT | {"seed": 60}, "two": CHAT | AS_IDS | {"n": 2, "seed": 70}}
    line = {"method": "POST", "url": "/v1/chat/completions"}
    write_lines("batch_in.jsonl", [line | {"custom_id": name, "body": COMMON | body} for name, body in bodies.items()])
    files = ["-i", FOLDER / "batch_in.jsonl", "-o", FOLDER / "batch_out.jsonl"]
    subprocess.run([sys.executable, "-m", "vllm.entrypoints.openai.run_batch", *ENGINE, *files], check=True)


def slime_train_dump():
    sample = {
        "sample_index": 7,
        "rollout_position": 1,
        "tokens": torch.arange(20)[2:12:2],
        "response_lengths": 2,
        "loss_masks": torch.ones(2, dtype=torch.int32),
        "rollout_log_probs": torch.tensor([-0.5, -1.0]),
        "log_probs": torch.tensor([-0.75, -1.0], dtype=torch.bfloat16),
    }
    content = {"format_version": 2, "rollout_id": 4, "samples": [sample], "raw_reward": [0.0, 0.5]}
    torch.save(content, FOLDER / "train.pt")


slime_train_dump()
write_lines("http.jsonl", http_log())
run_batch()
