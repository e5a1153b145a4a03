from enum import StrEnum
from typing import Annotated

import typer

from rolltape.commands.common import Baseline, OptionalCandidate, Salvage, already_warned, reading, reading_if_given
from rolltape.commands.diff import Control, Epsilon, Free

Tokenizer = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="A hub name (downloaded if need be), a model's directory or a tokenizer.json. "
        "Default: the trace's, if it is on this machine.",
    ),
]


class Theme(StrEnum):
    dark = "dark"
    light = "light"


def run(
    baseline: Baseline,
    candidate: OptionalCandidate = None,
    tokenizer: Tokenizer = None,
    theme: Annotated[Theme, typer.Option(envvar="ROLLTAPE_THEME", help="The colours to start in.")] = Theme.dark,
    control: Control = None,
    epsilon: Epsilon = 0.2,
    free: Free = False,
    salvage: Salvage = False,
) -> None:
    """Browse a comparison, or one trace, in the terminal.

    Example: rolltape view baseline candidate
    """
    from rolltape.traces.reader import Trace
    from rolltape.tui.launch import browse

    # A recording that has only begun is empty, and can be followed all the same.
    if candidate is None and (live := Trace(baseline, salvage)).may_grow:
        browse(live, None, tokenizer, theme.value)
        return

    with (
        reading(baseline, salvage) as one,
        reading_if_given(candidate, salvage) as other,
        reading_if_given(control, salvage) as trusted,
    ):
        on_the_overview = one.warnings() + (other.warnings() if other else [])
        browse(one, other, tokenizer, theme.value, control=trusted, epsilon=epsilon, free=free)
        already_warned.update(on_the_overview)
