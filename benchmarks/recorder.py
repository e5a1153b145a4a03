"""What recording costs: CPU per token, throughput, bytes, what a kill loses, and memory.

python -m benchmarks.recorder [cpu] [throughput] [size] [kills] [memory]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np
import psutil
import zstandard

from benchmarks.engine_runs import run_in_engine
from rolltape.traces.export import export
from rolltape.traces.format.journal import End
from rolltape.traces.reader import Trace
from tests.recorder.stand_in import open_queue, start, step_of
from tests.support import MODEL
from tests.support.models import write_model


def cpu(folder):
    costs = run_in_engine("recorder_cost.py", folder, "cpu", write_model(folder / "model"))
    print("| µs of CPU per token | no top-k | top-5 |\n|---|---|---|")
    for name in costs["0"]:
        print(f"| {name} | {costs['0'][name]:.3f} | {costs['5'][name]:.3f} |")


def throughput(folder):
    print("| model | ms a step | pairs | with the recorder over without | ms a fingerprint |\n|---|---|---|---|---|")
    row = "| {} | {step:.0f} | {pairs} | {mean:.4f} ± {margin:.4f} | {fingerprint:.1f} |"
    for name, model in {"real": MODEL, "tiny": write_model(folder / "model")}.items():
        (folder / name).mkdir()
        ratio = run_in_engine("recorder_cost.py", folder / name, "throughput", model)
        print(row.format(name, **ratio), flush=True)


def size(folder):
    run_in_engine("recorder_cost.py", folder, "size", MODEL)
    export(trace := Trace(folder / "real"), folder / "real.jsonl")
    rows = [json.loads(line) for line in (folder / "real.jsonl").read_text().splitlines()]
    lines = "".join(json.dumps({k: v for k, v in row.items() if k != "trace"}) + "\n" for row in rows)
    tokens = trace.token_count
    sizes = {
        "rolltape segments": sum(file.stat().st_size for file in (folder / "real").rglob("*.zst")),
        "JSONL, zstd level 3": len(zstandard.compress(lines.encode())),
        "JSONL": len(lines),
    }
    print(f"\n| {tokens:,} real tokens | bytes per token |\n|---|---|")
    for name, size in sizes.items():
        print(f"| {name} | {size / tokens:.2f} |")


def kills(folder):
    run_in_engine("recorder_cost.py", folder, "kills", write_model(folder / "model"))
    lost = []
    for run in (folder / "killed").iterdir():
        steps = [json.loads(line) for line in (run / "steps.jsonl").read_text().splitlines()]
        kept = np.searchsorted(np.cumsum([step["tokens"] for step in steps]), Trace(run / "trace").token_count, "right")
        lost.append(steps[-1]["time"] - steps[kept - 1]["time"])
    print(f"{len(lost)} kills lost {np.median(lost):.2f} s at the median and {max(lost):.2f} s at most")


def memory(folder, total=100_000_000, batch=256, length=512):
    began = time.monotonic()
    queue, random = open_queue(folder / "long"), np.random.default_rng(0)
    print(f"The writing process started in {time.monotonic() - began:.2f} s.\n")
    processes = psutil.Process(), psutil.Process(queue.writer.pid)
    print("| tokens | feeding process, resident MiB | writing process |\n|---|---|---|")
    waves = total // (batch * length) + 1
    for wave in range(waves):
        keys = np.arange(wave * batch, (wave + 1) * batch)
        for key in keys.tolist():
            queue.put(msgspec.structs.replace(start(key), prompt=np.arange(512, dtype=np.int32).tobytes()), 2048)
        ids, logprobs = (
            random.integers(0, 50_000, (length, batch, 1), np.int32),
            -random.random((length, batch, 1), np.float32),
        )
        for step in range(length):
            queue.put(step_of(keys.tolist(), 0, ids[step], logprobs[step]), 16 * batch)
        for key in keys.tolist():
            queue.put(End(key, length, "length", None))
        time.sleep(0.05)
        if (wave + 1) % (waves // 5) == 0:
            resident = " | ".join(f"{process.memory_info().rss / 2**20:.0f}" for process in processes)
            print(f"| {(wave + 1) * batch * length:,} | {resident} |")
    queue.close(None)
    assert Trace(folder / "long").token_count == waves * batch * length


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cpu, throughput, size, kills, memory)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
        print()
