"""The resolved configurations, differences first, and the timeline of events."""

from typing import ClassVar

import pyarrow as pa
from textual.app import ComposeResult

from rolltape.traces.text import counted
from rolltape.tui.model.overview import ABOUT_SETTINGS
from rolltape.tui.model.session import Session
from rolltape.tui.panes.pane import Keys, Pane
from rolltape.tui.widgets.canvas import Canvas, Line
from rolltape.tui.widgets.table import ArrowTable

_EVENTS = """
SELECT printf('+%.3f s', time - min(time) OVER (PARTITION BY side)) AS "when", * EXCLUDE (time)
FROM events ORDER BY side, time
"""


class SettingsPane(Pane):
    TITLE = "Settings"
    KEYS: ClassVar[Keys] = {"tab": "settings, events", "h l": "pan", "y": "copy row"}

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._settings = ArrowTable("setting-list")
        self._events = ArrowTable("event-list")

    def compose(self) -> ComposeResult:
        yield Canvas(self._draw_settings_title, "settings-title")
        yield self._settings
        yield Canvas(self._draw_events_title, "events-title")
        yield self._events

    def on_mount(self) -> None:
        self.refresh_session(self.session)

    def refresh_session(self, session: Session) -> None:
        super().refresh_session(session)
        self.slot.start("Reading", lambda task: (session.settings(task), session.query(_EVENTS, task)), self._show)

    def _show(self, tables: tuple[pa.Table, pa.Table]) -> None:
        settings, events = tables

        titles = {"name": "setting", "baseline": "value"}
        if self.session.comparison:
            titles = {"mark": "", "name": "setting", "baseline": "baseline", "candidate": "candidate"}
            self._keep_both_values_in_sight(settings["name"].to_pylist())
        self._settings.show(settings, titles, self._settings.cursor)

        self._events.show(events, cursor=self._events.cursor)
        self._events.display = bool(len(events))

        for title in self.query(Canvas):
            title.redraw()

    def _keep_both_values_in_sight(self, names: list[str]) -> None:
        """A copied row has them whole."""
        room = self.app.size.width - 12
        name_width = min(max(map(len, names), default=0), room // 2)
        value_width = (room - name_width) // 2
        self._settings.max_widths = {"name": name_width, "baseline": value_width, "candidate": value_width}

    def _draw_settings_title(self, width: int) -> list[Line]:
        settings = self._settings.data
        line = Line((counted(len(settings), "setting"), "heading"))

        if "suspect" in settings.column_names:
            differing = settings["suspect"].to_pylist().count(True)
            line = Line(line, (f", {differing:,} different. {ABOUT_SETTINGS}", "muted"))
        return [line]

    def _draw_events_title(self, width: int) -> list[Line]:
        if events := len(self._events.data):
            return [Line((counted(events, "event"), "heading"))]
        return [Line(("No events were recorded.", "muted"))]
