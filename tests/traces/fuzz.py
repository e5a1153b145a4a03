"""Feeds the importers and the trace reader mutated files: python -m tests.traces.fuzz CASES [SEED]

A case must succeed or raise RolltapeError, within the caps on CPU time and memory. Prints the others.
"""

import copy
import gzip
import json
import os
import pickle
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import pyarrow as pa
import zstandard

from rolltape.traces.errors import RolltapeError
from rolltape.traces.export import export
from rolltape.traces.format import frames
from rolltape.traces.importers.dumps import import_dumps
from rolltape.traces.info import summarize
from rolltape.traces.reader import Trace
from rolltape.traces.storage import manifest
from tests.traces.importers import dumps

CPU_SECONDS = 5
MORE_ADDRESS_SPACE_BYTES = 6 * 2**30  # Arrow's allocator reserves far more than it touches
RESIDENT_BYTES = 512 * 2**20
ODD_VALUES = [None, True, 0, -1, 1.5, 2**31 - 1, 2**31, 2**64, 10**400, 1e308, float("nan"), float("-inf")]
ODD_VALUES += ["", "x", "\ud800", "token_id:99999999999", [], [[]], [None], [[1, 2]], {}, {"x": {}}, ["x"]]
ODD_VALUES += [json.loads("[" * 300 + "]" * 300)]
FULL = dumps.PLAIN | {
    "top_logprobs": [[[3, -0.5]], []],
    "top_width": 2,
    "versions": [0, 1],
    "version_starts": [0, 1],
    "ranks": [1, 2],
    "entropies": [0.5, 1.0],
    "lora": {"name": "a"},
    "reward": 1,
    "sampling": {"temperature": 1, "seed": 1, "stop": ["x"], "logit_bias": {"1": 2}, "stop_token_ids": [1], "x": 1},
    "engine": {"name": "vllm", "dtype": "float32"},
    "writer": 0,
    "trace": {
        "replay": {"mode": "forced", "source": "a", "complete": True, "skipped": {"why": 1}},
        "writers": [
            {
                "engine": {"packages": {"a": "1"}, "config": {"a": 1}},
                "dropped": {"why": 1},
                "events": [{"time": 1.0, "kind": "pause", "weight_version": 0, "details": {}}],
            }
        ],
    },
}
LINES = [[FULL], [dumps.PIPELINERL], [dumps.NEMO_RL], [dumps.PRIME_RL], [dumps.COMPLETION], [dumps.CHAT]]
LINES += [[dumps.BATCH_INPUT, dumps.BATCH_OUTPUT], [dumps.NEMO_GYM], [dumps.GENERATE], [dumps.STREAM], [dumps.SGLANG]]
LINES += [[FULL, {"writer": 0, "trace": {"first_event": 0, "events": FULL["trace"]["writers"][0]["events"]}}]]


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def with_odd_value(chance, value):
    value = copy.deepcopy(value)
    holder, key = chance.choice(list(slots(value)))
    if chance.random() < 0.15:
        del holder[key]
    else:
        holder[key] = chance.choice(ODD_VALUES)
    return value


def with_odd_bytes(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 8])):
        start = chance.randrange(len(data) + 1)
        odd = chance.choice([chance.randbytes(1), bytes(1), b"\xff\xff\xff\x7f", b"\xff" * 8, data[start // 2 :][:9]])
        data[start : start + chance.choice([len(odd)] * 8 + [0, len(data)])] = odd
    return bytes(data)


def mutated_dump(chance, folder, seeds):
    kind = chance.choice(["values"] * 6 + ["samples", "pickle", *seeds])
    if kind == "values":
        lines = with_odd_value(chance, chance.choice(LINES))
        return [dumps.write_lines(folder / f"{number}.jsonl", line) for number, line in enumerate(lines)]
    slime = {"rollout_id": 0, "samples": [dumps.SLIME_SAMPLE]}
    if kind == "samples":
        kind, data = ".pt", dumps.torch_zip(with_odd_value(chance, slime))
    elif kind == "pickle":
        kind, data = ".pt", dumps.torch_zip(with_odd_bytes(chance, pickle.dumps(slime, chance.choice([2, 4]))))
    else:
        data = with_odd_bytes(chance, seeds[kind])
    (folder / f"dump{kind}").write_bytes(data)
    return [folder / f"dump{kind}"]


def mutate_trace(chance, trace):
    """Mostly repairs the checksum afterwards, so that the mutation reaches the code behind it."""
    file = chance.choice(sorted(path for path in trace.rglob("*") if path.is_file()))
    data = file.read_bytes()
    if chance.random() < 0.2:
        file.write_bytes(with_odd_bytes(chance, data))
    elif file.suffix == ".json":
        file.write_bytes(manifest.encode(with_odd_value(chance, manifest.decode(data, ""))))
    else:
        found = list(frames.FrameReader(pa.BufferReader(data), "").frames())
        target, rewritten = chance.choice(found), b""
        for frame in found:
            message = zstandard.decompress(data[frame.offset :][: frame.size])
            message = with_odd_bytes(chance, message) if frame is target else message
            packed = zstandard.ZstdCompressor(write_checksum=True).compress(message)
            rewritten += frames._header(len(packed), frame.rows, frame.tokens) + packed
        file.write_bytes(rewritten)
        described = manifest.decode((file.parent / "writer.json").read_bytes(), "")
        manifest.write_json(file.parent / "writer.json", described | {"files": {}})


def use(trace):
    summarize(trace)
    trace.warnings()
    list(trace.rollouts())


def run_case(chance, folder, seeds, sound):
    if chance.random() < 0.3:
        mutate_trace(chance, shutil.copytree(sound, folder / "trace"))
        use(Trace(folder / "trace", salvage=chance.random() < 0.5))
        return
    trace = import_dumps(mutated_dump(chance, folder, seeds), folder / "trace", salvage=chance.random() < 0.5)
    try:
        use(trace)
        export(trace, folder / "again.jsonl")
        import_dumps(folder / "again.jsonl", folder / "again")
    except RolltapeError as error:
        raise AssertionError(f"import wrote a trace that cannot be used: {error}") from error


def make_seeds(folder):
    trace = dumps.import_lines(folder, FULL)
    export(trace, folder / "seed.parquet")
    text = (folder / "dump.jsonl").read_bytes()
    return {
        ".jsonl": text,
        ".jsonl.gz": gzip.compress(text, mtime=0),
        ".jsonl.zst": zstandard.compress(text),
        ".parquet": (folder / "seed.parquet").read_bytes(),
        ".pt": dumps.torch_zip({"samples": [dumps.SLIME_SAMPLE]}),
    }


def out_of_time(*_):
    raise AssertionError("over the cap on CPU time")


def memory(name):
    """getrusage would count the parent process's peak too."""
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) * 1024


def main(cases, seed=0):
    resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + MORE_ADDRESS_SPACE_BYTES,) * 2)
    signal.signal(signal.SIGPROF, out_of_time)
    warnings.simplefilter("error", RuntimeWarning)
    os.fsync = lambda descriptor: None
    outcomes = Counter(accepted=0, refused=0)
    with tempfile.TemporaryDirectory() as scratch:
        seeds = make_seeds(Path(scratch))
        for number in range(cases):
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            try:
                with tempfile.TemporaryDirectory() as folder:
                    run_case(random.Random(f"{seed}/{number}"), Path(folder), seeds, Path(scratch, "trace"))
                outcomes["accepted"] += 1
            except RolltapeError:
                outcomes["refused"] += 1
            except Exception as error:
                ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "/traces/" in frame.filename]
                where = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else ascii(error)[:300]
                if not outcomes[fault := f"{type(error).__name__} at {where}"]:
                    print(f"case {number}: {fault}: {ascii(error)[:200]}", flush=True)
                outcomes[fault] += 1
    resident = memory("VmHWM")
    print(f"{outcomes['accepted']} accepted, {outcomes['refused']} refused, {resident >> 20} MiB at most")
    return len(outcomes) > 2 or resident > RESIDENT_BYTES


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
