"""The resolved configurations, differences first, and the timeline of events."""

from typing import ClassVar

import pyarrow as pa
from textual.app import ComposeResult

from rolltape.traces.text import counted
from rolltape.tui.model.queries import SETTINGS, fetch
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import Job
from rolltape.tui.panes.pane import Keys, Pane
from rolltape.tui.widgets.canvas import Line, Page, Span
from rolltape.tui.widgets.table import Table

_ALONE = "SELECT name, baseline FROM settings ORDER BY contains(name, '.'), name"
_EVENTS = """
SELECT printf('+%.3f s', time - min(time) OVER (PARTITION BY side)) AS "when", * EXCLUDE (time)
FROM events ORDER BY side, time
"""


class SettingsPane(Pane):
    TITLE = "Settings"
    KEYS: ClassVar[Keys] = [("tab", "settings, events"), ("h l", "pan"), ("y", "copy row")]

    def __init__(self, session: Session, running: list[Job]) -> None:
        super().__init__(session, running)
        self._settings, self._events = Table("setting-list"), Table("event-list")

    def compose(self) -> ComposeResult:
        yield Page(self._draw_settings, "settings-title")
        yield self._settings
        yield Page(self._draw_events, "events-title")
        yield self._events

    def on_mount(self) -> None:
        self.refresh_session(self.session)

    def refresh_session(self, session: Session) -> None:
        super().refresh_session(session)
        queries = (SETTINGS if session.comparison else _ALONE, _EVENTS)
        self.lane.start("Reading", lambda job: [fetch(session, query, job) for query in queries], self._show)

    def _show(self, tables: list[pa.Table]) -> None:
        settings, events = tables
        titles = {"name": "setting", "baseline": "value"}
        if self.session.comparison:
            titles = {"mark": "", "name": "setting", "baseline": "baseline", "candidate": "candidate"}
            # Both values stay in sight; a copied row has them whole.
            room = self.app.size.width - 12
            name = min(max(map(len, settings["name"].to_pylist()), default=0), room // 2)
            self._settings.widest = {"name": name} | dict.fromkeys(["baseline", "candidate"], (room - name) // 2)
        self._settings.show(settings, titles, self._settings.cursor)
        self._events.show(events, cursor=self._events.cursor)
        self._events.display = bool(len(events))
        for page in self.query(Page):
            page.redraw()

    def _draw_settings(self, width: int) -> list[Line]:
        settings = self._settings.data
        line = [Span(counted(len(settings), "setting"), "heading")]
        if "suspect" in settings.column_names:
            differing = settings["suspect"].to_pylist().count(True)
            line += [Span(f", {differing:,} different. A difference is a suspect, never a proof.", "muted")]
        return [line]

    def _draw_events(self, width: int) -> list[Line]:
        events = len(self._events.data)
        return [[Span(counted(events, "event"), "heading") if events else Span("No events were recorded.", "muted")]]
