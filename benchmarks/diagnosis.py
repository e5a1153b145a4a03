"""What diagnose costs beyond the comparison, by the size of the traces: python -m benchmarks.diagnosis [TOKENS...]"""

import os
import subprocess
import sys
import tempfile
import timeit

from rolltape.analysis.compare import compare
from rolltape.diagnosis.diagnose import diagnose
from tests.support.pairs import write_pair


def measure(tokens):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROLLTAPE_COMPARISONS"] = scratch
        paths = write_pair(scratch, tokens, fault="temperature")
        comparison = compare(*paths)
        diagnosis = diagnose(comparison, use_model=False)
        command = [sys.executable, "-m", "rolltape", "diagnose", *paths, "--no-model"]
        calls = [lambda: diagnose(comparison, use_model=False), lambda: subprocess.run(command, capture_output=True)]
        inside, whole = (min(timeit.repeat(call, number=1, repeat=5)) for call in calls)
    print(f"| {tokens:,} | {diagnosis.sampled_tokens:,} | {inside:.2f} | {whole:.2f} | {diagnosis.causes[0].code} |")


if __name__ == "__main__":
    print("| Tokens | Sampled | diagnose() s | Whole process s | First cause |\n|--:|--:|--:|--:|---|")
    for size in sys.argv[1:] or ["1e6", "1e7", "1e8"]:
        measure(int(float(size)))
