"""A scene laid out in rows of a given width, and each row drawn on demand."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from rich.cells import cell_len
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.strip import Strip

from rolltape.tui.model.rollout_view import Scene
from rolltape.tui.widgets.canvas import Line, Lines, Span, fit, joined, rule, to_strip, width_of

Characters = tuple[int, int]
_EXCERPT = 1000  # tokens on each side


class Sheet:
    """A row is a range of the scene's characters, or a finished line such as a heading."""

    def __init__(self, scene: Scene, width: int, excerpt: bool = False) -> None:
        """An `excerpt` holds only the text around the first divergence."""
        self.scene = scene
        self.gutter = len(str(max(scene.length - scene.origin, 10))) + 2
        self.width = max(width - self.gutter, 12)
        self.rows: list[Characters | Line] = []
        # The rows that hold text, and the character at which each starts.
        self._text_rows: list[int] = []
        self._starts: list[int] = []
        # After a fork, the candidate's characters beside each row.
        self._branch: dict[int, Characters] = {}
        self._half = (self.width - 3) // 2
        self._notes = sorted((scene.passage.anchor(at), note) for at, note in scene.notes.items() if at < scene.length)
        shown = scene.around(_EXCERPT) if excerpt else range(scene.length)
        for section in scene.sections(shown):
            self.rows.append([Span(" " * self.gutter), *rule(section.title, self.width, "accent")])
            self._add(scene.passage.wrap(section.first, section.last, self.width))
        if scene.fork is not None and scene.origin + scene.fork <= shown.stop:
            self._add_fork(scene.origin + scene.fork, shown.stop, _EXCERPT if excerpt else None)

    def _add(self, lines: list[Characters], beside: Sequence[Characters] = ()) -> None:
        """Rows of text, with each note under the row that it is about."""
        starts = [start for start, _ in lines]
        held = range(starts[0], lines[-1][1]) if lines else range(0)
        noted = [(bisect_right(starts, at), at, note) for at, note in self._notes if at in held]
        done = 0
        for stop, character, note in [*noted, (len(lines), 0, "")]:
            numbers = range(len(self.rows), len(self.rows) + stop - done)
            self._text_rows += numbers
            self._branch.update(zip(numbers, beside[done:stop], strict=False))
            self.rows += lines[done:stop]
            done = stop
            if note:
                self.rows.append(self._pointer(self.scene.passage.column(starts[stop - 1], character), note))
        self._starts += starts

    def _pointer(self, column: int, note: str) -> Line:
        room = cell_len(note) + 1
        if column + room >= self.width and column >= room:
            return [Span(" " * (self.gutter + column - room) + f"{note} ▲", "key")]
        return [Span(" " * (self.gutter + column) + f"▲ {note}", "key")]

    def _add_fork(self, token: int, stop: int, most: int | None) -> None:
        scene, branch = self.scene, self.scene.branch
        assert branch is not None
        left, right = (rule(f"{side} from the fork", self._half, "accent") for side in ("baseline", "candidate"))
        self.rows.append([Span(" " * self.gutter), *left, Span("─┬ ", "rule"), *right])
        ours = scene.passage.wrap(token, stop, self._half)
        theirs = branch.wrap(0, len(branch.starts[:most]) - 1, self._half)
        self._add(ours, [*theirs, *[(0, 0)] * len(ours)])
        for beside in theirs[len(ours) :]:
            self._branch[len(self.rows)] = beside
            self.rows.append((0, 0))

    def place(self, token: int) -> tuple[int, int]:
        """A token's row and column."""
        if not self._starts:
            return 0, 0
        character = self.scene.passage.anchor(token)
        index = max(bisect_right(self._starts, character) - 1, 0)
        return self._text_rows[index], self.scene.passage.column(self._starts[index], character)

    def token_near(self, row: int, column: int, direction: int = 0) -> int | None:
        """The token at a place; from a row without text, in the nearest one in `direction`."""
        if not self._starts:
            return None
        index = bisect_right(self._text_rows, row - (direction > 0)) - (direction <= 0)
        characters = self.rows[self._text_rows[max(0, min(index, len(self._starts) - 1))]]
        assert isinstance(characters, tuple)
        passage = self.scene.passage
        return passage.token_at(passage.character_at(*characters, column))

    def line(self, number: int, cursor: int | None = None) -> Line:
        row, scene = self.rows[number], self.scene
        if not isinstance(row, tuple):
            return row
        runs = list(scene.passage.runs(*row))
        line = [Span(text, "cursor" if cursor in tokens else scene.shade(tokens)) for text, tokens in runs]
        if runs and runs[-1][0] == " " and scene.passage.starts[runs[-1][1].stop] > row[1]:
            line.pop()  # the leading space of a token that goes on in the next row
        if scene.branch and number in self._branch:
            beside = fit(scene.branch.text[slice(*self._branch[number])], self._half)
            line += [Span(" " * (self._half - width_of(line)) + " │ ", "rule"), Span(beside)]
        position = runs[0][1].start - scene.origin if runs else -1
        return [Span(f"{position if position >= 0 else '':>{self.gutter - 2}}  ", "muted"), *joined(line)]


def glimpse(scene: Scene, width: int, height: int) -> list[Line]:
    """The rows around the place where the cursor would open."""
    sheet = Sheet(scene, width, excerpt=True)
    top = max(min(sheet.place(scene.opening)[0] - height // 3, len(sheet.rows) - height), 0)
    return [sheet.line(row) for row in range(top, min(top + height, len(sheet.rows)))]


# A rollout's text with a cursor on one token. Only the lines in sight are drawn.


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
