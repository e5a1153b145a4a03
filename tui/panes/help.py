"""The list of keys, and the meaning of the browser's words."""

from typing import ClassVar

from rich.console import Group, RenderableType
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen

from rolltape.tui.panes.pane import Keys
from rolltape.tui.widgets.canvas import Canvas, Line, hanging, paragraph, ruled

_EVERYWHERE = {
    "1 to 5": "go to a screen",
    "arrows, h j k l": "move",
    "ctrl+d ctrl+u": "a page down, up (also page down, page up)",
    "g G": "start, end (also home, end)",
    "ctrl+p or :": "command palette",
    "t": "light or dark theme",
    "F": "pause or resume following a live trace",
    "q": "quit",
}
_WORDS = {
    "delta": "The candidate's logprob minus the baseline's.",
    "noise floor": "The delta that rounding can explain, given the dtype, temperature and the token's probability.",
    "shades": "Blue where the candidate is higher and orange where it is lower, deeper the further beyond the floor.",
    "under NO_COLOR": "Bold where the candidate is higher, underlined where it is lower.",
    "severity": "How far a rollout is beyond what rounding explains; it diverges from 1 up.",
}


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,question_mark,enter", "dismiss")]

    def __init__(self, pane_title: str, keys: Keys) -> None:
        super().__init__()
        self._sections = {pane_title: keys, "Everywhere": _EVERYWHERE, "Words": _WORDS}

    def compose(self) -> ComposeResult:
        yield Canvas(self._draw, "help", scrolls=True)

    def _draw(self, width: int) -> Group:
        parts: list[RenderableType] = []
        for title, meanings in self._sections.items():
            rows = [(Line((key, "key")), paragraph(meaning)) for key, meaning in meanings.items()]
            parts += ["", ruled(Line((title, "heading")), width), hanging(rows, 17)]
        return Group(*parts[1:])
