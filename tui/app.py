"""The browser: opens the session, switches between panes, and keeps them on the same rollout."""

import asyncio
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, NamedTuple

from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.screen import Screen

from rolltape.analysis.pairing.join import Progress
from rolltape.traces.errors import RolltapeError
from rolltape.traces.text import printable_lines
from rolltape.tui.model.overview import badge
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import TaskSlot, running_tasks
from rolltape.tui.panes.help import Help
from rolltape.tui.panes.overview import OverviewPane
from rolltape.tui.panes.pane import Jump, Pane
from rolltape.tui.panes.rollouts import RolloutsPane
from rolltape.tui.panes.settings import SettingsPane
from rolltape.tui.panes.sql import SqlPane
from rolltape.tui.panes.tokens import TokensPane
from rolltape.tui.widgets.bars import opening_progress, status_bar, tab_bar
from rolltape.tui.widgets.canvas import Canvas, Line
from rolltape.tui.widgets.palette import themes

_PANES: dict[str, type[Pane]] = {
    pane.TITLE.lower(): pane for pane in (OverviewPane, RolloutsPane, TokensPane, SettingsPane, SqlPane)
}
_TICK_SECONDS = 0.1
_FOLLOW_SECONDS = 1.0


class PaletteCommand(NamedTuple):
    title: str
    meaning: str
    pane: str | None = None  # to go to
    action: str | None = None  # to run there


_COMMANDS = [
    PaletteCommand("Overview", "The verdict, its causes, metrics and plots", "overview"),
    PaletteCommand("Rollouts", "Every rollout, worst first", "rollouts"),
    PaletteCommand("Tokens", "One rollout, token by token", "tokens"),
    PaletteCommand("Settings", "The resolved configurations and the events", "settings"),
    PaletteCommand("SQL", "A console over the views", "sql"),
    PaletteCommand("Find text", "List the rollouts that hold some text", "rollouts", "ask('text')"),
    PaletteCommand("Filter", "List the rollouts that meet a DuckDB condition", "rollouts", "ask('condition')"),
    PaletteCommand("Copy text", "The rollout's prompt and completion", "tokens", "copy_text"),
    PaletteCommand("Theme", "Switch between light and dark", action="switch_theme"),
    PaletteCommand("Follow", "Pause or resume following a live trace", action="follow"),
    PaletteCommand("Help", "The keys", action="help"),
    PaletteCommand("Quit", "Leave the browser", action="quit"),
]


class Browser(App[RolltapeError]):
    """Exits with the error, if the traces cannot be opened."""

    TITLE = "rolltape"
    CSS_PATH = "browser.tcss"
    AUTO_FOCUS = None
    ALLOW_SELECT = False
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (110, "wide")]
    BINDINGS: ClassVar[list[BindingType]] = [
        *[Binding(str(number), f"show('{name}')", priority=True) for number, name in enumerate(_PANES, 1)],
        Binding("question_mark,f1", "help"),
        Binding("colon", "command_palette"),
        Binding("ctrl+p", "command_palette", priority=True),
        Binding("t", "switch_theme"),
        Binding("F", "follow"),
        Binding("q,ctrl+c", "quit"),
    ]

    def __init__(self, open_session: Callable[[Progress], Session], theme: str = "dark") -> None:
        # Otherwise Textual turns NO_COLOR into greys on a background of its own.
        super().__init__(ansi_color="NO_COLOR" in os.environ or None)
        for known in themes():
            self.register_theme(known)
        self.theme = theme
        self.animation_level = "none"

        self.session: Session | None = None
        self._open_session = open_session
        self._reading = TaskSlot(self)
        self._following = True

        self._current = "overview"
        self._panes: dict[str, Pane] = {}
        self._mounting = asyncio.Lock()

        self._tabs = Canvas(self._draw_tabs, "tabs", background="panel")
        self._waiting = Canvas(lambda width: opening_progress(running_tasks(self), width), "waiting")
        self._body = Container(self._waiting, id="panes")
        self._status = Canvas(self._draw_status, "status", background="panel")

    def compose(self) -> ComposeResult:
        yield from (self._tabs, self._body, self._status)

    def on_mount(self) -> None:
        opened = partial(self.call_later, self._show_session)
        self._reading.start("Reading the traces", lambda task: self._open_session(task.report), opened, self.exit)

        self.set_interval(_TICK_SECONDS, self._show_progress)
        self.set_interval(_TICK_SECONDS, self._prepare_a_pane)
        self.set_interval(_FOLLOW_SECONDS, self._follow)

    async def _show_session(self, session: Session) -> None:
        self.session = session
        self._waiting.display = False
        await self.action_show(self._current)

    # Switching between panes.

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in ("show", "help") or len(self.screen_stack) == 1

    async def action_show(self, name: str) -> None:
        if self.session:
            pane = await self._pane_on_current_rollout(name)
            for other in self._panes.values():
                other.display = other is pane
            self.screen.set_focus(pane.first_focus(), scroll_visible=False)

        self._current = name
        self._tabs.redraw()
        self._status.redraw()

    async def _pane(self, name: str) -> Pane:
        assert self.session
        async with self._mounting:
            if name not in self._panes:
                pane = self._panes[name] = _PANES[name](self.session)
                pane.display = False
                await self._body.mount(pane)
        return self._panes[name]

    async def _prepare_a_pane(self) -> None:
        """Makes the other panes in idle moments, so that a key finds them ready and the first screen is not kept."""
        missing = [name for name in _PANES if name not in self._panes]
        if not (missing and self.session) or running_tasks(self):
            return

        # In a live trace, picking a rollout would take the list's cursor off the newest.
        if self.session.live:
            await self._pane(missing[0])
        else:
            await self._pane_on_current_rollout(missing[0])

    # Keeping the list and the tokens on the same rollout.

    async def on_jump(self, jump: Jump) -> None:
        await self._open_tokens(jump)
        self._current = "tokens"
        await self.action_show("tokens")

    async def on_rollouts_pane_listed(self) -> None:
        """A rollout can be open before the list is ready."""
        if "tokens" in self._panes:
            rollouts, tokens = await self._list_and_tokens()
            if tokens.rollout and self._current == "tokens" and not tokens.session.live:
                rollouts.point_at(tokens.rollout)
            tokens.redraw()

    async def action_next_rollout(self, direction: int) -> None:
        rollouts, tokens = await self._list_and_tokens()
        if tokens.rollout and (neighbour := rollouts.neighbour(tokens.rollout, direction)):
            await self._open_tokens(Jump(neighbour))
        else:
            self.bell()

    async def _pane_on_current_rollout(self, name: str) -> Pane:
        pane = await self._pane(name)
        if isinstance(pane, TokensPane):
            rollouts, _ = await self._list_and_tokens()
            picked = rollouts.picked if self._current == "rollouts" else None
            wanted = picked or pane.rollout or pane.session.first_rollout()
            if wanted and wanted != pane.rollout:
                await self._open_tokens(Jump(wanted))
        return pane

    async def _open_tokens(self, jump: Jump) -> None:
        rollouts, tokens = await self._list_and_tokens()
        rollouts.point_at(jump.rollout)
        tokens.open(jump)

    async def _list_and_tokens(self) -> tuple[RolloutsPane, TokensPane]:
        rollouts, tokens = await self._pane("rollouts"), await self._pane("tokens")
        assert isinstance(rollouts, RolloutsPane) and isinstance(tokens, TokensPane)
        tokens.place_of = rollouts.place_of
        return rollouts, tokens

    # Following a live trace.

    def action_follow(self) -> None:
        self._following = not self._following
        self._tabs.redraw()

    def _follow(self) -> None:
        session = self.session
        if session and session.live and self._following and not self._reading.current:
            self._reading.start("", lambda task: session.refreshed(task.report), self._show_growth, self._pause)

    def _show_growth(self, session: Session) -> None:
        if session is not self.session and self._following:
            self.session = session
            for pane in self._panes.values():
                pane.refresh_session(session)
            self._tabs.redraw()

    def _pause(self, error: RolltapeError) -> None:
        self.notify(f"Following is paused: {error}", severity="error")
        self._following = False
        self._tabs.redraw()

    # The bars.

    def _show_progress(self) -> None:
        (self._status if self.session else self._waiting).redraw()

    def _draw_tabs(self, width: int) -> list[Line]:
        state = Line()
        if self.session and self.session.live:
            state = Line(("● live ", "good") if self._following else ("○ paused ", "muted"))
        elif self.session and self.session.comparison:
            state = Line(badge(self.session.comparison.verdict))

        titles = [pane.TITLE for pane in _PANES.values()]
        return [tab_bar(titles, self._current, state, width)]

    def _draw_status(self, width: int) -> list[Line]:
        if pane := self._panes.get(self._current):
            return [status_bar(pane.keys(), running_tasks(self), width)]
        return [status_bar({}, [], width)]

    # Commands and messages.

    def action_help(self) -> None:
        if pane := self._panes.get(self._current):
            self.push_screen(Help(pane.TITLE, pane.keys()))

    def action_switch_theme(self) -> None:
        self.theme = "light" if self.theme == "dark" else "dark"

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for command in _COMMANDS:
            yield SystemCommand(command.title, command.meaning, partial(self.call_later, self._run_command, command))

    async def _run_command(self, command: PaletteCommand) -> None:
        if command.pane:
            await self.action_show(command.pane)

        target = self._panes.get(command.pane) if command.pane else self
        if command.action and target:
            await self.run_action(command.action, target)

    def copy_to_clipboard(self, text: str) -> None:
        # Pasted into a shell, a model's escape bytes would act there.
        super().copy_to_clipboard("\t".join(map(printable_lines, text.split("\t"))))
        self.notify("Copied.", timeout=1.5)

    def notify(self, message: str, **options: Any) -> None:
        """Messages quote traces, so they are never markup."""
        options["markup"] = False
        super().notify(printable_lines(message), **options)
