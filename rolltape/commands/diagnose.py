from dataclasses import asdict
from typing import Annotated

import typer

from rolltape.commands.common import (
    Baseline,
    Candidate,
    Json,
    Salvage,
    progress_bar,
    reading,
    reading_if_given,
    say,
    show,
    show_json,
)
from rolltape.commands.diff import Control, Free
from rolltape.commands.replay import Model, Weights

NoModel = Annotated[bool, typer.Option("--no-model", help="Test the traces alone; never load the model.")]


def run(
    baseline: Baseline,
    candidate: Candidate,
    json: Json = False,
    no_model: NoModel = False,
    model: Model = None,
    weights: Weights = None,
    control: Control = None,
    free: Free = False,
    salvage: Salvage = False,
) -> None:
    """Name the causes of a divergence, with their fixes. Exits with 1 if diverged, 2 if inconclusive.

    Example: rolltape diagnose baseline candidate
    """
    from rolltape.analysis.compare import compare
    from rolltape.diagnosis.diagnose import diagnose
    from rolltape.diagnosis.wording import describe

    with (
        reading(baseline, salvage) as one,
        reading(candidate, salvage) as other,
        reading_if_given(control, salvage) as trusted,
    ):
        with progress_bar("comparing") as progress:
            comparison = compare(one, other, control=trusted, free=free, progress=progress)
        diagnosis = diagnose(comparison, use_model=not no_model, model=model, weights=weights or (), say=say)
    if json:
        show_json(asdict(diagnosis))
    else:
        show(describe(diagnosis))
    if diagnosis.verdict == "diverged":
        raise typer.Exit(1)
    if diagnosis.verdict == "inconclusive":
        raise typer.Exit(2)
