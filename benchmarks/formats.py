"""import and export beside DuckDB's COPY: python -m benchmarks.formats [TOKENS]

Each side is a whole process. DuckDB converts between JSONL and Parquet, and checks nothing.
"""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rolltape.recorder.trainer.log import TrainerLog
from rolltape.traces.engine import Engine
from rolltape.traces.rollout import Rollout
from rolltape.traces.writer import TraceWriter

PROMPT_TOKENS = 128
RUNS = 5
DUCKDB = """
import sys, duckdb
how = "COMPRESSION zstd" if sys.argv[2].endswith("parquet") else "FORMAT json"
duckdb.sql(f"COPY (FROM '{sys.argv[1]}') TO '{sys.argv[2]}' ({how})")
"""


def plain_lines(tokens: int, mean_length: int, top_k: int = 0) -> Iterator[dict[str, Any]]:
    random = np.random.default_rng(0)
    for number, length in enumerate(random.integers(1, 2 * mean_length, tokens // mean_length)):
        ids = random.integers(0, 150_000, PROMPT_TOKENS + length).tolist()
        line = {"id": str(number), "model": "m", "sampling": {"temperature": 1.0}}
        line |= {"prompt_token_ids": ids[:PROMPT_TOKENS], "token_ids": ids[PROMPT_TOKENS:]}
        line["logprobs"] = (-random.exponential(1, length)).astype(np.float32).tolist()
        if top_k:
            values = (-np.sort(random.exponential(3, (length, top_k)))).astype(np.float32).tolist()
            top_ids = random.integers(0, 150_000, (length, top_k)).tolist()
            line["top_logprobs"] = [list(zip(*token, strict=True)) for token in zip(top_ids, values, strict=True)]
        yield line


def nemo_lines(tokens: int, mean_length: int) -> Iterator[dict[str, Any]]:
    for line in plain_lines(tokens, mean_length):
        before, after = [0] * PROMPT_TOKENS, [0] * (2 * mean_length - len(line["token_ids"]))
        logprobs = [[*map(float, before), *line["logprobs"], *map(float, after)]]
        yield {
            "idx": int(line["id"]),
            "token_ids": [line["prompt_token_ids"] + line["token_ids"] + after],
            "token_loss_mask": [before + [1] * len(line["token_ids"]) + after],
            "generation_logprobs": logprobs,
            "prev_logprobs": logprobs,
        }


def timed(arguments: Sequence[object], output: Path) -> tuple[float, float]:
    """Seconds on the clock, and of CPU."""

    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    shutil.rmtree(output) if output.is_dir() else output.unlink(missing_ok=True)
    started, used = time.perf_counter(), cpu()
    subprocess.run([sys.executable, *map(str, [*arguments, output])], check=True, capture_output=True)
    return time.perf_counter() - started, cpu() - used


def race(name: str, ours: tuple[list[object], Path], duckdb: tuple[list[object], Path]) -> None:
    """The two take turns, so that a busy machine slows both."""
    runs = [[timed(*side) for side in (ours, duckdb)] for _ in range(RUNS)]
    medians = np.median(runs, axis=0)
    cells = [f"{clock:.2f} ({cpu:.2f})" for clock, cpu in medians]
    clock, cpu = medians[1] / medians[0]
    print(f"| {name} | {' | '.join(cells)} | {clock:.1f}× ({cpu:.1f}×) |", flush=True)


def measure(name: str, lines: Iterator[dict[str, Any]], folder: Path) -> None:
    dump, trace, table = folder / "dump.jsonl", folder / "trace", folder / "duckdb.parquet"
    with dump.open("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
    race(f"Import {name}", (["-m", "rolltape", "import", dump, "-o"], trace), (["-c", DUCKDB, dump], table))
    if "NeMo" not in name:
        race("Export them", (["-m", "rolltape", "export", trace, "-o"], dump), (["-c", DUCKDB, table], dump))


def trainer_log(folder: Path, steps: int = 10, rows: int = 512, tokens: int = 1024) -> None:
    random = np.random.default_rng(0)
    batches = random.integers(0, 150_000, (steps, rows, PROMPT_TOKENS + tokens))
    logprobs = -random.exponential(1, (rows, tokens)).astype(np.float32)
    with TraceWriter(folder, Engine()) as writer:
        for number, ids in enumerate(batches.reshape(steps * rows, -1)):
            writer.add(Rollout(str(number), ids[:PROMPT_TOKENS], ids[PROMPT_TOKENS:], logprobs[0]))
    masks = np.ones_like(batches[0]), np.ones((rows, tokens), np.int64)
    in_loop, in_all = time.thread_time(), time.process_time()
    with TrainerLog(folder) as log:
        for ids in batches:
            log.add(ids, *masks, logprobs)
        in_loop = time.thread_time() - in_loop
    each = 1000 / steps
    print(f"\nTrainerLog, CPU ms for a batch of {rows} × {tokens:,} tokens: {in_loop * each:.0f} in `add`,", end=" ")
    print(f"{(time.process_time() - in_all) * each:.0f} with pairing and writing.")


def main() -> None:
    tokens = int(float(sys.argv[1])) if len(sys.argv) > 1 else 10_000_000
    cases = {
        f"{tokens:,} tokens, 1,000 a rollout": plain_lines(tokens, 1000),
        f"{tokens // 5:,} tokens, 50 a rollout": plain_lines(tokens // 5, 50),
        f"{tokens // 10:,} tokens with top-5": plain_lines(tokens // 10, 1000, top_k=5),
        f"{tokens // 4:,} tokens from NeMo-RL": nemo_lines(tokens // 4, 1000),
    }
    print("| Seconds (CPU seconds) | rolltape | DuckDB `COPY` | Speed-up |\n|---|--:|--:|--:|")
    for name, lines in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            measure(name, lines, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        trainer_log(Path(folder))


if __name__ == "__main__":
    main()
