"""A console over the views of `rolltape sql`."""

import time
from typing import ClassVar

import pyarrow as pa
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import TextArea

from rolltape.traces.errors import RolltapeError
from rolltape.traces.text import counted
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import BackgroundTask
from rolltape.tui.panes.pane import Jump, Keys, Pane
from rolltape.tui.widgets.canvas import Canvas, paragraph
from rolltape.tui.widgets.table import ArrowTable

_MOST_ROWS = 100_000
_EXAMPLE_COMPARED = """SELECT id, position, token_id, baseline_logprob, candidate_logprob, delta
FROM tokens ORDER BY abs(delta) DESC LIMIT 100"""
_EXAMPLE_ALONE = "SELECT id, position, token_id, baseline_logprob\nFROM tokens ORDER BY baseline_logprob LIMIT 100"
_WELCOME = "Views: rollouts, tokens, settings, events. DESCRIBE tokens lists a view's columns."


class SqlPane(Pane):
    TITLE = "SQL"
    KEYS: ClassVar[Keys] = {
        "enter": "run, open row",
        "esc": "cancel, leave editor",
        "i": "edit",
        "ctrl+j": "new line",
        "ctrl+r": "earlier query",
        "y": "copy row",
    }
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "enter", priority=True),
        Binding("ctrl+j,shift+enter", "newline"),
        Binding("ctrl+r", "recall"),
        Binding("escape,ctrl+c", "cancel"),
        Binding("i", "edit", priority=True),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._message = paragraph(_WELCOME, "muted")
        self._history: list[str] = []

        example = _EXAMPLE_COMPARED if session.comparison else _EXAMPLE_ALONE
        self._editor = TextArea(example, id="editor", compact=True, highlight_cursor_line=False)
        self._status = Canvas(lambda width: self._message, "sql-status")
        self._results = ArrowTable("results")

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

    def action_cancel(self) -> None:
        if self.slot.current:
            self.slot.stop()
            self._say("Cancelled.", "muted")
        else:
            self.screen.set_focus(self._results)

    def action_edit(self) -> None:
        self.screen.set_focus(self._editor)

    def action_newline(self) -> None:
        self._editor.insert("\n")

    def action_recall(self) -> None:
        if not self._history:
            return

        sql = self._editor.text.strip()
        index = self._history.index(sql) if sql in self._history else 0
        self._editor.text = self._history[index - 1]
        self._editor.move_cursor(self._editor.document.end)
        self.action_edit()

    def on_arrow_table_chosen(self, event: ArrowTable.Chosen) -> None:
        if (rollout := event.row.get("id")) is None:
            self._say("Select id, and position if you like, to open a row's token.", "accent")
            return

        position = str(event.row.get("position"))
        self.post_message(Jump(str(rollout), int(position) if position.isdecimal() else None))

    def _run(self) -> None:
        if not (sql := self._editor.text.strip()):
            return
        self._history = [earlier for earlier in self._history if earlier != sql] + [sql]
        started = time.monotonic()

        def query(task: BackgroundTask) -> pa.Table:
            return self.session.query(sql, task, _MOST_ROWS + 1, reach_files=True)

        def refuse(error: RolltapeError) -> None:
            self._say(str(error).replace("\n\n", "\n"), "lower")

        self._say("Running. Esc cancels.", "accent")
        self.slot.start("Querying", query, lambda rows: self._show(rows, time.monotonic() - started), refuse)

    def _show(self, rows: pa.Table, seconds: float) -> None:
        count = f"The first {_MOST_ROWS:,} rows" if len(rows) > _MOST_ROWS else counted(len(rows), "row")
        advice = " Enter opens a row's token." if len(rows) and "id" in rows.column_names else ""
        self._say(f"{count} in {seconds:.2f} s.{advice}", "muted")

        self._results.show(rows.slice(0, _MOST_ROWS))
        if self.has_focus_within and len(rows):
            self._results.focus()

    def _say(self, text: str, role: str) -> None:
        self._message = paragraph(text, role)
        self._status.set_class(role == "lower", "failed")
        self._status.redraw()
