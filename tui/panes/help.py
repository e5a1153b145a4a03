"""The list of keys, and the commands of the palette."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen

from rolltape.tui.panes.pane import Keys
from rolltape.tui.widgets.canvas import Line, Page, Span, paragraph, rule

_EVERYWHERE: Keys = [
    ("1 to 5", "go to a screen"),
    ("arrows, h j k l", "move"),
    ("ctrl+d ctrl+u", "a page down, up (also page down, page up)"),
    ("g G", "start, end (also home, end)"),
    ("ctrl+p or :", "command palette"),
    ("t", "light or dark theme"),
    ("F", "pause or resume following a live trace"),
    ("q", "quit"),
]
_WORDS: Keys = [
    ("delta", "The candidate's logprob minus the baseline's."),
    ("noise floor", "The delta that rounding can explain, given the dtype, temperature and the token's probability."),
    ("shades", "Blue where the candidate is higher and orange where it is lower, deeper the further beyond the floor."),
    ("under NO_COLOR", "Bold where the candidate is higher, underlined where it is lower."),
    ("severity", "How far a rollout is beyond what rounding explains; it diverges from 1 up."),
]
# Title, meaning, the pane to go to, and the action to run there.
COMMANDS = [
    ("Overview", "The verdict, its causes, metrics and plots", "overview", None),
    ("Rollouts", "Every rollout, worst first", "rollouts", None),
    ("Tokens", "One rollout, token by token", "tokens", None),
    ("Settings", "The resolved configurations and the events", "settings", None),
    ("SQL", "A console over the views", "sql", None),
    ("Find text", "List the rollouts that hold some text", "rollouts", "ask('text')"),
    ("Filter", "List the rollouts that meet a DuckDB condition", "rollouts", "ask('condition')"),
    ("Copy text", "The rollout's prompt and completion", "tokens", "copy_text"),
    ("Theme", "Switch between light and dark", None, "switch_theme"),
    ("Follow", "Pause or resume following a live trace", None, "follow"),
    ("Help", "The keys", None, "help"),
    ("Quit", "Leave the browser", None, "quit"),
]


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,question_mark,enter", "dismiss")]

    def __init__(self, title: str, keys: Keys) -> None:
        super().__init__()
        self._sections = {title: keys, "Everywhere": _EVERYWHERE, "Words": _WORDS}

    def compose(self) -> ComposeResult:
        yield Page(self._draw, "help", scrolls=True)

    def _draw(self, width: int) -> list[Line]:
        lines: list[Line] = []
        for title, keys in self._sections.items():
            lines.append(rule(title, width))
            for key, meaning in keys:
                lines += paragraph(meaning, width, lead=[Span(f"{key:<17}", "key")])
            lines.append([])
        return lines[:-1]
