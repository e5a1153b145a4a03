"""A table over Arrow data that formats only the rows in sight, so that a million cost no more than a hundred."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa
from rich.cells import cell_len
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.strip import Strip

from rolltape.tui.model.formatting import cell
from rolltape.tui.widgets.canvas import Line, Lines, Span, fit, to_strip

_WIDEST = 60
_PAGE = 64


class Table(Lines, can_focus=True):
    """A column named `role` is not shown: it gives its row's role in the palette."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right,l", "pan(8)"),
        Binding("left,h", "pan(-8)"),
        Binding("enter", "choose"),
        Binding("y", "copy"),
    ]

    @dataclass
    class Moved(Message):
        pass

    @dataclass
    class Chosen(Message):
        row: dict[str, Any]

    @dataclass
    class HeaderClicked(Message):
        column: str

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.cursor = 0
        self.data = pa.table({})
        self.shown: list[str] = []
        self.widest: dict[str, int] = {}  # by column
        self._titles: list[str] = []
        self._widths: list[int] = []
        self._numeric: list[bool] = []
        self._pages: dict[int, list[tuple[list[str], str]]] = {}

    def show(self, data: pa.Table, titles: dict[str, str] | None = None, cursor: int = 0) -> None:
        """`titles` picks the columns to show and names them."""
        self.data = data
        self.shown = list(titles or data.column_names)
        self._titles = list(titles.values()) if titles else self.shown
        self._visible = data.select(self.shown) if titles else data
        self._roles = data["role"] if titles and "role" in data.column_names else None
        self._widths = [cell_len(title) for title in self._titles]
        self._numeric = [pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in self._visible.schema.types]
        self._pages = {}
        self._measure()
        self.cursor = -1
        self.go(min(cursor, len(data) - 1))
        self.refresh()

    @property
    def row(self) -> dict[str, Any] | None:
        return self.data.slice(self.cursor, 1).to_pylist()[0] if len(self.data) else None

    def go(self, index: int) -> None:
        before, self.cursor = self.cursor, index % max(len(self.data), 1)
        # One line more, because the header covers the top one.
        place = Region(self.scroll_offset.x, self.cursor, 1, 2)
        self.scroll_to_region(place, animate=False, immediate=True, force=True, x_axis=False)
        self.refresh_line(before + 1)
        self.refresh_line(self.cursor + 1)
        if self.cursor != before:
            self.post_message(self.Moved())

    def action_climb(self, rows: int) -> None:
        self.go(max(0, min(self.cursor + rows, len(self.data) - 1)))

    def action_turn(self, pages: int) -> None:
        super().action_turn(pages)
        self.action_climb(pages * self.page_rows)

    def action_end(self, last: int) -> None:
        self.go(-last)

    def action_pan(self, cells: int) -> None:
        self.scroll_to(x=self.scroll_x + cells, animate=False, force=True)

    def action_choose(self) -> None:
        if row := self.row:
            self.post_message(self.Chosen(row))

    def action_copy(self) -> None:
        if len(self.data):
            values = [column[self.cursor].as_py() for column in self._visible.columns]
            self.app.copy_to_clipboard("\t".join("" if value is None else str(value) for value in values))

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is None:
            return
        x, y = offset + self.scroll_offset
        if offset.y == 0:
            for name, width in zip(self.shown, self._widths, strict=True):
                if (x := x - width - 2) < 0:
                    self.post_message(self.HeaderClicked(name))
                    break
        elif y <= len(self.data):
            self.go(y - 1)
            if event.chain == 2:
                self.action_choose()

    def on_focus(self) -> None:
        self.refresh()

    def on_blur(self) -> None:
        self.refresh()

    def render_lines(self, crop: Region) -> list[Strip]:
        # Rows that come into sight may widen a column, and with it every line.
        widths = self._widths
        for index in range(self.scroll_offset.y, min(self.scroll_offset.y + self.size.height, len(self.data))):
            self._cells(index)
        if widths != self._widths:
            self._measure()
            self.refresh()
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        left, top = self.scroll_offset
        index, ground = top + y - 1, ""
        line: Line = []
        if y == 0:
            titles = self._aligned(self._titles).rstrip()
            # The ellipsis says that there are more columns to the right.
            line = [Span(fit(titles, left + self.scrollable_content_region.width), "heading")]
        elif index < len(self.data):
            cells, role = self._cells(index)
            line = [Span(self._aligned(cells), role)]
            ground = "selected" if index == self.cursor and self.has_focus else ""
        return to_strip(self, line, ground, left)

    def _measure(self) -> None:
        self.virtual_size = Size(sum(self._widths) + 2 * len(self._widths), len(self.data) + 1)

    def _aligned(self, cells: list[str]) -> str:
        columns = zip(cells, self._widths, self._numeric, strict=True)
        return "".join(f" {text.rjust(width) if numeric else fit(text, width)} " for text, width, numeric in columns)

    def _cells(self, index: int) -> tuple[list[str], str]:
        start = index - index % _PAGE
        if start not in self._pages:
            columns = [list(map(cell, column.to_pylist())) for column in self._visible.slice(start, _PAGE).columns]
            widths = [
                min(self.widest.get(name, _WIDEST), max(map(cell_len, column)))
                for name, column in zip(self.shown, columns, strict=True)
            ]
            self._widths = list(map(max, self._widths, widths))
            roles = [""] * _PAGE if self._roles is None else self._roles.slice(start, _PAGE).to_pylist()
            self._pages[start] = [(list(cells), role) for *cells, role in zip(*columns, roles, strict=False)]
        return self._pages[start][index - start]
