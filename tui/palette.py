"""Colours by role. Blue and orange suit the colour-blind; under NO_COLOR, bold and underline take their place."""

from dataclasses import dataclass
from functools import cache

from rich.style import Style
from textual.color import Color
from textual.theme import Theme
from textual.widget import Widget

# The theme under NO_COLOR: the terminal's own foreground and background, whether light or dark.
PLAIN = "ansi-dark"


@dataclass(frozen=True)
class Colours:
    background: str
    panel: str
    rule: str
    muted: str
    foreground: str
    higher: str  # the candidate gives more probability
    lower: str
    good: str
    accent: str

    def tint(self, colour: str, strength: float) -> str:
        return Color.parse(self.background).blend(Color.parse(colour), strength).hex


COLOURS = {
    "dark": Colours("#14161b", "#20242c", "#3b414e", "#8b93a3", "#dde1e8", "#5aa9ff", "#ff9f43", "#5fd0b0", "#c4b1ff"),
    "light": Colours("#fcfcfa", "#ecedea", "#c9ccd2", "#646b78", "#1f232b", "#1769d1", "#bf5700", "#087a60", "#6741c7"),
}
# How strongly the three shades of a token are tinted.
_TINTS = (0.16, 0.32, 0.52)

_BARS = ("higher", "lower", "muted", "accent")

Palette = dict[str, Style]

_PLAIN_ROLES = {
    "muted": "dim",
    "rule": "dim",
    "heading": "bold",
    "higher": "none",
    "lower": "none",
    "good": "bold",
    "accent": "none",
    "key": "bold",
    "selected": "reverse",
    "cursor": "reverse",
    "tab": "bold reverse",
    "bad_badge": "bold reverse",
    "good_badge": "bold reverse",
    "first": "bold underline",
    "broken": "bold strike",
    **{f"{name}_bar": "none" for name in _BARS},
    **{f"higher{level}": "bold" for level in (1, 2, 3)},
    **{f"lower{level}": "underline" for level in (1, 2, 3)},
}


def roles(colours: Colours) -> dict[str, str]:
    shades = {
        f"{name}{level}": f"on {colours.tint(colour, strength)}"
        for name, colour in (("higher", colours.higher), ("lower", colours.lower))
        for level, strength in enumerate(_TINTS, 1)
    }
    bars = {f"{name}_bar": colours.tint(getattr(colours, name), 0.7) for name in _BARS}
    return (
        shades
        | bars
        | {
            "muted": colours.muted,
            "rule": colours.rule,
            "heading": "bold",
            "higher": colours.higher,
            "lower": colours.lower,
            "good": colours.good,
            "accent": colours.accent,
            "key": f"bold {colours.accent}",
            "selected": f"on {colours.tint(colours.accent, 0.22)}",
            "cursor": f"bold {colours.background} on {colours.foreground}",
            "tab": f"bold {colours.background} on {colours.accent}",
            "bad_badge": f"bold {colours.background} on {colours.lower}",
            "good_badge": f"bold {colours.background} on {colours.good}",
            "first": f"bold underline {colours.background} on {colours.accent}",
            "broken": f"strike on {colours.tint(colours.lower, _TINTS[-1])}",
        }
    )


def themes() -> list[Theme]:
    return [
        Theme(
            name,
            primary=colours.accent,
            warning=colours.lower,
            error=colours.lower,
            success=colours.good,
            foreground=colours.foreground,
            background=colours.background,
            surface=colours.panel,
            panel=colours.panel,
            dark=name == "dark",
            variables={"border-blurred": colours.rule},
        )
        for name, colours in COLOURS.items()
    ]


def palette_of(widget: Widget) -> Palette:
    return _palette(widget.app.theme)


@cache
def _palette(theme: str) -> Palette:
    described = roles(COLOURS[theme]) if theme in COLOURS else _PLAIN_ROLES
    return {"": Style.null()} | {role: Style.parse(style) for role, style in described.items()}
