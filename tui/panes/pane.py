"""What the panes share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from textual.containers import Vertical
from textual.message import Message
from textual.widget import Widget

from rolltape.tui.model.rollout_view import RolloutView
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import TaskSlot

Keys = dict[str, str]  # what each key does


@dataclass
class Jump(Message):
    """Open a rollout's tokens; without a position, at its first divergence."""

    rollout: str
    position: int | None = None


class Pane(Vertical):
    TITLE: ClassVar[str]
    # For the help, most useful first. The status bar shows as many as fit.
    KEYS: ClassVar[Keys]

    def __init__(self, session: Session) -> None:
        super().__init__(id=self.TITLE.lower())
        self.session = session
        self.slot = TaskSlot(self)

    def keys(self) -> Keys:
        return self.KEYS

    def first_focus(self) -> Widget:
        return next(widget for widget in self.query("*") if widget.can_focus and widget.display)

    def read(self, rollout: str, show: Callable[[RolloutView], None], slot: TaskSlot) -> None:
        """Shows a rollout that is at hand at once, so that the screen is painted once."""
        session = self.session
        if view := session.views.get(rollout):
            slot.stop()
            show(view)
        else:
            slot.start("Reading", lambda task: session.view(rollout), show)

    def refresh_session(self, session: Session) -> None:
        """A live trace has grown."""
        self.session = session
