from typing import Annotated

import typer

from rolltape.commands.common import Force, OutputTrace, say

Files = Annotated[list[str], typer.Argument(metavar="FILE...", help="Dumps: files, folders or globs.")]


def run(files: Files, output: OutputTrace, force: Force = False) -> None:
    """Turn dumps into a trace.

    Example: rolltape import rollouts.jsonl -o baseline
    """
    from rolltape.traces.importers.dumps import import_dumps

    trace = import_dumps(files, output, force=force)
    say(f"imported {trace.rollout_count:,} rollouts, {trace.token_count:,} tokens, into {output}.")
