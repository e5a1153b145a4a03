"""One rollout's text beside the inspector."""

from collections.abc import Callable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container

from rolltape.traces.format.schema import PARTIAL
from rolltape.tui.model.rollout_view import Scene
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import Job
from rolltape.tui.panes.pane import Jump, Keys, Pane
from rolltape.tui.widgets.canvas import Line, Page, Span, plain, spread
from rolltape.tui.widgets.inspector import inspect, legend, minimap
from rolltape.tui.widgets.token_text import TokenText


class TokensPane(Pane):
    TITLE = "Tokens"
    KEYS: ClassVar[Keys] = [
        ("n N", "divergence"),
        ("] [", "rollout"),
        ("f", "first"),
        ("esc", "list"),
        ("y", "copy token"),
        ("Y", "copy text"),
    ]
    ALONE: ClassVar[dict[str, str | None]] = {"n N": "unlikely token", "f": None}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right_square_bracket,J", "app.step(1)"),
        Binding("left_square_bracket,K", "app.step(-1)"),
        Binding("escape", "app.show('rollouts')"),
        Binding("y", "copy_token"),
        Binding("Y", "copy_text"),
    ]

    def __init__(self, session: Session, running: list[Job]) -> None:
        super().__init__(session, running)
        self.text = TokenText("text")
        self.rollout: str | None = None
        self.place_of: Callable[[str], str] = lambda rollout: ""
        self._head = Page(self._draw_head, "head")
        self._inspector = Page(self._draw_inspector, "inspector")

    def compose(self) -> ComposeResult:
        yield self._head
        yield Container(self.text, self._inspector, id="body")

    def on_mount(self) -> None:
        # What browser.tcss will leave of the screen. A wrong guess only costs a second layout.
        self.text.room = self.app.size - ((48, 7) if self.screen.has_class("wide") else (2, 15))

    def open(self, jump: Jump) -> None:
        def show(scene: Scene) -> None:
            self.text.show(scene, None if jump.position is None else scene.origin + jump.position)
            self.redraw()

        self.rollout = jump.rollout
        self.read(jump.rollout, show, self.lane)

    def refresh_session(self, session: Session) -> None:
        super().refresh_session(session)
        scene = self.text.scene
        if scene and scene.baseline.finish_reason == PARTIAL and not self.lane.job:
            self.lane.start("", lambda job: session.scene(scene.id), self.text.extend)

    def on_token_text_moved(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        self._head.redraw()
        self._inspector.redraw()

    def _draw_head(self, width: int) -> list[Line]:
        if not (scene := self.text.scene):
            return []
        title = [Span(scene.id, "heading"), Span("  "), Span(*scene.status()), Span(f"  {scene.summary()}", "muted")]
        key = legend(bool(scene.deltas))
        if self.session.vocabulary.hint:
            key = [Span("No tokenizer, so these are token ids: pass --tokenizer NAME", "lower")]
        place = [Span(self.place_of(scene.id), "muted")]
        return [spread(title, place, width), minimap(scene, self.text.cursor, width), key]

    def _draw_inspector(self, width: int) -> list[Line]:
        return inspect(self.text.scene, self.text.cursor, width) if self.text.scene else []

    def action_copy_token(self) -> None:
        if scene := self.text.scene:
            self.app.copy_to_clipboard(f"rollout {scene.id}\n{plain(inspect(scene, self.text.cursor, 60))}")

    def action_copy_text(self) -> None:
        if scene := self.text.scene:
            self.app.copy_to_clipboard(scene.vocabulary.text(scene.token_ids))
