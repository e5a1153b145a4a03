"""Plants the scenarios for one model, and diagnoses each."""

import json
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rolltape.analysis.compare import compare
from rolltape.diagnosis.diagnose import diagnose
from rolltape.diagnosis.result import Diagnosis
from rolltape.replayer.backends.reference.client import Reference
from rolltape.replayer.environments import prepare
from rolltape.traces.errors import RolltapeError

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@dataclass(frozen=True)
class Outcome:
    case: dict
    diagnosis: Diagnosis | None  # None: the pair was refused
    from_traces: Diagnosis | None  # without the model

    def named(self, use_model: bool = True) -> list[str]:
        diagnosis = self.diagnosis if use_model else self.from_traces
        return [cause.code for cause in diagnosis.causes] if diagnosis else ["refused"]

    def is_right(self, use_model: bool = True) -> bool:
        """A planted cause comes first; with none planted, none is named."""
        named, planted = self.named(use_model), self.case["codes"]
        return bool(named and named[0] in planted) if planted else not named


def plant(model: str, seed: int, directory: Path, quick: bool = False) -> list[dict]:
    """The cases in `directory`, which are planted unless they are there already."""
    if not (directory / "index.json").exists():
        environment = prepare("transformers", say=print)
        arguments = ["-m", "tests.diagnosis.scenarios.plant", model, str(seed), str(directory.absolute()), str(quick)]
        root = Path(__file__).parents[3]
        subprocess.run([environment.python, *arguments], env=environment.variables(), cwd=root, check=True)
    return json.loads((directory / "index.json").read_text())


def outcomes(cases: Iterable[dict], reference: Reference) -> Iterator[Outcome]:
    for case in cases:
        try:
            comparison = compare(f"{case['path']}/baseline", f"{case['path']}/candidate")
        except RolltapeError:
            yield Outcome(case, None, None)
            continue

        full = diagnose(comparison, use_model=reference, weights=dict(case["weights"]))
        yield Outcome(case, full, diagnose(comparison, use_model=False))
