"""What the screens share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from textual.containers import Vertical
from textual.message import Message
from textual.widget import Widget

from rolltape.tui.model.rollout_view import Scene
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import Job, Lane

Keys = list[tuple[str, str]]


@dataclass
class Jump(Message):
    """Open a rollout's tokens; without a position, at its first divergence."""

    rollout: str
    position: int | None = None


class Pane(Vertical):
    TITLE: ClassVar[str]
    # For the help, most useful first. The status bar shows as many as fit.
    KEYS: ClassVar[Keys]
    # What some of those mean in one trace alone; None where they mean nothing.
    ALONE: ClassVar[dict[str, str | None]] = {}

    def __init__(self, session: Session, running: list[Job]) -> None:
        super().__init__(id=self.TITLE.lower())
        self.session = session
        self.lane = Lane(self, running)

    def keys(self) -> Keys:
        meanings = dict(self.KEYS) | ({} if self.session.comparison else self.ALONE)
        return [(key, meaning) for key, meaning in meanings.items() if meaning]

    def first_focus(self) -> Widget:
        return next(widget for widget in self.query("*") if widget.can_focus and widget.display)

    def read(self, rollout: str, show: Callable[[Scene], None], lane: Lane) -> None:
        """Shows a scene that is at hand at once, so that the screen is painted once."""
        session = self.session
        if scene := session.kept.get(rollout):
            lane.stop()
            show(scene)
        else:
            lane.start("Reading", lambda job: session.scene(rollout), show)

    def refresh_session(self, session: Session) -> None:
        """A live trace has grown."""
        self.session = session
