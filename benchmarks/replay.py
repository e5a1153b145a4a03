"""`forced` against the engine's plain generation, and `score` against its `prompt_logprobs`.

python -m benchmarks.replay [forced] [score]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.engine_runs import run_in_engine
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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder, counts = Path(scratch), {}
        for name, pairs in workloads().items():
            rollouts = [
                make_rollout(number, len(ids), prompt_token_ids=prompt, token_ids=ids, sampling={"temperature": 0.8})
                for number, (prompt, ids) in enumerate(pairs)
            ]
            counts[name] = write_trace(folder / "workloads" / name, rollouts).token_count
        print("| mode | workload | alternative | its tokens/s | rolltape | ratio |\n|---|---|---|---|---|---|")
        for mode in sys.argv[1:] or ALTERNATIVES:
            for name, (theirs, ours) in list(run_in_engine("replay_rates.py", folder, mode, MODEL).items())[1:]:
                rates = f"{counts[name] / theirs:.0f} | {counts[name] / ours:.0f} | {theirs / ours:.2f}"
                print(f"| {mode} | {name} | {ALTERNATIVES[mode]} | {rates} |")
