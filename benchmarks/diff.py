"""`rolltape diff` against queries that compute its four headline metrics from the same rollouts, as whole processes.

python -m benchmarks.diff [TOKENS...]
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = [10_000, 20_000_000]
REPEATS = 3
_RIVALS = Path(__file__).with_name("diff_rivals.py")


def prepare(directory, tokens):
    """Writes the pair, one in another order, one that diverges, and the first as Parquet."""
    import pyarrow.parquet as pq

    from rolltape.traces.reader import Trace
    from tests.support.pairs import write_pair

    write_pair(Path(directory) / "shuffled", int(tokens), order="shuffled")
    write_pair(Path(directory) / "diverged", int(tokens), fault="temperature")
    for path in write_pair(directory, int(tokens)):
        names = ["id", "prompt_token_ids", "token_ids", "logprobs"]
        trace = Trace(path)
        schema = trace.read(trace.chunks[0]).select(names).schema
        with pq.ParquetWriter(f"{path}.parquet", schema, compression="zstd") as table:
            for batch in trace.batches():
                table.write_batch(batch.select(names))


def timed(command, cache):
    """Wall seconds, CPU seconds, peak MiB and the metrics printed."""
    start = time.perf_counter()
    environment = os.environ | {"ROLLTAPE_COMPARISONS": str(cache)}
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE, env=environment) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    wall = time.perf_counter() - start
    return wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, json.loads(output)["metrics"]


def best(command, directory, cached):
    runs = [timed(command, directory / "cache" if cached else tempfile.mkdtemp(dir=directory)) for _ in range(REPEATS)]
    return min(runs, key=lambda run: run[0])


def contest(directory):
    def diff(folder):
        return ["-m", "rolltape", "diff", folder / "baseline", folder / "candidate", "--json"]

    commands = {
        "DuckDB on Parquet": [_RIVALS, "with_duckdb", directory],
        "polars on Parquet": [_RIVALS, "with_polars", directory],
        "rolltape diff": diff(directory),
        "rolltape diff, candidate shuffled": diff(directory / "shuffled"),
        "rolltape diff, nearly all diverged": diff(directory / "diverged"),
        "rolltape diff, again": diff(directory),
    }
    timed(diff(directory), directory / "cache")
    return {name: best(command, directory, name.endswith("again")) for name, command in commands.items()}


def main(sizes):
    print("| Tokens | Tool | Wall s | CPU s | Peak MiB | Speed against DuckDB |\n|---|---|---|---|---|---|")
    for tokens in sizes:
        with tempfile.TemporaryDirectory() as directory:
            # In a process of its own: a child's peak memory starts from its parent's.
            code = "import sys, benchmarks.diff; benchmarks.diff.prepare(*sys.argv[1:])"
            subprocess.run([sys.executable, "-c", code, directory, str(tokens)], check=True)
            results = contest(Path(directory))
        duckdb_wall, *_, expected = results["DuckDB on Parquet"]
        for name, (wall, cpu, peak, metrics) in results.items():
            # The other two pairs have deltas of their own.
            agrees = all(math.isclose(metrics[metric], value, rel_tol=1e-3) for metric, value in expected.items())
            assert agrees or name.endswith(("shuffled", "diverged")), (name, metrics, expected)
            print(
                f"| {tokens:,} | {name} | {wall:.2f} | {cpu:.2f} | {peak:,.0f} | {duckdb_wall / wall:.2f} |", flush=True
            )


if __name__ == "__main__":
    main([int(float(size)) for size in sys.argv[1:]] or SIZES)
