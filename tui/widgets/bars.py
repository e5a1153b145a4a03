"""The line of tabs at the top, and the line of keys and progress at the bottom."""

import time

from rolltape.tui.model.tasks import BackgroundTask
from rolltape.tui.widgets.canvas import Line, spread

# Work that ends sooner shows no progress, which would only flicker.
_PATIENCE_SECONDS = 0.2
_BAR_WIDTH = 16


def tab_bar(titles: list[str], current: str, state: Line, width: int) -> Line:
    line = Line((" rolltape  " if width >= 90 else "", "key"))

    for key, title in enumerate(titles, 1):
        if title.lower() == current:
            tab = Line((f" {key} {title} ", "tab"))
        else:
            tab = Line((f" {key} ", "muted"), f"{title} ")
        line = Line(line, tab.on_click(f"app.show('{title.lower()}')"))

    return spread(line, state, width)


def status_bar(keys: dict[str, str], tasks: list[BackgroundTask], width: int) -> Line:
    """As many keys as fit."""
    right = _progress(tasks) or Line(_hint("?", "help").on_click("app.help"), _hint("q", "quit").on_click("app.quit"))

    left = Line()
    for key, meaning in keys.items():
        longer = Line(left, _hint(key, meaning))
        if longer.width + right.width >= width:
            break
        left = longer

    return spread(left, right, width)


def opening_progress(tasks: list[BackgroundTask], width: int) -> list[Line]:
    if not (progress := _progress(tasks)):
        return []

    lines = [progress, Line(), Line(("The result is kept until a trace changes.", "muted"))]
    return [Line(" " * ((width - line.width) // 2), line) for line in lines]


def _hint(key: str, meaning: str) -> Line:
    return Line((f" {key} ", "key"), (f"{meaning} ", "muted"))


def _progress(tasks: list[BackgroundTask]) -> Line | None:
    """Of the oldest task that has a label."""
    task = min((task for task in tasks if task.description), key=lambda task: task.started, default=None)
    if task is None or (seconds := time.monotonic() - task.started) <= _PATIENCE_SECONDS:
        return None

    if task.share_done is None:
        return Line((f"{task.description}… {seconds:.1f} s ", "accent"))

    done = round(task.share_done * _BAR_WIDTH)
    return Line(
        (f"{task.description} {'━' * done}", "accent"),
        ("─" * (_BAR_WIDTH - done), "rule"),
        (f" {task.share_done:4.0%} ", "accent"),
    )
