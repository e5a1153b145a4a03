"""The line of tabs at the top, and the line of keys and progress at the bottom."""

import time

from rich.align import Align
from rich.console import Group
from rich.text import Text

from rolltape.tui.model.tasks import BackgroundTask
from rolltape.tui.widgets.canvas import clickable, spread, styled

# Work that ends sooner shows no progress, which would only flicker.
_PATIENCE_SECONDS = 0.2
_BAR_WIDTH = 16


def tab_bar(titles: list[str], current: str, state: Text, width: int) -> Text:
    line = styled((" rolltape  " if width >= 90 else "", "key"))

    for key, title in enumerate(titles, 1):
        if title.lower() == current:
            tab = styled((f" {key} {title} ", "tab"))
        else:
            tab = styled((f" {key} ", "muted"), f"{title} ")
        line += clickable(tab, f"app.show('{title.lower()}')")

    return spread(line, state, width)


def status_bar(keys: dict[str, str], tasks: list[BackgroundTask], width: int) -> Text:
    """As many keys as fit."""
    right = _progress(tasks) or clickable(_hint("?", "help"), "app.help") + clickable(_hint("q", "quit"), "app.quit")

    left = Text()
    for key, meaning in keys.items():
        hint = _hint(key, meaning)
        if left.cell_len + hint.cell_len + right.cell_len >= width:
            break
        left.append(hint)

    return spread(left, right, width)


def opening_progress(tasks: list[BackgroundTask]) -> Group:
    if not (progress := _progress(tasks)):
        return Group()

    remark = styled(("The result is kept until a trace changes.", "muted"))
    return Group(Align.center(progress), "", Align.center(remark))


def _hint(key: str, meaning: str) -> Text:
    return styled((f" {key} ", "key"), (f"{meaning} ", "muted"))


def _progress(tasks: list[BackgroundTask]) -> Text | None:
    """Of the oldest task that has a label."""
    task = min((task for task in tasks if task.description), key=lambda task: task.started, default=None)
    if task is None or (seconds := time.monotonic() - task.started) <= _PATIENCE_SECONDS:
        return None

    if task.share_done is None:
        return styled((f"{task.description}… {seconds:.1f} s ", "accent"))

    done = round(task.share_done * _BAR_WIDTH)
    return styled(
        (f"{task.description} {'━' * done}", "accent"),
        ("─" * (_BAR_WIDTH - done), "rule"),
        (f" {task.share_done:4.0%} ", "accent"),
    )
