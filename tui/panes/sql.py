"""A console over the views of `rolltape sql`."""

import time
from typing import ClassVar

import pyarrow as pa
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import TextArea

from rolltape.traces.errors import RolltapeError
from rolltape.traces.text import counted
from rolltape.tui.model.queries import fetch
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import Job
from rolltape.tui.panes.pane import Jump, Keys, Pane
from rolltape.tui.widgets.canvas import Line, Page, paragraph
from rolltape.tui.widgets.table import Table

MOST_ROWS = 100_000
_COMPARED = """SELECT id, position, token_id, baseline_logprob, candidate_logprob, delta
FROM tokens ORDER BY abs(delta) DESC LIMIT 100"""
_ALONE = "SELECT id, position, token_id, baseline_logprob\nFROM tokens ORDER BY baseline_logprob LIMIT 100"
_WELCOME = "Views: rollouts, tokens, settings, events. DESCRIBE tokens lists a view's columns."


class SqlPane(Pane):
    TITLE = "SQL"
    KEYS: ClassVar[Keys] = [
        ("enter", "run, open row"),
        ("esc", "cancel, leave editor"),
        ("i", "edit"),
        ("ctrl+j", "new line"),
        ("ctrl+r", "earlier query"),
        ("y", "copy row"),
    ]
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "enter", priority=True),
        Binding("ctrl+j,shift+enter", "newline"),
        Binding("ctrl+r", "recall"),
        Binding("escape,ctrl+c", "cancel"),
        Binding("i", "edit", priority=True),
    ]

    def __init__(self, session: Session, running: list[Job]) -> None:
        super().__init__(session, running)
        example = _COMPARED if session.comparison else _ALONE
        self._editor = TextArea(example, id="editor", compact=True, highlight_cursor_line=False)
        self._results = Table("results")
        self._status = Page(self._draw_status, "sql-status")
        self._message = (_WELCOME, "muted")
        self._history: list[str] = []

    def compose(self) -> ComposeResult:
        yield from (self._editor, self._status, self._results)

    def on_mount(self) -> None:
        self._editor.cursor_blink = False
        self._editor.select_all()

    def action_enter(self) -> None:
        if self._results.has_focus:
            self._results.action_choose()
        else:
            # After the keys that the editor has yet to take in.
            self._editor.call_later(self._run)

    def _run(self) -> None:
        query, session, started = self._editor.text.strip(), self.session, time.monotonic()
        if not query:
            return
        self._history = [earlier for earlier in self._history if earlier != query] + [query]

        def show(table: pa.Table) -> None:
            count = f"The first {MOST_ROWS:,} rows" if len(table) > MOST_ROWS else counted(len(table), "row")
            advice = " Enter opens a row's token." if len(table) and "id" in table.column_names else ""
            self._say(f"{count} in {time.monotonic() - started:.2f} s.{advice}", "muted")
            self._results.show(table.slice(0, MOST_ROWS))
            if self.has_focus_within and len(table):
                self._results.focus()

        self._say("Running. Esc cancels.", "accent")
        self.lane.start(
            "Querying", lambda job: fetch(session, query, job, MOST_ROWS + 1, reach_files=True), show, self._refuse
        )

    def _refuse(self, error: RolltapeError) -> None:
        self._say(str(error).replace("\n\n", "\n"), "lower")

    def _say(self, text: str, role: str) -> None:
        self._message = (text, role)
        self._status.set_class(role == "lower", "failed")
        self._status.redraw()

    def _draw_status(self, width: int) -> list[Line]:
        return paragraph(self._message[0], width, self._message[1])

    def action_cancel(self) -> None:
        if self.lane.job:
            self.lane.stop()
            self._say("Cancelled.", "muted")
        else:
            self.screen.set_focus(self._results)

    def action_edit(self) -> None:
        self.screen.set_focus(self._editor)

    def action_newline(self) -> None:
        self._editor.insert("\n")

    def action_recall(self) -> None:
        if history := self._history:
            text = self._editor.text.strip()
            self._editor.text = history[history.index(text) - 1 if text in history else -1]
            self._editor.move_cursor(self._editor.document.end)
            self.action_edit()

    def on_table_chosen(self, event: Table.Chosen) -> None:
        id, position = event.row.get("id"), event.row.get("position", "")
        if id is None:
            self._say("Select id, and position if you like, to open a row's token.", "accent")
        else:
            self.post_message(Jump(str(id), int(position) if str(position).isdecimal() else None))
