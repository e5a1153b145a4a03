"""The browser: opens the session, switches between screens, and keeps them on the same rollout."""

import asyncio
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

from textual.app import App, ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.screen import Screen

from rolltape.analysis.pairing.join import Progress
from rolltape.traces.errors import RolltapeError
from rolltape.traces.text import printable_lines
from rolltape.tui import bars
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import Job, Lane
from rolltape.tui.panes.help import COMMANDS, Help
from rolltape.tui.panes.overview import OverviewPane, badge
from rolltape.tui.panes.pane import Jump, Pane
from rolltape.tui.panes.rollouts import RolloutsPane
from rolltape.tui.panes.settings import SettingsPane
from rolltape.tui.panes.sql import SqlPane
from rolltape.tui.panes.tokens import TokensPane
from rolltape.tui.widgets.canvas import Line, Page, Span
from rolltape.tui.widgets.palette import themes

_PANES: dict[str, type[Pane]] = {
    pane.TITLE.lower(): pane for pane in (OverviewPane, RolloutsPane, TokensPane, SettingsPane, SqlPane)
}
_FOLLOW_SECONDS = 1.0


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
        self.running: list[Job] = []
        self.current = "overview"
        self._open = open_session
        self._sessions = Lane(self, self.running)
        self._following = True
        self._panes: dict[str, Pane] = {}
        self._mounting = asyncio.Lock()
        self._waiting = Page(lambda width: bars.waiting(self.running, width), "waiting")
        self._body = Container(self._waiting, id="panes")
        self._tabs = Page(self._draw_tabs, "tabs", ground="panel")
        self._status = Page(self._draw_status, "status", ground="panel")

    def compose(self) -> ComposeResult:
        yield from (self._tabs, self._body, self._status)

    def on_mount(self) -> None:
        opened = partial(self.call_later, self._opened)
        self._sessions.start("Reading the traces", lambda job: self._open(job.progress), opened, self.exit)
        self.set_interval(0.1, self._show_progress)
        self.set_interval(0.1, self._prepare)
        self.set_interval(_FOLLOW_SECONDS, self._follow)

    def _show_progress(self) -> None:
        (self._status if self.session else self._waiting).redraw()

    async def _opened(self, session: Session) -> None:
        self.session = session
        self._waiting.display = False
        await self.action_show(self.current)

    async def _prepare(self) -> None:
        """Makes the other panes in idle moments, so that a key finds them ready and the first screen is not kept."""
        if self.session and not self.running and (name := next((n for n in _PANES if n not in self._panes), None)):
            # In a live trace, picking a rollout would take the list's cursor off the newest.
            await (self._pane if self.session.live else self._prepared)(name)

    async def _pane(self, name: str) -> Pane:
        assert self.session
        async with self._mounting:
            if name not in self._panes:
                self._panes[name] = _PANES[name](self.session, self.running)
                self._panes[name].display = False
                await self._body.mount(self._panes[name])
        return self._panes[name]

    async def _linked(self) -> tuple[RolloutsPane, TokensPane]:
        rollouts, tokens = await self._pane("rollouts"), await self._pane("tokens")
        assert isinstance(rollouts, RolloutsPane) and isinstance(tokens, TokensPane)
        tokens.place_of = rollouts.place_of
        return rollouts, tokens

    async def _open_tokens(self, jump: Jump) -> None:
        rollouts, tokens = await self._linked()
        rollouts.point_at(jump.rollout)
        tokens.open(jump)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in ("show", "help") or len(self.screen_stack) == 1

    async def _prepared(self, name: str) -> Pane:
        """The pane, on the rollout that the user is at."""
        pane = await self._pane(name)
        if isinstance(pane, TokensPane):
            rollouts, _ = await self._linked()
            wanted = rollouts.picked if self.current == "rollouts" else None
            if (wanted := wanted or pane.rollout or pane.session.first_rollout()) not in (pane.rollout, None):
                await self._open_tokens(Jump(wanted))
        return pane

    async def action_show(self, name: str) -> None:
        if self.session:
            pane = await self._prepared(name)
            for other in self._panes.values():
                other.display = other is pane
            self.screen.set_focus(pane.first_focus(), scroll_visible=False)
        self.current = name
        self._tabs.redraw()
        self._status.redraw()

    async def on_jump(self, jump: Jump) -> None:
        await self._open_tokens(jump)
        self.current = "tokens"
        await self.action_show("tokens")

    async def on_rollouts_pane_listed(self) -> None:
        """A rollout can be open before the list is ready."""
        if "tokens" in self._panes:
            rollouts, tokens = await self._linked()
            if tokens.rollout and self.current == "tokens" and not tokens.session.live:
                rollouts.point_at(tokens.rollout)
            tokens.redraw()

    async def action_step(self, direction: int) -> None:
        rollouts, tokens = await self._linked()
        if tokens.rollout and (neighbour := rollouts.neighbour(tokens.rollout, direction)):
            await self._open_tokens(Jump(neighbour))
        else:
            self.bell()

    def _follow(self) -> None:
        if (session := self.session) and session.live and self._following and not self._sessions.job:
            self._sessions.start("", lambda job: session.grown(job.progress), self._grown, self._lost)

    def _grown(self, session: Session) -> None:
        if session is not self.session and self._following:
            self.session = session
            for pane in self._panes.values():
                pane.refresh_session(session)
            self._tabs.redraw()

    def _lost(self, error: RolltapeError) -> None:
        self.notify(f"Following is paused: {error}", severity="error")
        self.action_follow()

    def action_follow(self) -> None:
        self._following = not self._following
        self._tabs.redraw()

    def action_help(self) -> None:
        if pane := self._panes.get(self.current):
            self.push_screen(Help(pane.TITLE, pane.keys()))

    def action_switch_theme(self) -> None:
        self.theme = "light" if self.theme == "dark" else "dark"

    def _draw_tabs(self, width: int) -> list[Line]:
        state: Line = []
        if self.session and self.session.live:
            state = [Span("● live ", "good") if self._following else Span("○ paused ", "muted")]
        elif self.session and self.session.comparison:
            state = [badge(self.session.comparison.verdict)]
        return [bars.tabs([pane.TITLE for pane in _PANES.values()], self.current, state, width)]

    def _draw_status(self, width: int) -> list[Line]:
        pane = self._panes.get(self.current)
        return [bars.status(pane.keys(), self.running, width) if pane else bars.status([], [], width)]

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for title, meaning, pane, action in COMMANDS:
            yield SystemCommand(title, meaning, partial(self.call_later, self._command, pane, action))

    async def _command(self, pane: str | None, action: str | None) -> None:
        if pane:
            await self.action_show(pane)
        if action and (self.session or not pane):
            await self.run_action(action, self._panes[pane] if pane else self)

    def copy_to_clipboard(self, text: str) -> None:
        # Pasted into a shell, a model's escape bytes would act there.
        super().copy_to_clipboard("\t".join(map(printable_lines, text.split("\t"))))
        self.notify("Copied.", timeout=1.5)

    def notify(self, message: str, **options: Any) -> None:
        """Messages quote traces, so they are never markup."""
        options["markup"] = False
        super().notify(printable_lines(message), **options)
