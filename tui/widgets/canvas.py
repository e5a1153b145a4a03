"""Lines of text that are drawn by a function. Text is never parsed as markup, and redrawing needs no new layout."""

from collections.abc import Callable, Iterable
from itertools import groupby, zip_longest
from typing import ClassVar, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widget import Widget

from rolltape.traces.text import printable, printable_lines
from rolltape.tui.widgets.palette import palette


class Span(NamedTuple):
    text: str
    role: str = ""  # in the palette
    action: str | None = None  # run on a click


Line = list[Span]
_CONSOLE = Console()


def width_of(line: Line) -> int:
    return sum(cell_len(span.text) for span in line)


def joined(spans: Iterable[Span]) -> Line:
    """Neighbours of one role as one span, which is quicker to draw and to send."""
    return [Span("".join(span.text for span in run), role) for role, run in groupby(spans, lambda span: span.role)]


def fit(text: str, width: int) -> str:
    """Exactly `width` cells, with an ellipsis where text was cut."""
    return set_cell_size(text, max(width - 1, 0)) + "…" if cell_len(text) > width else set_cell_size(text, width)


def spread(left: Line, right: Line, width: int) -> Line:
    """Both ends of one line; the right gives way when there is no room."""
    gap = width - width_of(left) - width_of(right)
    return [*left, Span(" " * gap), *right] if gap > 0 else left


def rule(title: Line | str, width: int, role: str = "heading") -> Line:
    line = [Span(title, role)] if isinstance(title, str) else title
    return [*line, Span(" " + "─" * (width - width_of(line) - 1), "rule")]


def plain(lines: list[Line]) -> str:
    return "\n".join("".join(span.text for span in line).rstrip() for line in lines).rstrip()


def paragraph(text: str, width: int, role: str = "", lead: Line | None = None) -> list[Line]:
    """Wrapped text, hanging from `lead`."""
    indent = width_of(lead or [])
    lines = Text(printable_lines(text)).wrap(_CONSOLE, max(width - indent, 10))
    leads = [lead or [], *[[Span(" " * indent)]] * len(lines)]
    return [[*before, Span(line.plain, role)] for before, line in zip(leads, lines, strict=False)]


def beside(blocks: Iterable[list[Line]], width: int) -> list[Line]:
    """Blocks of lines next to each other, each `width` wide."""
    return [
        [span for line in row for span in [*(line or []), Span(" " * (width - width_of(line or [])))]]
        for row in zip_longest(*blocks)
    ]


def to_strip(widget: Widget, line: Line, ground: str = "", left: int = 0) -> Strip:
    """The part of a line that is in the widget's sight."""
    styles = palette(None if widget.app.no_color else widget.app.theme, ground)
    segments = []
    for text, role, action in line:
        style = styles[role] + Style(meta={"@click": ("tell", (action,))}) if action else styles[role]
        # The last stop before the terminal, so nothing that a trace says can act on it.
        segments.append(Segment(text if text.isprintable() else printable(text), style))
    return Strip(segments).crop_extend(left, left + widget.size.width, styles[""])


class Lines(ScrollView):
    """What draws its own lines. The keys that move are the same in all; these actions scroll, for want of a cursor."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "climb(1)"),
        Binding("up,k", "climb(-1)"),
        Binding("pagedown,ctrl+d,ctrl+f,space", "turn(1)"),
        Binding("pageup,ctrl+u,ctrl+b", "turn(-1)"),
        Binding("home,g", "end(0)"),
        Binding("end,G", "end(1)"),
    ]

    def action_climb(self, rows: int) -> None:
        self.scroll_to(y=self.scroll_y + rows, animate=False)

    def action_turn(self, pages: int) -> None:
        self.scroll_to(y=self.scroll_y + pages * self.page_rows, animate=False)

    def action_end(self, last: int) -> None:
        self.scroll_to(y=last * self.max_scroll_y, animate=False)

    @property
    def page_rows(self) -> int:
        return max(self.size.height - 2, 1)

    def watch_has_focus(self, _has_focus: bool) -> None:
        """No CSS of these depends on focus, and Textual takes some milliseconds to find that out."""


class Page(Lines, can_focus=False):
    def __init__(self, draw: Callable[[int], list[Line]], id: str, scrolls: bool = False, ground: str = "") -> None:
        super().__init__(id=id, can_focus=scrolls, classes="scrolls" if scrolls else None)
        self.auto_links = False
        self._draw, self._ground = draw, ground
        self._lines: list[Line] = []

    def redraw(self) -> None:
        width = self.scrollable_content_region.width
        lines = self._draw(width) if width > 0 else []
        before, self._lines = self._lines, lines
        if self.can_focus:
            self.virtual_size = Size(width, len(lines))
        for y, (old, new) in enumerate(zip_longest(before, lines)):
            if old != new:
                self.refresh_line(y)

    async def action_tell(self, action: str) -> None:
        """A click runs its action on the widget that holds this page."""
        await self.app.run_action(action, self.parent)

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        y += self.scroll_offset.y
        line = self._lines[y] if y < len(self._lines) else []
        return to_strip(self, line, self._ground)
