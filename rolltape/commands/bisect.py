from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from rolltape.commands.common import Json, Salvage, TracePath, reading, reading_if_given, say, show, show_json
from rolltape.commands.replay import Model, Settings, Weights, Where


def run(
    trace: TracePath,
    good: Annotated[str, typer.Option(metavar="SPEC", help="The engine that you trust.")],
    bad: Annotated[str, typer.Option(metavar="SPEC", help="The engine that diverges from it.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Where to work.  [default: TRACE-bisect]")
    ] = None,
    rollouts: Annotated[int, typer.Option(metavar="N", help="How many rollouts each trial replays.")] = 12,
    candidate: Annotated[
        str | None, typer.Option(metavar="TRACE", help="A replay that diverged: its worst rollouts are the sample.")
    ] = None,
    where: Where = None,
    settings: Settings = None,
    model: Model = None,
    weights: Weights = None,
    force: Annotated[bool, typer.Option("--force", help="Run every trial again.")] = False,
    json: Json = False,
    salvage: Salvage = False,
) -> None:
    """Find the settings, or else the release, that separate two engines.

    Example: rolltape bisect baseline --good vllm==0.8.5 --bad vllm==0.18.1
    """
    from rolltape.diagnosis.bisect import bisect, describe
    from rolltape.replayer.options import parse_settings

    with reading(trace, salvage) as opened, reading_if_given(candidate, salvage) as diverged:
        found = bisect(
            opened,
            good,
            bad,
            output,
            rollouts=rollouts,
            candidate=diverged,
            where=where,
            settings=parse_settings(settings or []),
            model=model,
            weights=weights or (),
            force=force,
            say=say,
        )
    if json:
        show_json(asdict(found))
    else:
        show(describe(found))
