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
from rolltape.commands.diff import Control, Free

Query = Annotated[str, typer.Option("--query", "-q", help="DuckDB SQL over rollouts, tokens, events and settings.")]


def run(
    baseline: Baseline,
    query: Query,
    candidate: OptionalCandidate = None,
    json: Json = False,
    control: Control = None,
    free: Free = False,
    salvage: Salvage = False,
    force: Annotated[bool, typer.Option("--force", help="Let COPY or EXPORT replace files.")] = False,
) -> None:
    """Query a trace, or a pair, with DuckDB.

    Like DuckDB's own shell, a query can read and write any file that you can.

    Example: rolltape sql baseline candidate -q 'FROM rollouts ORDER BY severity DESC LIMIT 5'
    """
    from rolltape.analysis.compare import compare_or_list
    from rolltape.analysis.sql import views
    from rolltape.analysis.sql.printing import json_lines, table_lines

    with (
        reading(baseline, salvage) as one,
        reading_if_given(candidate, salvage) as other,
        reading_if_given(control, salvage) as trusted,
    ):
        with progress_bar("reading") as progress:
            listing = compare_or_list(one, other, progress, control=trusted, free=free)
        batches = views.stream(listing, query, force)
        for lines in json_lines(batches, strict_json) if json else table_lines(batches):
            print(lines)
