"""`forced` against the engine's plain generation, and `score` against its `prompt_logprobs`.

python -m benchmarks.replay [forced] [score]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.engine_runs import run_in_engine
from rolltape.replayer.backends.reference.batching import build_tree
from tests.support import MODEL, make_rollout, write_trace

ALTERNATIVES = {"forced": "plain generation", "score": "`prompt_logprobs`"}


def workloads():
    random = np.random.default_rng(0)

    def tokens(count):
        return random.integers(100, 40_000, count)

    def completion():
        return tokens(random.integers(16, 160))

    groups = [(prompt, completion()) for prompt in (tokens(512), tokens(512)) for _ in range(8)]
    turns = []
    for _ in range(2):
        history = tokens(256)
        for _ in range(4):
            turns.append((history, completion()))
            history = np.concatenate([*turns[-1], tokens(24)])
    alone = [(tokens(256), completion()) for _ in range(8)]
    return {
        "0 warming up": [(tokens(200), tokens(8))] * 8,
        "groups of 8": groups,
        "multi-turn": turns,
        "no sharing": alone,
    }


def flop_bound(pairs):
    """The multiplications of `prompt_logprobs`, over those of each prefix once and the head at generated positions."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    shared_heads = config["num_key_value_heads"] / config["num_attention_heads"]
    body = layers * hidden * (2 * hidden * (1 + shared_heads) + 3 * config["intermediate_size"])
    head = hidden * config["vocab_size"]

    def cost(depths, scored):
        return body * len(depths) + 2 * layers * hidden * depths.sum() + head * scored

    sequences = [np.concatenate(pair) for pair in pairs]
    every = np.concatenate([np.arange(len(ids)) for ids in sequences])
    needed = build_tree([ids[:-1] for ids in sequences]).depths
    return cost(every, len(every)) / cost(needed, sum(len(ids) for _, ids in pairs))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder, counts = Path(scratch), {}
        for name, pairs in workloads().items():
            rollouts = [
                make_rollout(number, len(ids), prompt_token_ids=prompt, token_ids=ids, sampling={"temperature": 0.8})
                for number, (prompt, ids) in enumerate(pairs)
            ]
            counts[name] = write_trace(folder / "workloads" / name, rollouts).token_count
        print("| mode | workload | alternative | its tokens/s | rolltape | ratio | bound |\n" + "|---" * 7 + "|")
        for mode in sys.argv[1:] or ALTERNATIVES:
            for name, (theirs, ours) in list(run_in_engine("replay_rates.py", folder, mode, MODEL).items())[1:]:
                rates = f"{counts[name] / theirs:.0f} | {counts[name] / ours:.0f} | {theirs / ours:.2f}"
                bound = flop_bound(workloads()[name]) if mode == "score" else 1
                print(f"| {mode} | {name} | {ALTERNATIVES[mode]} | {rates} | {bound:.2f} |")
