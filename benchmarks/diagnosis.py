"""What diagnose costs beyond the comparison, by the size of the traces: python -m benchmarks.diagnosis [TOKENS...]"""

import os
import sys
import tempfile
import time

from benchmarks.pairs import write_pair
from rolltape.analysis.comparison import compare
from rolltape.diagnosis.diagnose import diagnose


def measure(tokens):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROLLTAPE_COMPARISONS"] = scratch
        comparison = compare(*write_pair(scratch, tokens, fault="temperature"))
        times = []
        for _ in range(3):
            wall, cpu = time.perf_counter(), time.process_time()
            diagnosis = diagnose(comparison, use_model=False)
            times.append((time.perf_counter() - wall, time.process_time() - cpu))
    wall, cpu = min(times)
    print(f"| {tokens:,} | {diagnosis.sampled_tokens:,} | {wall:.2f} s | {cpu:.2f} s | {diagnosis.causes[0].code} |")


if __name__ == "__main__":
    print("| Tokens | Sampled | Wall time | CPU time | First cause |\n|--:|--:|--:|--:|---|")
    for size in sys.argv[1:] or ["1e6", "1e8"]:
        measure(int(float(size)))
