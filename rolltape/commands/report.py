from pathlib import Path
from typing import Annotated

import typer

from rolltape.commands.common import (
    Baseline,
    Candidate,
    Force,
    Salvage,
    progress_bar,
    reading,
    reading_if_given,
    say,
    warn,
)
from rolltape.commands.diff import Control, Epsilon, Free
from rolltape.commands.view import Tokenizer
from rolltape.traces.errors import RolltapeError


def run(
    baseline: Baseline,
    candidate: Candidate,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.html", help="Where to write the report.")],
    rollouts: Annotated[int, typer.Option(min=0, max=1000, help="How many of the worst rollouts to quote.")] = 10,
    tokenizer: Tokenizer = None,
    force: Force = False,
    control: Control = None,
    epsilon: Epsilon = 0.2,
    free: Free = False,
    salvage: Salvage = False,
) -> None:
    """Write one self-contained HTML file with the verdict, causes, plots and worst rollouts.

    Example: rolltape report baseline candidate -o report.html
    """
    from rolltape.traces.storage.output import new_file
    from rolltape.tui.model.session import Session
    from rolltape.tui.model.vocabulary import named_vocabulary
    from rolltape.tui.report import quotes_text, render_report

    if tokenizer and Path(tokenizer).resolve() == output.resolve():
        raise RolltapeError(f"{output} is the tokenizer to read. Choose another path.")

    with (
        new_file(output, force) as draft,
        reading(baseline, salvage) as one,
        reading(candidate, salvage) as other,
        reading_if_given(control, salvage) as trusted,
    ):
        vocabulary = named_vocabulary(tokenizer) if tokenizer else None
        with progress_bar("comparing") as progress:
            session = Session.open(one, other, vocabulary, progress, control=trusted, epsilon=epsilon, free=free)
        draft.write_text(render_report(session, rollouts), encoding="utf-8")

    with_text = quotes_text(session, rollouts)
    warn(session.warnings(with_text))
    say(f"Wrote {output}. It quotes the traces' {'text and ' * with_text}settings: read it before you share it.")
