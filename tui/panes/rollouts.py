"""Every rollout, worst first, above a preview of the one under the cursor."""

import time
from dataclasses import dataclass, replace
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
from rolltape.tui.model.rollout_list import Selection, columns_of, listed
from rolltape.tui.model.rollout_view import Scene
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import Job, Lane
from rolltape.tui.panes.pane import Jump, Keys, Pane
from rolltape.tui.widgets.canvas import Line, Page, Span, paragraph
from rolltape.tui.widgets.table import Table
from rolltape.tui.widgets.token_text import glimpse

# Shown first, while a long list is still being sorted.
_FIRST_ROWS = 500
_PAINT_SECONDS = 0.04
_PROMPTS = {
    "text": "Text in the prompt or completion",
    "condition": "A DuckDB condition, such as  tokens > 100 AND reward = 0",
}


class RolloutsPane(Pane):
    TITLE = "Rollouts"
    KEYS: ClassVar[Keys] = [
        ("enter", "open"),
        ("/", "find text"),
        ("w", "where"),
        ("s S", "sort, reverse"),
        ("esc", "clear"),
        ("y", "copy row"),
    ]
    BINDINGS: ClassVar[list[BindingType]] = [
        # With priority they act before the next key is routed, so text typed ahead reaches the field.
        Binding("slash", "ask('text')", priority=True),
        Binding("w", "ask('condition')", priority=True),
        Binding("s", "sort_next"),
        Binding("S", "reverse"),
        Binding("escape", "clear"),
    ]

    @dataclass
    class Listed(Message):
        """The list has new rows, or a new order."""

    def __init__(self, session: Session, running: list[Job]) -> None:
        super().__init__(session, running)
        self.selection = Selection("severity", True) if session.comparison else Selection("row", session.live)
        self.table = Table("list")
        self._preview = Page(self._draw_preview, "preview")
        self._status = Page(self._draw_status, "list-status")
        self._input = Input(id="filter", compact=True)
        self._previews, self._ahead = Lane(self, running), Lane(self, running)
        self._previewed: Scene | None = None
        self._asking = "text"
        self._error = ""

    def compose(self) -> ComposeResult:
        yield from (self._status, self._input, self.table, self._preview)

    def on_mount(self) -> None:
        self._input.display = False
        if len(self.session.listing.rollouts) > 100 * _FIRST_ROWS:
            self._select(self.selection, limit=_FIRST_ROWS)
        else:
            self._select(self.selection)

    def refresh_session(self, session: Session) -> None:
        super().refresh_session(session)
        if not self.lane.job:
            self._select(self.selection, keep_cursor=True)

    @property
    def picked(self) -> str | None:
        row = self.table.row
        return row["id"] if row else None

    def _index(self, rollout: str) -> int:
        """-1 if it is not listed."""
        if rollout == self.picked:
            return self.table.cursor
        return self.table.data["id"].index(rollout).as_py() if self.picked else -1

    def place_of(self, rollout: str) -> str:
        return f"{index + 1:,} of {len(self.table.data):,}" if (index := self._index(rollout)) >= 0 else ""

    def point_at(self, rollout: str) -> None:
        """Moves the cursor to a rollout, if it is listed."""
        if (index := self._index(rollout)) >= 0:
            self.table.go(index)

    def neighbour(self, rollout: str, direction: int) -> str | None:
        self.point_at(rollout)
        if self.picked == rollout:
            self.table.action_climb(direction)
        return None if self.picked == rollout else self.picked

    def first_focus(self) -> Widget:
        return self._input if self._input.display else self.table

    def on_show(self) -> None:
        self.table.action_climb(0)
        self.on_table_moved()

    def on_table_moved(self) -> None:
        rollout, session = self.picked, self.session
        if self.display and rollout:
            self.read(rollout, self._show_preview, self._previews)
        near = self.table.data.slice(max(self.table.cursor - 1, 0), 3)["id"].to_pylist() if rollout else []
        self._ahead.start("", partial(_read_ahead, session, near), lambda _: None, lambda _: None)

    def _show_preview(self, scene: Scene) -> None:
        self._previewed = scene
        self._preview.redraw()

    def _draw_preview(self, width: int) -> list[Line]:
        return glimpse(self._previewed, width, self._preview.size.height) if self._previewed else []

    def _select(self, selection: Selection, limit: int | None = None, keep_cursor: bool = False) -> None:
        session = self.session

        def show(table: pa.Table) -> None:
            # On the top row the cursor stays on top, where a live trace's newest rollouts arrive.
            held = self.table.row if keep_cursor and self.table.cursor else None
            self.selection = selection
            titles = columns_of(session)
            titles[selection.column] += " ▼" if selection.descending else " ▲"
            place = max(table["id"].index(held["id"]).as_py(), 0) if held else 0
            self.table.show(table, ({"mark": ""} if session.comparison else {}) | titles, place)
            self._preview.visible = bool(len(table))
            if not keep_cursor:
                self._close_input()
            self._status.redraw()
            self.post_message(self.Listed())
            if limit or session is not self.session:
                self._select(selection, keep_cursor=True)

        label = "Searching" if selection.text else "Sorting"
        self.lane.start(label, lambda job: listed(session, selection.rows(session, job, limit)), show, self._refuse)

    def _refuse(self, error: RolltapeError) -> None:
        self._show_error(str(error).split("\n\n")[0])

    def _show_error(self, message: str) -> None:
        self._error = message
        self._status.set_class(bool(message), "failed")
        self._status.redraw()

    def _close_input(self) -> None:
        if self._input.display:
            if self._input.has_focus:
                self.screen.set_focus(self.table)
            self._input.display = False
        self._show_error("")

    def _draw_status(self, width: int) -> list[Line]:
        if self._error:
            return paragraph(self._error, width, "lower")
        shown, total = len(self.table.data), len(self.session.listing.rollouts)
        text, condition = self.selection.text, self.selection.condition
        line = [Span((f"{shown:,} of " if text or condition else "") + counted(total, "rollout"), "heading")]
        if text:
            line += [Span(" holding ", "muted"), Span(text, "accent")]
        if condition:
            line += [Span(" where ", "muted"), Span(condition, "accent")]
        if self.selection.column == "severity" and self.selection.descending:
            line += [Span(", worst first", "muted")]
        return [line]

    def action_ask(self, field: str) -> None:
        self._asking = field
        self._input.placeholder, self._input.value = _PROMPTS[field], getattr(self.selection, field)
        self._input.display = True
        self.screen.set_focus(self._input)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if self._asking == "text":
            self._select(replace(self.selection, text=event.value))
        else:
            self._select(replace(self.selection, condition=event.value.strip()))

    def action_clear(self) -> None:
        if self._input.display:
            self.lane.stop()
            self._close_input()
        else:
            self._select(replace(self.selection, condition="", text=""))

    def action_sort_next(self) -> None:
        names = list(columns_of(self.session))
        self._sort(names[(names.index(self.selection.column) + 1) % len(names)])

    def action_reverse(self) -> None:
        self._sort(self.selection.column)

    def on_table_header_clicked(self, event: Table.HeaderClicked) -> None:
        self._sort("severity" if event.column == "mark" else event.column)

    def _sort(self, column: str) -> None:
        again, earliest_first = column == self.selection.column, column in ("id", "first_divergence", "mean_logprob")
        descending = not self.selection.descending if again else not earliest_first
        self.selection = replace(self.selection, column=column, descending=descending)
        self._select(self.selection)

    def on_table_chosen(self, event: Table.Chosen) -> None:
        self.post_message(Jump(event.row["id"]))


def _read_ahead(session: Session, rollouts: list[str], job: Job) -> None:
    """So that the next key finds its rollout ready. It waits first, since it would slow the painting of this one."""
    time.sleep(_PAINT_SECONDS)
    for done, rollout in enumerate(rollouts):
        job.progress(done, len(rollouts))
        session.scene(rollout)
