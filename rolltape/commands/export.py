import os
from pathlib import Path
from typing import Annotated

import typer

from rolltape.commands.common import Force, Salvage, TracePath, progress_bar, reading, say

OutputFile = Annotated[
    Path, typer.Option("--output", "-o", metavar="FILE", help="Ends in .jsonl, .jsonl.zst, .jsonl.gz or .parquet.")
]


def run(trace: TracePath, output: OutputFile, force: Force = False, salvage: Salvage = False) -> None:
    """Write a trace as one JSONL or Parquet file.

    Example: rolltape export baseline -o baseline.jsonl.zst
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a spinning thread for each core
    from rolltape.traces.export import export

    with reading(trace, salvage) as opened, progress_bar("exporting") as progress:
        export(opened, output, force=force, progress=progress)
    say(f"Wrote {output}.")
