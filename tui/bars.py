"""The line of tabs at the top, and the line of keys and progress at the bottom."""

import time

from rolltape.tui.model.tasks import Job
from rolltape.tui.panes.pane import Keys
from rolltape.tui.widgets.canvas import Line, Span, spread, width_of

# Work that ends sooner shows no progress, which would only flicker.
_PATIENCE = 0.2
_BAR = 16


def tabs(titles: list[str], current: str, state: Line, width: int) -> Line:
    line = [Span(" rolltape  ", "key")] if width >= 90 else []
    for number, title in enumerate(titles, 1):
        action = f"app.show('{title.lower()}')"
        if title.lower() == current:
            line.append(Span(f" {number} {title} ", "tab", action))
        else:
            line += [Span(f" {number} ", "muted", action), Span(f"{title} ", "", action)]
    return spread(line, state, width)


def status(keys: Keys, running: list[Job], width: int) -> Line:
    right = _progress(running) or [*_hint("?", "help", "app.help"), *_hint("q", "quit", "app.quit")]
    line: Line = []
    for key, meaning in keys:
        hint = _hint(key, meaning)
        if width_of(line + hint + right) >= width:
            break
        line += hint
    return spread(line, right, width)


def waiting(running: list[Job], width: int) -> list[Line]:
    if not (progress := _progress(running)):
        return []
    lines = [progress, [], [Span("The result is kept until a trace changes.", "muted")]]
    return [[Span(" " * ((width - width_of(line)) // 2)), *line] for line in lines]


def _hint(key: str, meaning: str, action: str | None = None) -> Line:
    return [Span(f" {key} ", "key", action), Span(f"{meaning} ", "muted", action)]


def _progress(running: list[Job]) -> Line:
    now = time.monotonic()
    job = next((job for job in running if job.label and now - job.started > _PATIENCE), None)
    if job is None:
        return []
    if job.share is None:
        return [Span(f"{job.label}… {now - job.started:.1f} s ", "accent")]
    done = round(job.share * _BAR)
    bar = [Span("━" * done, "accent"), Span("─" * (_BAR - done), "rule")]
    return [Span(f"{job.label} ", "accent"), *bar, Span(f" {job.share:4.0%} ", "accent")]
