"""The noise floor on fresh, healthy pairs: vLLM in bfloat16 against transformers in float32.

python -m benchmarks.floor [SEED [ROLLOUTS_PER_TEMPERATURE [TOKENS]]]
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from rolltape.analysis.compare import compare
from rolltape.replayer.driver import replay
from rolltape.traces.writer import TraceWriter
from tests.support.engines import IN_PROCESS, V18, run

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
_PROGRAM = Path(__file__).with_name("floor_program.py")


def healthy_pair(folder, model, seed, count, tokens):
    command = ["python", _PROGRAM, model, seed, count, tokens]
    run("record", "-o", folder / "engine", "--engine", V18, "--", *command, env=IN_PROCESS)
    reference = replay(folder / "engine", folder / "reference", engine="transformers", settings={"dtype": "float32"})
    return compare(folder / "engine", reference)


def lateness(healthy, folder, fault=1.0):
    """Lowers the candidate's logprobs from a random position on; how many tokens late each rollout is flagged."""
    random, onsets = np.random.default_rng(0), {}
    with TraceWriter(folder / "faulty", healthy.candidate.engine) as writer:
        for rollout in healthy.candidate.rollouts():
            positions = np.arange(len(rollout.logprobs))
            onset = onsets[rollout.id] = random.integers(len(positions) // 4, len(positions) * 3 // 4)
            writer.add(replace(rollout, logprobs=rollout.logprobs - fault * (positions >= onset)))
    rows = compare(healthy.baseline, folder / "faulty").rollouts.to_pylist()
    return np.array(
        [row["first_divergence"] - onsets[row["id"]] for row in rows if row["first_divergence"] is not None]
    )


def main(seed=0, count=2, tokens=48):
    print("| Model | Tokens | Mean abs delta | Noise | Verdict | Flagged | Planted: found | Early | Latest |")
    print("|---" * 9 + "|")
    for model in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            healthy = healthy_pair(Path(folder), model, seed, count, tokens)
            late, summary = lateness(healthy, Path(folder)), healthy.summary
        figures = [f"{summary.metrics[name]:.3f}" for name in ("mean_abs_diff", "noise")]
        flagged = f"{summary.diverged_rollouts} of {summary.rollouts}"
        print(
            "",
            model,
            summary.tokens,
            *figures,
            summary.verdict,
            flagged,
            len(late),
            (late < 0).sum(),
            late.max(),
            "",
            sep=" | ",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
