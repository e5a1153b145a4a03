"""Colours by role. Blue and orange suit the colour-blind; under NO_COLOR, bold and underline take their place."""

import io
from dataclasses import dataclass
from functools import cache

import rich.theme
from rich.console import Console
from rich.style import Style
from textual.color import Color
from textual.theme import Theme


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
# What a token is tinted with, in either theme, and how strongly at each of three levels.
_SHADES = {"higher": "#2288ff", "lower": "#ff7700"}
_TINTS = (0.18, 0.36, 0.58)

_BARS = ("higher", "lower", "muted", "accent")

_PLAIN_ROLES = {
    "background": "default on default",
    "panel": "none",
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
    "unsure_badge": "bold reverse",
    "first": "bold underline",
    "broken": "bold strike",
    **{f"{name}_bar": "none" for name in _BARS},
    **{f"higher{level}": "bold" for level in (1, 2, 3)},
    **{f"lower{level}": "underline" for level in (1, 2, 3)},
}


def roles(colours: Colours) -> dict[str, str]:
    """Each role's style, as Rich writes it."""
    styles = {
        "background": f"{colours.foreground} on {colours.background}",
        "panel": f"on {colours.panel}",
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
        "unsure_badge": f"bold {colours.background} on {colours.muted}",
        "first": f"bold underline {colours.background} on {colours.accent}",
        "broken": f"strike on {colours.tint(_SHADES['lower'], _TINTS[-1])}",
    }

    for name, colour in _SHADES.items():
        for level, strength in enumerate(_TINTS, 1):
            styles[f"{name}{level}"] = f"on {colours.tint(colour, strength)}"

    for name in _BARS:
        styles[f"{name}_bar"] = colours.tint(getattr(colours, name), 0.7)
    return styles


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


@cache
def styles_of(theme: str | None, background: str = "none") -> dict[str, Style]:
    """Each role's whole style on a background, since asking a widget for its own is slow. No theme means NO_COLOR."""
    described = {"none": "none"} | (roles(COLOURS[theme]) if theme else _PLAIN_ROLES)
    base = Style.parse(described["background"]) + Style.parse(described[background])
    return {role: base + Style.parse(style) for role, style in described.items()}


@cache
def themed_console(theme: str | None) -> Console:
    """Knows each role's style, and takes every string literally."""
    styles = rich.theme.Theme(styles_of(theme))
    return Console(file=io.StringIO(), width=80, height=24, theme=styles, markup=False, emoji=False, highlight=False)
