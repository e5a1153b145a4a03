"""A table over Arrow data that formats only the rows in sight, so that a million cost no more than a hundred."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa
from rich.cells import cell_len
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.strip import Strip

from rolltape.tui.model.formatting import table_cell
from rolltape.tui.widgets.canvas import Line, LineView, fit

_WIDEST_COLUMN = 60
_BLOCK_ROWS = 64  # formatted at a time


class ArrowTable(LineView, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right,l", "pan(8)"),
        Binding("left,h", "pan(-8)"),
        Binding("enter", "choose"),
        Binding("y", "copy"),
    ]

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
        self.max_widths: dict[str, int] = {}  # by column
        self._load(pa.table({}), None)
        self.cursor = 0

    def show(self, data: pa.Table, titles: dict[str, str] | None = None, cursor: int = 0) -> None:
        """`titles` picks the columns to show and names them. Then a column named `role` styles its row."""
        self._load(data, titles)
        self._measure()

        self.cursor = -1
        self.go(cursor)
        self.refresh()

    @property
    def row(self) -> dict[str, Any] | None:
        return self.data.slice(self.cursor, 1).to_pylist()[0] if len(self.data) else None

    def go(self, index: int) -> None:
        before = self.cursor
        self.cursor = max(0, min(index, len(self.data) - 1))

        # One line more, because the header covers the top one.
        place = Region(self.scroll_offset.x, self.cursor, 1, 2)
        self.scroll_to_region(place, animate=False, immediate=True, force=True, x_axis=False)
        self.refresh_line(before + 1)
        self.refresh_line(self.cursor + 1)

        if self.cursor != before:
            self.post_message(self.Moved())

    def action_move_rows(self, rows: int) -> None:
        self.go(self.cursor + rows)

    def action_move_pages(self, pages: int) -> None:
        super().action_move_pages(pages)
        self.action_move_rows(pages * self.page_rows)

    def action_move_to_end(self, last: bool) -> None:
        self.go(len(self.data) if last else 0)

    def action_pan(self, cells: int) -> None:
        self.scroll_to(x=self.scroll_x + cells, animate=False, force=True)

    def action_choose(self) -> None:
        if row := self.row:
            self.post_message(self.Chosen(row))

    def action_copy(self) -> None:
        if len(self.data):
            values = [column[self.cursor].as_py() for column in self._shown.columns]
            self.app.copy_to_clipboard("\t".join("" if value is None else str(value) for value in values))

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is None:
            return

        x, y = offset + self.scroll_offset
        if offset.y == 0:
            self._click_header(x)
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
        widths, top = self._widths, self.scroll_offset.y
        for index in range(top, min(top + self.size.height, len(self.data))):
            self._cells(index)

        if widths != self._widths:
            self._measure()
            self.refresh()
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        left, top = self.scroll_offset
        if y == 0:
            # An ellipsis says that there are more columns to the right.
            header = fit(self._aligned(self._titles).rstrip(), left + self.scrollable_content_region.width)
            return self.to_strip(Line((header, "heading")), left=left)

        index = top + y - 1
        if index >= len(self.data):
            return self.to_strip([])

        role = self._roles[index].as_py() if self._roles else ""
        background = "selected" if index == self.cursor and self.has_focus else "none"
        return self.to_strip(Line((self._aligned(self._cells(index)), role)), background, left)

    def _load(self, data: pa.Table, titles: dict[str, str] | None) -> None:
        self.data = data
        self._shown = data.select(list(titles)) if titles else data
        self._roles = data["role"] if titles and "role" in data.column_names else None
        self._titles = list(titles.values()) if titles else data.column_names
        self._widths = [cell_len(title) for title in self._titles]
        self._numeric = [pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in self._shown.schema.types]
        self._formatted: dict[int, tuple[str, ...]] = {}  # by row

    def _click_header(self, x: int) -> None:
        for name, width in zip(self._shown.column_names, self._widths, strict=True):
            x -= width + 2
            if x < 0:
                self.post_message(self.HeaderClicked(name))
                return

    def _measure(self) -> None:
        self.virtual_size = Size(sum(self._widths) + 2 * len(self._widths), len(self.data) + 1)

    def _aligned(self, cells: Sequence[str]) -> str:
        columns = zip(cells, self._widths, self._numeric, strict=True)
        return "".join(f" {text.rjust(width) if numeric else fit(text, width)} " for text, width, numeric in columns)

    def _cells(self, index: int) -> tuple[str, ...]:
        if index not in self._formatted:
            start = index - index % _BLOCK_ROWS
            block = self._shown.slice(start, _BLOCK_ROWS)
            columns = [list(map(table_cell, column.to_pylist())) for column in block.columns]
            self._formatted.update(enumerate(zip(*columns, strict=True), start))

            needed = [
                min(self.max_widths.get(name, _WIDEST_COLUMN), max(map(cell_len, column)))
                for name, column in zip(block.column_names, columns, strict=True)
            ]
            self._widths = list(map(max, self._widths, needed))

        return self._formatted[index]
