"""Plants each cause in real model output, and counts how often diagnose names it: python -m benchmarks.scenarios"""

import argparse
import os
import tempfile
from pathlib import Path

from rolltape.replayer.backends.reference.client import Reference
from tests.diagnosis.scenarios.suite import MODELS, Outcome, outcomes, plant


def tally(found: list[Outcome], use_model: bool = True) -> str:
    return f"{sum(outcome.is_right(use_model) for outcome in found)}/{len(found)}" if found else ""


def print_table(found: list[Outcome]) -> None:
    print("| Cause | Planted (strong, mild) | Strong | Mild | Traces alone |\n|---|---|--:|--:|--:|")
    for title in dict.fromkeys(outcome.case["title"] for outcome in found):
        row = [outcome for outcome in found if outcome.case["title"] == title]
        strong, mild = ([outcome for outcome in row if outcome.case["mild"] == is_mild] for is_mild in (False, True))
        codes = " + ".join(f"`{code}`" for code in row[0].case["codes"]) or "none"
        print(f"| {codes} | {title} | {tally(strong)} | {tally(mild)} | {tally(row, use_model=False)} |")


def print_totals(found: list[Outcome]) -> None:
    faulty = [outcome for outcome in found if outcome.case["codes"]]
    right = [outcome for outcome in faulty if outcome.is_right()]
    sided = [outcome for outcome in right if outcome.case["side"]]
    print(f"\nRight cause first: {tally(faulty)}; from the traces alone: {tally(faulty, use_model=False)}.")
    print(f"Nothing named on healthy pairs: {tally([outcome for outcome in found if not outcome.case['codes']])}.")
    print(f"Exactly the planted causes: {sum(set(o.named()) == set(o.case['codes']) for o in faulty)}/{len(faulty)}.")
    print(f"Right side: {sum(o.diagnosis.causes[0].side == o.case['side'] for o in sided)}/{len(sided)}.")
    print("\n| Miss | Model | Traces | Strength | Said |\n|---|---|---|---|---|")
    for outcome in found:
        if not outcome.is_right():
            case, said = outcome.case, ", ".join(outcome.named()) or outcome.diagnosis.verdict
            strength = "mild" if case["mild"] else "strong"
            print(f"| {case['title']} | {case['model'].split('/')[1]} | {case['condition']} | {strength} | {said} |")


parser = argparse.ArgumentParser(description="Plants each cause, and counts how often diagnose names it.")
parser.add_argument("--full", action="store_true", help="both models, both strengths and all kinds of trace")
parser.add_argument("--seed", type=int, default=2, help="the checks were developed on 0 and 1")
parser.add_argument("--keep", type=Path, help="a folder in which the planted traces are kept and reused")
options = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch, Reference(say=lambda text: None) as reference:
    os.environ["ROLLTAPE_COMPARISONS"] = scratch
    results = []
    for model in MODELS if options.full else MODELS[:1]:
        folder = (options.keep or Path(scratch)) / f"{model.split('/')[1]}-{options.seed}-{options.full}"
        results += outcomes(plant(model, options.seed, folder, quick=not options.full), reference)
print_table(results)
print_totals(results)
