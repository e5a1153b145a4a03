"""A rollout's text in rows, with a cursor on one token. Only the rows in sight are drawn."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from rich.cells import cell_len
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.strip import Strip

from rolltape.tui.model.rollout_view import RolloutView
from rolltape.tui.widgets.canvas import Line, LineView, fit, ruled

_EXCERPT_TOKENS = 1000  # on each side
_NO_TEXT = range(0)


class TextLayout:
    """A row is a range of the rollout's characters, or a finished line such as a heading."""

    def __init__(self, view: RolloutView, width: int, excerpt: bool = False) -> None:
        """An `excerpt` holds only the text around the first divergence."""
        self.view = view
        self.gutter = len(str(max(view.length - view.origin, 10))) + 2
        self.rows: list[range | Line] = []

        self._width = max(width - self.gutter, 12)
        self._half = (self._width - 3) // 2
        self._notes = sorted((view.decoded.anchor(at), note) for at, note in view.notes.items() if at < view.length)

        # The characters of each row that has some, and its number among all rows.
        self._text: list[range] = []
        self._text_rows: list[int] = []
        # After a fork, the candidate's characters beside each row.
        self._branch: dict[int, range] = {}

        shown = view.around_opening(_EXCERPT_TOKENS) if excerpt else range(view.length)
        for section in view.sections(shown):
            self.rows.append(Line(" " * self.gutter, ruled(Line((section.title, "accent")), self._width)))
            self._add_text(view.decoded.wrap(section.tokens, self._width))

        if view.fork is not None and view.origin + view.fork <= shown.stop:
            self._add_fork(range(view.origin + view.fork, shown.stop), _EXCERPT_TOKENS if excerpt else None)

    def place(self, token: int) -> tuple[int, int]:
        """A token's row and column."""
        if not self._text:
            return 0, 0

        character = self.view.decoded.anchor(token)
        index = max(_lines_up_to(self._text, character) - 1, 0)
        return self._text_rows[index], self.view.decoded.column_of(self._text[index], character)

    def token_near(self, row: int, column: int, direction: int = 0) -> int | None:
        """The token at a place; from a row without text, in the nearest one in `direction`."""
        if not self._text:
            return None

        index = bisect_right(self._text_rows, row - 1) if direction > 0 else bisect_right(self._text_rows, row) - 1
        characters = self._text[max(0, min(index, len(self._text) - 1))]
        return self.view.decoded.token_at(self.view.decoded.character_at(characters, column))

    def line(self, row: int, cursor: int = -1) -> Line:
        characters, view = self.rows[row], self.view
        if isinstance(characters, Line):
            return characters

        pieces = list(view.decoded.pieces(characters))
        position = -1
        if pieces:
            position = pieces[0][1].start - view.origin
            last_text, last_tokens = pieces[-1]
            if last_text == " " and view.decoded.starts[last_tokens.stop] > characters.stop:
                pieces.pop()  # the leading space of a token that goes on in the next row

        label = str(position) if position >= 0 else ""
        parts = [(label.rjust(self.gutter - 2) + "  ", "muted")]
        parts += [(text, "cursor" if cursor in tokens else view.shade(tokens)) for text, tokens in pieces]
        line = Line.merged(parts)

        if view.branch and (theirs := self._branch.get(row)) is not None:
            divider = " " * (self.gutter + self._half - line.width) + " │ "
            line = Line(line, (divider, "rule"), fit(view.branch.text[theirs.start : theirs.stop], self._half))
        return line

    def _add_text(self, lines: list[range], branch: Sequence[range] = ()) -> None:
        """Rows of text, with each note under the row that it is about."""
        done = 0
        for character, note in self._notes:
            if lines and lines[0].start <= character < lines[-1].stop:
                stop = _lines_up_to(lines, character)
                self._add_rows(lines[done:stop], branch[done:stop])
                self.rows.append(self._pointer(self.view.decoded.column_of(lines[stop - 1], character), note))
                done = stop

        self._add_rows(lines[done:], branch[done:])

    def _add_rows(self, lines: list[range], branch: Sequence[range]) -> None:
        numbers = range(len(self.rows), len(self.rows) + len(lines))
        self._branch.update(zip(numbers, branch, strict=False))
        self._text_rows += numbers
        self._text += lines
        self.rows += lines

    def _pointer(self, column: int, note: str) -> Line:
        room = cell_len(note) + 1
        if column + room >= self._width and column >= room:
            return Line(" " * (self.gutter + column - room), (f"{note} ▲", "key"))
        return Line(" " * (self.gutter + column), (f"▲ {note}", "key"))

    def _add_fork(self, tokens: range, most_tokens: int | None) -> None:
        branch = self.view.branch
        assert branch

        left, right = (
            ruled(Line((f"{side} from the fork", "accent")), self._half) for side in ("baseline", "candidate")
        )
        self.rows.append(Line(" " * self.gutter, left, ("─┬ ", "rule"), right))

        ours = self.view.decoded.wrap(tokens, self._half)
        theirs = branch.wrap(range(len(branch.starts[:most_tokens]) - 1), self._half)
        self._add_text(ours, theirs + [_NO_TEXT] * len(ours))

        for characters in theirs[len(ours) :]:
            self._branch[len(self.rows)] = characters
            self.rows.append(_NO_TEXT)


def _lines_up_to(lines: list[range], character: int) -> int:
    return bisect_right(lines, character, key=lambda line: line.start)


def excerpt(view: RolloutView, width: int, height: int) -> list[Line]:
    """The rows around the place where the cursor would open."""
    layout = TextLayout(view, width, excerpt=True)
    opening_row, _ = layout.place(view.opening)

    top = max(min(opening_row - height // 3, len(layout.rows) - height), 0)
    return [layout.line(row) for row in range(top, min(top + height, len(layout.rows)))]


class TokenText(LineView, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right,l", "move_tokens(1)"),
        Binding("left,h", "move_tokens(-1)"),
        Binding("n", "next_stop(1)"),
        Binding("N,p", "next_stop(-1)"),
        Binding("f", "first_stop"),
    ]

    class Moved(Message):
        pass

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.view: RolloutView | None = None
        self.cursor = 0
        # As when it was last in sight, so that text can be laid out before it is shown again.
        self.room = Size(0, 0)

        self._text_layout: TextLayout | None = None
        # The column that moving up and down aims for.
        self._column = 0

    def show(self, view: RolloutView, token: int | None = None) -> None:
        self.view = view
        self.cursor = view.opening if token is None else token
        self._text_layout = None
        self.scroll_y = 0
        self._lay_out()

    def extend(self, view: RolloutView) -> None:
        """The same rollout, grown. A cursor on the last token follows the end."""
        if self.view and self.cursor == self.view.length - 1:
            self.cursor = view.length - 1
        self.view = view
        self._lay_out(centre=False)

    def go(self, token: int, centre: bool = False) -> None:
        if not (layout := self._text_layout) or not layout.view.length:
            return

        last_token = layout.view.length - 1
        row_before, _ = layout.place(min(self.cursor, last_token))
        self.cursor = max(0, min(token, last_token))
        row, self._column = layout.place(self.cursor)

        # Keep the heading above the row in sight, and the note below it.
        top, height = self.scroll_offset.y, self.room.height
        if centre and not top < row < top + height - 2:
            top = row - height // 3
        else:
            top = min(max(top, row + 2 - height), row - 1)
        self.scroll_to(y=top, animate=False, force=True)

        for changed in (row_before, row):
            self.refresh_lines(changed - 1, 3)
        self.post_message(self.Moved())

    def action_move_tokens(self, tokens: int) -> None:
        self.go(self.cursor + tokens)

    def action_move_rows(self, rows: int) -> None:
        if not (layout := self._text_layout) or not layout.view.length:
            return

        row, _ = layout.place(self.cursor)
        column, direction = self._column, 1 if rows > 0 else -1
        token = layout.token_near(row + rows, column, direction)

        # A token that wraps is on two rows, and must not hold the cursor.
        if token is None or (token - self.cursor) * direction <= 0:
            token = self.cursor + direction
        self.go(token)
        self._column = column

    def action_move_pages(self, pages: int) -> None:
        super().action_move_pages(pages)
        self.action_move_rows(pages * self.page_rows)

    def action_move_to_end(self, last: bool) -> None:
        if self.view:
            self.go(self.view.length if last else 0)

    def action_next_stop(self, direction: int) -> None:
        if not self.view:
            return

        stops = self.view.stops
        ahead = stops[stops > self.cursor] if direction > 0 else np.flip(stops[stops < self.cursor])
        if len(ahead):
            self.go(int(ahead[0]), centre=True)
        else:
            self.app.bell()

    def action_first_stop(self) -> None:
        if self.view:
            self.go(self.view.opening, centre=True)

    def on_click(self, event: events.Click) -> None:
        if (layout := self._text_layout) and (offset := event.get_content_offset(self)) is not None:
            token = layout.token_near(offset.y + self.scroll_offset.y, offset.x - layout.gutter)
            if token is not None:
                self.go(token)

    def on_resize(self) -> None:
        if self.room != (room := self.scrollable_content_region.size):
            self.room = room
            self._lay_out()

    def render_line(self, y: int) -> Strip:
        row, layout = y + self.scroll_offset.y, self._text_layout
        return self.to_strip(layout.line(row, self.cursor) if layout and row < len(layout.rows) else [])

    def _lay_out(self, centre: bool = True) -> None:
        if self.view and self.room:
            self._text_layout = TextLayout(self.view, self.room.width)
            self.virtual_size = Size(self.room.width, len(self._text_layout.rows))
            self.go(self.cursor, centre)
        self.refresh()
