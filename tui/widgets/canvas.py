"""Drawing with Rich. A style is a role in the palette, and no text is ever read as markup."""

from collections.abc import Callable, Iterable
from itertools import groupby, zip_longest
from operator import itemgetter
from typing import ClassVar

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from rolltape.traces.text import printable, printable_lines
from rolltape.tui.widgets.palette import themed_console

Part = Text | str | tuple[str, str]  # the tuple is text and its role
Drawing = RenderableType | list[Text]


def styled(*parts: Part) -> Text:
    """One line. Control characters become pictures here, since Rich would drop some and obey others."""
    line = Text()
    for part in parts:
        if isinstance(part, tuple):
            line.append(printable(part[0]), part[1])
        else:
            line.append(printable(part) if isinstance(part, str) else part)
    return line


def merged(parts: Iterable[tuple[str, str]]) -> Text:
    """As `styled`, with neighbours of one role joined, which is quicker to draw and to send."""
    runs = groupby(parts, itemgetter(1))
    return styled(*[("".join(text for text, _ in run), role) for role, run in runs])


def clickable(line: Text, action: str) -> Text:
    """The action runs on the widget that holds the canvas."""
    return line.on(click=("run_on_parent", (action,)))


def paragraph(text: str, role: str = "") -> Text:
    return Text(printable_lines(text), role)


def hanging(rows: Iterable[tuple[Part, Text]]) -> Table:
    """Paragraphs that wrap to the right of their labels."""
    grid = Table.grid(Column(no_wrap=True), Column(ratio=1, overflow="fold"), expand=True)
    for label, text in rows:
        grid.add_row(styled(label), text)
    return grid


# The rest lays out single lines. The inspector is drawn on every key, and Rich's tables would slow that by a sixth.


def fit(text: str, width: int) -> str:
    """Exactly `width` cells, with an ellipsis where text was cut."""
    text = printable(text)
    if cell_len(text) > width:
        return set_cell_size(text, max(width - 1, 0)) + "…"
    return set_cell_size(text, width)


def spread(left: Text, right: Text, width: int) -> Text:
    """Both ends of one line; the right gives way when there is no room."""
    gap = width - left.cell_len - right.cell_len
    return styled(left, " " * gap, right) if gap > 0 else left


def ruled(title: str, role: str, width: int) -> Text:
    return styled((title, role), (" " + "─" * (width - cell_len(title) - 1), "rule"))


def beside(blocks: Iterable[list[Text]], width: int) -> list[Text]:
    """Blocks of lines next to each other, each `width` wide."""
    rows = zip_longest(*blocks, fillvalue=Text())
    return [Text().join(line + " " * (width - line.cell_len) for line in row) for row in rows]


class Unwrapped:
    """Lines that are laid out already, for Rich to crop and not to wrap."""

    def __init__(self, lines: list[Text]) -> None:
        self.lines = lines

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.lines:
            yield from line.render(console, end="\n")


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
    def painter(self) -> Console:
        return themed_console(None if self.app.no_color else self.app.theme)

    def to_strip(self, line: Text | list[Segment], background: str = "none", left: int = 0) -> Strip:
        """The part of a line that is in sight."""
        console = self.painter
        base = console.get_style("background") + console.get_style(background)
        segments = line.render(console) if isinstance(line, Text) else line

        # The last stop before the terminal, so nothing that a trace says can act on it.
        safe = [Segment(text if text.isprintable() else printable(text), base + style) for text, style, _ in segments]
        return Strip(safe).crop_extend(left, left + self.size.width, base)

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

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda theme: self.redraw())

    def on_resize(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        width = self.scrollable_content_region.width
        before, self._lines = self._lines, self._drawn(width) if width > 0 else []

        if self.can_focus:
            self.virtual_size = Size(width, len(self._lines))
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
        drawing, console = self._draw(width), self.painter
        if isinstance(drawing, list):
            return [list(line.render(console)) for line in drawing]
        return console.render_lines(drawing, console.options.update_width(width), pad=False)
