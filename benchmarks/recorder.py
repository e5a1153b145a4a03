"""What recording costs: CPU per token, throughput, bytes and memory.

python -m benchmarks.recorder [cpu] [throughput] [memory]
"""

import json
import sys
import tempfile
import time
from array import array
from pathlib import Path

import numpy as np
import psutil
import zstandard

from benchmarks.engine_runs import run_in_engine
from rolltape.recorder.backlog import End, Step
from rolltape.traces.exporters import export
from rolltape.traces.importers.dumps import import_dumps
from rolltape.traces.reader import Trace
from tests.recorder.stand_in import open_tape, start
from tests.support import MODEL
from tests.tiny import write_model


def cpu(folder):
    costs = run_in_engine("recorder_cost.py", folder, "cpu", write_model(folder / "model"))
    print("| µs of CPU per token | no top-k | top-5 |\n|---|---|---|")
    for name in costs["0"]:
        print(f"| {name} | {costs['0'][name]:.2f} | {costs['5'][name]:.2f} |")


def throughput(folder):
    ratio = run_in_engine("recorder_cost.py", folder, "throughput", MODEL)
    print("Throughput with the recorder over without: {median:.3f} ({least:.3f} to {most:.3f})".format(**ratio))
    # The runs were short recordings of their own. One writer is what a long job has.
    export(Trace(folder / "real"), folder / "real.jsonl")
    rows = [json.loads(line) for line in (folder / "real.jsonl").read_text().splitlines()]
    lines = "".join(json.dumps({k: v for k, v in row.items() if k not in ("writer", "source")}) + "\n" for row in rows)
    (folder / "plain.jsonl").write_text(lines)
    import_dumps([folder / "plain.jsonl"], folder / "one")
    tokens = Trace(folder / "one").token_count
    sizes = {
        "rolltape segments": sum(file.stat().st_size for file in (folder / "one").rglob("*.zst")),
        "JSONL, zstd level 3": len(zstandard.compress(lines.encode())),
        "JSONL": len(lines),
    }
    print(f"\n| {tokens:,} real tokens | bytes per token |\n|---|---|")
    for name, size in sizes.items():
        print(f"| {name} | {size / tokens:.2f} |")


def memory(folder, total=100_000_000, batch=256, length=512):
    tape, random, process = open_tape(folder / "long"), np.random.default_rng(0), psutil.Process()
    print("| tokens | resident MiB |\n|---|---|")
    waves = total // (batch * length) + 1
    for wave in range(waves):
        keys = np.arange(wave * batch, (wave + 1) * batch)
        for key in keys.tolist():
            tape.put(start(key)._replace(prompt_token_ids=array("i", range(512))), 2048)
        ids, logprobs = (
            random.integers(0, 50_000, (length, batch, 1), np.int32),
            -random.random((length, batch, 1), np.float32),
        )
        for step in range(length):
            tape.put(Step(keys, 0, ids[step], logprobs[step], None), 16 * batch)
        for key in keys.tolist():
            tape.put(End(key, length, "length", None))
        time.sleep(0.05)
        if (wave + 1) % (waves // 5) == 0:
            print(f"| {(wave + 1) * batch * length:,} | {process.memory_info().rss / 2**20:.0f} |")
    tape.close(None)
    assert Trace(folder / "long").token_count == waves * batch * length


if __name__ == "__main__":
    for part in sys.argv[1:] or ["cpu", "throughput", "memory"]:
        with tempfile.TemporaryDirectory() as scratch:
            {"cpu": cpu, "throughput": throughput, "memory": memory}[part](Path(scratch))
        print()
