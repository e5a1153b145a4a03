"""One rollout's text beside the inspector."""

from collections.abc import Callable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container

from rolltape.traces.format.schema import PARTIAL
from rolltape.tui.model.rollout_view import RolloutView
from rolltape.tui.model.session import Session
from rolltape.tui.panes.pane import Jump, Keys, Pane
from rolltape.tui.widgets.canvas import Canvas, Line, spread
from rolltape.tui.widgets.inspector import inspect_token, legend, minimap
from rolltape.tui.widgets.token_text import TokenText

_COPIED_WIDTH = 60
_SHARED_KEYS = {"esc": "list", "y": "copy token", "Y": "copy text"}


class TokensPane(Pane):
    TITLE = "Tokens"
    KEYS: ClassVar[Keys] = {"n N": "divergence", "] [": "rollout", "f": "first"} | _SHARED_KEYS
    KEYS_ALONE: ClassVar[Keys] = {"n N": "unlikely token", "] [": "rollout"} | _SHARED_KEYS
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right_square_bracket,J", "app.next_rollout(1)"),
        Binding("left_square_bracket,K", "app.next_rollout(-1)"),
        Binding("escape", "app.show('rollouts')"),
        Binding("y", "copy_token"),
        Binding("Y", "copy_text"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.rollout: str | None = None
        self.place_of: Callable[[str], str] = lambda rollout: ""

        self._head = Canvas(self._draw_head, "head")
        self._text = TokenText("text")
        self._inspector = Canvas(self._draw_inspector, "inspector")

    def compose(self) -> ComposeResult:
        yield self._head
        yield Container(self._text, self._inspector, id="body")

    def keys(self) -> Keys:
        return self.KEYS if self.session.comparison else self.KEYS_ALONE

    def on_mount(self) -> None:
        # What browser.tcss will leave of the screen. A wrong guess only costs a second layout.
        self._text.room = self.app.size - ((48, 7) if self.screen.has_class("wide") else (2, 15))

    def open(self, jump: Jump) -> None:
        def show(view: RolloutView) -> None:
            self._text.show(view, None if jump.position is None else view.origin + jump.position)
            self.redraw()

        self.rollout = jump.rollout
        self.read(jump.rollout, show, self.slot)

    def refresh_session(self, session: Session) -> None:
        super().refresh_session(session)

        view = self._text.view
        if view and view.baseline.finish_reason == PARTIAL and not self.slot.current:
            self.slot.start("", lambda task: session.view(view.id), self._text.extend)

    def redraw(self) -> None:
        self._head.redraw()
        self._inspector.redraw()

    def on_token_text_moved(self) -> None:
        self.redraw()

    def action_copy_token(self) -> None:
        if view := self._text.view:
            self.app.copy_to_clipboard(f"rollout {view.id}\n{self._inspector.plain_text(_COPIED_WIDTH)}")

    def action_copy_text(self) -> None:
        if view := self._text.view:
            self.app.copy_to_clipboard(view.vocabulary.text(view.token_ids))

    def _draw_head(self, width: int) -> list[Line]:
        if not (view := self._text.view):
            return []

        title = Line((view.id, "heading"), "  ", view.status(), (f"  {view.facts()}", "muted"))
        place = Line((self.place_of(view.id), "muted"))

        key = legend(compared=bool(view.pair))
        if self.session.vocabulary.hint:
            key = Line(("No tokenizer, so these are token ids: pass --tokenizer NAME", "lower"))

        return [spread(title, place, width), minimap(view, self._text.cursor, width), key]

    def _draw_inspector(self, width: int) -> list[Line]:
        view = self._text.view
        return inspect_token(view, self._text.cursor, width) if view else []
