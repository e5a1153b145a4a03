"""Every rollout, worst first, above a preview of the one under the cursor."""

import time
from dataclasses import replace
from functools import partial
from typing import ClassVar

import pyarrow as pa
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widget import Widget
from textual.widgets import Input

from rolltape.traces.errors import RolltapeError
from rolltape.traces.text import counted
from rolltape.tui.model.rollout_list import ListQuery, column_titles
from rolltape.tui.model.rollout_view import RolloutView
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import BackgroundTask, TaskSlot
from rolltape.tui.panes.pane import Jump, Keys, Pane
from rolltape.tui.widgets.canvas import Canvas, Drawing, Line, paragraph
from rolltape.tui.widgets.table import ArrowTable
from rolltape.tui.widgets.token_text import excerpt

# Shown first, while a long list is still being sorted.
_FIRST_ROWS = 500
_LONG_LIST = 50_000
_PAINT_SECONDS = 0.04
_ASCENDING_AT_FIRST = ("id", "first_divergence", "mean_logprob")
# By the field of ListQuery that is asked for.
_PLACEHOLDERS = {
    "text": "Text in the prompt or completion",
    "condition": "A DuckDB condition, such as  tokens > 100 AND reward = 0",
}


class RolloutsPane(Pane):
    TITLE = "Rollouts"
    KEYS: ClassVar[Keys] = {
        "enter": "open",
        "/": "find text",
        "w": "where",
        "s S": "sort, reverse",
        "esc": "clear",
        "y": "copy row",
    }
    BINDINGS: ClassVar[list[BindingType]] = [
        # With priority they act before the next key is routed, so text typed ahead reaches the field.
        Binding("slash", "ask('text')", priority=True),
        Binding("w", "ask('condition')", priority=True),
        Binding("s", "sort_next"),
        Binding("S", "reverse"),
        Binding("escape", "clear"),
    ]

    class Listed(Message):
        """The list has new rows, or a new order."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._query = ListQuery("severity", True) if session.comparison else ListQuery("row", session.live)
        self._previewed: RolloutView | None = None
        self._asking_for = "text"
        self._error = ""

        self._status = Canvas(self._draw_status, "list-status")
        self._input = Input(id="filter", compact=True)
        self._table = ArrowTable("list")
        self._preview = Canvas(self._draw_preview, "preview")

        self._previewing = TaskSlot(self)
        self._reading_ahead = TaskSlot(self)

    def compose(self) -> ComposeResult:
        yield from (self._status, self._input, self._table, self._preview)

    def on_mount(self) -> None:
        self._input.display = False
        is_long = len(self.session.listing.rollouts) > _LONG_LIST
        self._list(self._query, limit=_FIRST_ROWS if is_long else None)

    def first_focus(self) -> Widget:
        return self._input if self._input.display else self._table

    def refresh_session(self, session: Session) -> None:
        super().refresh_session(session)
        if not self.slot.current:
            self._list(self._query, keep_cursor=True)

    # The cursor, which the tokens pane shares.

    @property
    def picked(self) -> str | None:
        row = self._table.row
        return row["id"] if row else None

    def place_of(self, rollout: str) -> str:
        index = self._index_of(rollout)
        return f"{index + 1:,} of {len(self._table.data):,}" if index >= 0 else ""

    def point_at(self, rollout: str) -> None:
        """Moves the cursor to a rollout, if it is listed."""
        if (index := self._index_of(rollout)) >= 0:
            self._table.go(index)

    def neighbour(self, rollout: str, direction: int) -> str | None:
        self.point_at(rollout)
        if self.picked == rollout:
            self._table.action_move_rows(direction)
        return None if self.picked == rollout else self.picked

    def _index_of(self, rollout: str) -> int:
        """-1 if it is not listed."""
        if rollout == self.picked:
            return self._table.cursor
        return self._table.data["id"].index(rollout).as_py() if self.picked else -1

    def on_arrow_table_chosen(self, event: ArrowTable.Chosen) -> None:
        self.post_message(Jump(event.row["id"]))

    # The preview.

    def on_show(self) -> None:
        self._table.go(self._table.cursor)
        self.on_arrow_table_moved()

    def on_arrow_table_moved(self) -> None:
        if not (rollout := self.picked):
            return
        if self.display:
            self.read(rollout, self._show_preview, self._previewing)

        nearby = self._table.data.slice(max(self._table.cursor - 1, 0), 3)["id"].to_pylist()
        self._reading_ahead.start("", partial(_read_ahead, self.session, nearby), done=_ignore, failed=_ignore)

    def _show_preview(self, view: RolloutView) -> None:
        self._previewed = view
        self._preview.redraw()

    def _draw_preview(self, width: int) -> list[Line]:
        return excerpt(self._previewed, width, self._preview.size.height) if self._previewed else []

    # Filtering and sorting.

    def action_ask(self, field: str) -> None:
        self._asking_for = field
        self._input.placeholder = _PLACEHOLDERS[field]
        self._input.value = getattr(self._query, field)
        self._input.display = True
        self.screen.set_focus(self._input)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if self._asking_for == "text":
            self._list(replace(self._query, text=event.value))
        else:
            self._list(replace(self._query, condition=event.value.strip()))

    def action_clear(self) -> None:
        if self._input.display:
            self.slot.stop()
            self._close_input()
        else:
            self._list(replace(self._query, condition="", text=""))

    def action_sort_next(self) -> None:
        columns = list(column_titles(self.session))
        self._sort(columns[(columns.index(self._query.sort_by) + 1) % len(columns)])

    def action_reverse(self) -> None:
        self._sort(self._query.sort_by)

    def on_arrow_table_header_clicked(self, event: ArrowTable.HeaderClicked) -> None:
        self._sort("severity" if event.column == "mark" else event.column)

    def _sort(self, column: str) -> None:
        again = column == self._query.sort_by
        descending = not self._query.descending if again else column not in _ASCENDING_AT_FIRST

        self._query = replace(self._query, sort_by=column, descending=descending)
        self._list(self._query)

    def _list(self, query: ListQuery, limit: int | None = None, keep_cursor: bool = False) -> None:
        session = self.session

        def show(rows: pa.Table) -> None:
            self._query = query
            self._show_rows(rows, column_titles(session), keep_cursor)
            if limit or session is not self.session:
                self._list(query, keep_cursor=True)

        def refuse(error: RolltapeError) -> None:
            self._show_error(str(error).split("\n\n")[0])

        label = "Searching" if query.text else "Sorting"
        self.slot.start(label, lambda task: query.run(session, task, limit), show, refuse)

    def _show_rows(self, rows: pa.Table, titles: dict[str, str], keep_cursor: bool) -> None:
        titles[self._query.sort_by] += " ▼" if self._query.descending else " ▲"
        if self.session.comparison:
            titles = {"mark": ""} | titles

        # On the top row the cursor stays on top, where a live trace's newest rollouts arrive.
        cursor = rows["id"].index(self.picked).as_py() if keep_cursor and self._table.cursor else 0
        self._table.show(rows, titles, cursor)
        self._preview.visible = bool(len(rows))

        if not keep_cursor:
            self._close_input()
        self._status.redraw()
        self.post_message(self.Listed())

    def _close_input(self) -> None:
        if self._input.has_focus:
            self.screen.set_focus(self._table)
        self._input.display = False
        self._show_error("")

    def _show_error(self, message: str) -> None:
        self._error = message
        self._status.set_class(bool(message), "failed")
        self._status.redraw()

    def _draw_status(self, width: int) -> Drawing:
        if self._error:
            return paragraph(self._error, "lower")

        query = self._query
        count = counted(len(self.session.listing.rollouts), "rollout")
        if query.text or query.condition:
            count = f"{len(self._table.data):,} of {count}"

        line = Line((count, "heading"))
        if query.text:
            line = Line(line, (" holding ", "muted"), (query.text, "accent"))
        if query.condition:
            line = Line(line, (" where ", "muted"), (query.condition, "accent"))
        if query.sort_by == "severity" and query.descending:
            line = Line(line, (", worst first", "muted"))
        return [line]


def _read_ahead(session: Session, rollouts: list[str], task: BackgroundTask) -> None:
    """So that the next key finds its rollout ready. It waits first, since it would slow the painting of this one."""
    time.sleep(_PAINT_SECONDS)
    for done, rollout in enumerate(rollouts):
        task.report(done, len(rollouts))
        session.view(rollout)


def _ignore(outcome: object) -> None:
    pass
