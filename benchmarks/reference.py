"""The transformers reference against the padded-batch scoring that trainers use: python -m benchmarks.reference"""

import argparse
import subprocess
from pathlib import Path

from rolltape.replayer.environments import prepare

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory", action="store_true", help="measure 32k tokens with a 150k vocabulary instead")
    options = parser.parse_args()
    environment = prepare("transformers", say=print)
    command = [environment.python, "-m", "benchmarks.reference_runs", *([] if options.memory else [options.model])]
    subprocess.run(command, env=environment.variables(), cwd=Path(__file__).parents[1], check=True)
