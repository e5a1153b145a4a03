from typing import Annotated

import typer

from rolltape.commands.common import (
    Baseline,
    Json,
    OptionalCandidate,
    Salvage,
    progress_bar,
    reading,
    reading_if_given,
    strict_json,
)

Query = Annotated[str, typer.Option("--query", "-q", help="DuckDB SQL over rollouts, tokens, events and settings.")]


def run(
    baseline: Baseline, query: Query, candidate: OptionalCandidate = None, json: Json = False, salvage: Salvage = False
) -> None:
    """Query a trace, or a pair, with DuckDB.

    Example: rolltape sql baseline candidate -q 'FROM rollouts ORDER BY severity DESC LIMIT 5'
    """
    from rolltape.analysis import views
    from rolltape.analysis.comparison import compare
    from rolltape.analysis.listing import list_trace
    from rolltape.analysis.results import json_lines, table_lines

    with (
        reading(baseline, salvage) as one,
        reading_if_given(candidate, salvage) as other,
    ):
        with progress_bar("reading") as progress:
            listing = compare(one, other, progress=progress) if other else list_trace(one, progress)
        batches = views.stream(listing, query)
        for lines in json_lines(batches, strict_json) if json else table_lines(batches):
            print(lines)
