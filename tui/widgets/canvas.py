"""Drawing on the screen. Every style is a role in the palette, and no text is ever read as markup.

Rich lays out whatever wraps. What is drawn again on every key is made of `Line`s, since Rich's Text and Table slow a
key by a quarter.
"""

from collections.abc import Callable, Iterable
from itertools import groupby, zip_longest
from operator import itemgetter
from typing import ClassVar, Self

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.style import Style
from rich.table import Column, Table
from rich.text import Text
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from rolltape.traces.text import printable, printable_lines
from rolltape.tui.widgets.palette import styles_of, themed_console


class Line:
    """Text that is cropped and never wrapped. A part is plain text, text with its role, or another line."""

    def __init__(self, *parts: "str | tuple[str, str] | Line") -> None:
        # Each is text, its role, and the action that a click on it runs.
        self.pieces: list[tuple[str, str, str | None]] = []

        for part in parts:
            if isinstance(part, Line):
                self.pieces += part.pieces
            elif isinstance(part, str):
                self.pieces.append((part, "", None))
            else:
                self.pieces.append((*part, None))

    @classmethod
    def merged(cls, parts: Iterable[tuple[str, str]]) -> Self:
        """With neighbours of one role joined, which is quicker to draw and to send."""
        runs = groupby(parts, itemgetter(1))
        return cls(*[("".join([text for text, _ in run]), role) for role, run in runs])

    @property
    def width(self) -> int:
        return sum(cell_len(text) for text, _, _ in self.pieces)

    def on_click(self, action: str) -> Self:
        """The action runs on the widget that holds the canvas."""
        self.pieces = [(text, role, action) for text, role, _ in self.pieces]
        return self

    def segments(self, style_of: Callable[[str], Style]) -> list[Segment]:
        segments = []
        for text, role, action in self.pieces:
            style = style_of(role or "none")
            if action:
                style += Style(meta={"@click": ("run_on_parent", (action,))})
            # The last stop before the terminal, so nothing that a trace says can act on it.
            segments.append(Segment(text if text.isprintable() else printable(text), style))
        return segments

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield from self.segments(console.get_style)
        yield Segment.line()


Drawing = RenderableType | list[Line]


def paragraph(text: str, role: str = "") -> Text:
    return Text(printable_lines(text), role)


def hanging(rows: Iterable[tuple[Line, Text]], indent: int) -> Table:
    """Paragraphs that wrap to the right of their labels."""
    grid = Table.grid(Column(width=indent), Column(ratio=1, overflow="fold"), expand=True)
    for row in rows:
        grid.add_row(*row)
    return grid


def fit(text: str, width: int) -> str:
    """Exactly `width` cells, with an ellipsis where text was cut."""
    if cell_len(text) > width:
        return set_cell_size(text, max(width - 1, 0)) + "…"
    return set_cell_size(text, width)


def spread(left: Line, right: Line, width: int) -> Line:
    """Both ends of one line; the right gives way when there is no room."""
    gap = width - left.width - right.width
    return Line(left, " " * gap, right) if gap > 0 else left


def ruled(title: Line, width: int) -> Line:
    return Line(title, (" " + "─" * (width - title.width - 1), "rule"))


def beside(blocks: Iterable[list[Line]], width: int) -> list[Line]:
    """Blocks of lines next to each other, each `width` wide."""
    rows = zip_longest(*blocks, fillvalue=Line())
    return [Line(*[Line(line, " " * (width - line.width)) for line in row]) for row in rows]


class LineView(ScrollView):
    """What draws its own lines. The keys that move are the same in all; these actions scroll, for want of a cursor."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "move_rows(1)"),
        Binding("up,k", "move_rows(-1)"),
        Binding("pagedown,ctrl+d,ctrl+f,space", "move_pages(1)"),
        Binding("pageup,ctrl+u,ctrl+b", "move_pages(-1)"),
        Binding("home,g", "move_to_end(False)"),
        Binding("end,G", "move_to_end(True)"),
    ]

    def action_move_rows(self, rows: int) -> None:
        self.scroll_to(y=self.scroll_y + rows, animate=False)

    def action_move_pages(self, pages: int) -> None:
        self.scroll_to(y=self.scroll_y + pages * self.page_rows, animate=False)

    def action_move_to_end(self, last: bool) -> None:
        self.scroll_to(y=self.max_scroll_y if last else 0, animate=False)

    @property
    def page_rows(self) -> int:
        return max(self.size.height - 2, 1)

    @property
    def theme_name(self) -> str | None:
        return None if self.app.no_color else self.app.theme

    def to_strip(self, line: Line | list[Segment], background: str = "none", left: int = 0) -> Strip:
        """The part of a line that is in sight."""
        styles = styles_of(self.theme_name, background)
        segments = line.segments(styles.__getitem__) if isinstance(line, Line) else line
        return Strip(segments).crop_extend(left, left + self.size.width, styles["none"])

    def watch_has_focus(self, _has_focus: bool) -> None:
        """No CSS of these depends on focus, and Textual takes some milliseconds to find that out."""


class Canvas(LineView, can_focus=False):
    """Shows what a function draws for its width. Unlike Textual's Static, it needs no new layout to redraw."""

    def __init__(self, draw: Callable[[int], Drawing], id: str, scrolls: bool = False, background: str = "none"):
        super().__init__(id=id, can_focus=scrolls, classes="scrolls" if scrolls else None)
        self.auto_links = False
        self._draw = draw
        self._background = background
        self._lines: list[list[Segment]] = []
        self._drawn_for = Size(0, 0)

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda theme: self.redraw())

    def on_resize(self) -> None:
        if self._drawn_for != self.scrollable_content_region.size:
            self.redraw()

    def redraw(self) -> None:
        before = self._lines
        self._drawn_for = room = self.scrollable_content_region.size
        self._lines = self._drawn(room.width) if room.width > 0 else []

        if self.can_focus:
            self.virtual_size = Size(room.width, len(self._lines))
        for y, (old, new) in enumerate(zip_longest(before, self._lines)):
            if old != new:
                self.refresh_line(y)

    def plain_text(self, width: int) -> str:
        return "\n".join(Strip(line).text.rstrip() for line in self._drawn(width)).rstrip()

    def render_line(self, y: int) -> Strip:
        y += self.scroll_offset.y
        return self.to_strip(self._lines[y] if y < len(self._lines) else [], self._background)

    async def action_run_on_parent(self, action: str) -> None:
        await self.app.run_action(action, self.parent)

    def _drawn(self, width: int) -> list[list[Segment]]:
        drawing = self._draw(width)
        styles = styles_of(self.theme_name, self._background)
        if isinstance(drawing, list):
            return [line.segments(styles.__getitem__) for line in drawing]

        console = themed_console(self.theme_name)
        return console.render_lines(drawing, console.options.update_width(width), style=styles["none"])
