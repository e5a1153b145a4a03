"""A rollout's text with a cursor on one token. Only the lines in sight are drawn."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.strip import Strip

from rolltape.tui.page import Lines, to_strip
from rolltape.tui.scene import Scene
from rolltape.tui.sheet import Sheet


class TokenText(Lines, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right,l", "move(1)"),
        Binding("left,h", "move(-1)"),
        Binding("n", "step(1)"),
        Binding("N,p", "step(-1)"),
        Binding("f", "first"),
    ]

    @dataclass
    class Moved(Message):
        pass

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.scene: Scene | None = None
        self.cursor = 0
        self._sheet: Sheet | None = None
        # As when it was last in sight, so that text can be laid out before it is shown again.
        self.room = Size(0, 0)
        # The column that moving up and down aims for.
        self._column = 0

    def show(self, scene: Scene, token: int | None = None) -> None:
        self.scene, self._sheet, self.scroll_y = scene, None, 0
        self.cursor = scene.opening if token is None else token
        self._lay_out()

    def extend(self, scene: Scene) -> None:
        """The same rollout, grown. A cursor on the last token follows the end."""
        following = self.scene and self.cursor == self.scene.length - 1
        self.scene, self.cursor = scene, scene.length - 1 if following else self.cursor
        self._lay_out(centre=False)

    def on_resize(self) -> None:
        before, self.room = self.room, self.scrollable_content_region.size
        if self.room != before:
            self._lay_out()

    def _lay_out(self, centre: bool = True) -> None:
        if self.scene and self.room:
            self._sheet = Sheet(self.scene, self.room.width)
            self.virtual_size = Size(self.room.width, len(self._sheet.rows))
            self.go(self.cursor, centre)
        self.refresh()

    def go(self, token: int, centre: bool = False) -> None:
        if not (sheet := self._sheet) or not sheet.scene.length:
            return
        before, _ = sheet.place(min(self.cursor, sheet.scene.length - 1))
        self.cursor = max(0, min(token, sheet.scene.length - 1))
        row, self._column = sheet.place(self.cursor)
        top, height = self.scroll_offset.y, self.room.height
        # With the heading above the row and the note below it.
        if centre and not top < row < top + height - 2:
            self.scroll_to(y=row - height // 3, animate=False, force=True)
        else:
            self.scroll_to(y=min(max(top, row + 2 - height), row - 1), animate=False, force=True)
        for changed in (before, row):
            self.refresh_lines(changed - 1, 3)
        self.post_message(self.Moved())

    def action_move(self, tokens: int) -> None:
        self.go(self.cursor + tokens)

    def action_climb(self, rows: int) -> None:
        if not (sheet := self._sheet) or not sheet.scene.length:
            return
        column = self._column
        token = sheet.token_near(sheet.place(self.cursor)[0] + rows, column, rows)
        # A token that wraps is on two rows, and must not hold the cursor.
        direction = 1 if rows > 0 else -1
        self.go(self.cursor + direction if token is None or (token - self.cursor) * direction <= 0 else token)
        self._column = column

    def action_turn(self, pages: int) -> None:
        super().action_turn(pages)
        self.action_climb(pages * self.page_rows)

    def action_end(self, last: int) -> None:
        if self.scene:
            self.go(last * self.scene.length)

    def action_step(self, direction: int) -> None:
        if not self.scene:
            return
        stops = self.scene.stops
        index = np.searchsorted(stops, self.cursor + (direction > 0)) - (direction < 0)
        if 0 <= index < len(stops):
            self.go(int(stops[index]), centre=True)
        else:
            self.app.bell()

    def action_first(self) -> None:
        if self.scene:
            self.go(self.scene.opening, centre=True)

    def on_click(self, event: events.Click) -> None:
        if self._sheet and (offset := event.get_content_offset(self)) is not None:
            token = self._sheet.token_near(offset.y + self.scroll_offset.y, offset.x - self._sheet.gutter)
            if token is not None:
                self.go(token)

    def render_line(self, y: int) -> Strip:
        y += self.scroll_offset.y
        if not self._sheet or y >= len(self._sheet.rows):
            return to_strip(self, [])
        return to_strip(self, self._sheet.line(y, self.cursor))
