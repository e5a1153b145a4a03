"""Writes every scenario's pair of traces, and an index of them. Runs in the reference's environment."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import torch

from rolltape.traces.engine import Engine
from rolltape.traces.writer import TraceWriter
from tests.diagnosis.scenarios.faults import EXACT, SCENARIOS, Planted
from tests.diagnosis.scenarios.lab import Lab, Pass

# Whether the baseline is in half precision, and whether the traces hold more than the generated tokens' logprobs.
CONDITIONS = {"float32": (False, True), "half": (True, True), "bare": (True, False)}


def write(lab: Lab, planted: Planted, path: Path, half: bool, rich: bool) -> None:
    config = {"model_config.hf_config." + name: value for name, value in planted.config.items()} if rich else {}
    engines = (
        Engine(model=lab.name, dtype=lab.half if half else "float32"),
        Engine(model=lab.name, dtype="float32", config=config),
    )
    lacking = {} if rich else dict.fromkeys(["top_ids", "top_logprobs"])
    for side, engine in zip(("baseline", "candidate"), engines, strict=True):
        with TraceWriter(path / side, engine) as writer:
            for rollout in getattr(planted, side):
                writer.add(replace(rollout, **lacking))


def main(model: str, seed: int, directory: Path, quick: bool) -> None:
    torch.set_grad_enabled(False)
    lab, index = Lab(model, seed, directory), []
    for title, codes, side, plant in SCENARIOS:
        for condition, (half, rich) in CONDITIONS.items():
            for mild in (0, 1):
                if quick and (mild or condition != ("float32" if "head-precision" in codes else "half")):
                    continue
                if planted := plant(lab, Pass(bits=lab.half_bits) if half else EXACT, mild):
                    path = directory / f"{plant.__name__}-{condition}-{mild}"
                    write(lab, planted, path, half, rich)
                    case = {"title": title, "codes": codes, "side": side, "condition": condition, "mild": bool(mild)}
                    index.append(case | {"model": model, "path": str(path), "weights": list(planted.weights.items())})
    (directory / "index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4] == "True")
