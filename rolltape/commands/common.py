"""What the verbs share: options, opening traces, and output. Data goes to stdout, all else to stderr."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rolltape.traces.errors import RolltapeError
from rolltape.traces.text import printable_lines

if TYPE_CHECKING:
    from rolltape.traces.reader import Trace

TracePath = Annotated[str, typer.Argument(metavar="TRACE", help="A trace's directory, or its URL in object storage.")]
Baseline = Annotated[str, typer.Argument(metavar="BASELINE", help="The trace to compare against.")]
Candidate = Annotated[str, typer.Argument(metavar="CANDIDATE", help="The trace under test.")]
OptionalCandidate = Annotated[str | None, typer.Argument(metavar="[CANDIDATE]", help="The trace under test.")]
OutputTrace = Annotated[Path, typer.Option("--output", "-o", metavar="TRACE", help="Where to write the trace.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
Salvage = Annotated[bool, typer.Option("--salvage", help="Read what is intact in a damaged trace.")]

already_warned: set[str] = set()


def say(message: str) -> None:
    print(printable_lines(message), file=sys.stderr)


def complain(kind: str, message: object) -> None:
    """Later lines are indented, so that a line break in a name from a trace cannot pass for other output."""
    say(f"{kind}: {message}".replace("\n", "\n  "))


def warn(warnings: Iterable[str]) -> None:
    """Each once, though a command may open one trace twice."""
    for warning in warnings:
        if warning not in already_warned:
            already_warned.add(warning)
            complain("warning", warning)


def show(text: str) -> None:
    print(printable_lines(text))


def show_json(value: Any) -> None:
    print(json.dumps(strict_json(value), indent=2, allow_nan=False, default=str))


def strict_json(value: Any) -> Any:
    """Strict JSON has no NaN or infinities, so those become the strings "NaN", "Infinity" and "-Infinity"."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def reading(location: str, salvage: bool = False) -> Iterator["Trace"]:
    """Opens a trace that has rollouts. Its warnings are printed last, since reading can add to them."""
    from rolltape.traces.reader import Trace

    trace = Trace(location, salvage)
    try:
        if not trace.rollout_count:
            raise RolltapeError(f"{location} is empty: it holds no rollouts. Record or import some first.")
        yield trace
    finally:
        warn(trace.warnings())


def reading_if_given(location: str | None, salvage: bool) -> AbstractContextManager["Trace | None"]:
    return nullcontext() if location is None else reading(location, salvage)


@contextmanager
def progress_bar(label: str, unit: str = "tokens") -> Iterator[Callable[[int, int], None]]:
    """Yields a function of (done, total). The bar appears only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    counts = TextColumn(f"{{task.completed:,.0f}} {unit}, {{task.fields[rate]:,.0f}}/s")
    columns = [TextColumn(label, markup=False), BarColumn(), counts, TimeRemainingColumn()]

    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None, rate=0)
        yield lambda done, total: bar.update(task, completed=done, total=total, rate=bar.tasks[0].speed or 0)
