"""Numbers and values as they are shown."""

import json
import math
from typing import Any, NamedTuple

from rolltape.traces.text import printable

MISSING = "–"
# No screen is wider, and a cell can hold a list of 128k tokens.
_LONGEST_CELL = 400
_GLYPHS = str.maketrans({"\n": "↵", "\t": "⇥", "\u2028": "↵", "\u2029": "↵"})


class Phrase(NamedTuple):
    text: str
    role: str  # in the palette


def visible(text: str) -> str:
    """Character for character, so that offsets hold."""
    return printable(text.translate(_GLYPHS))


def number(value: float | None, signed: bool = False, digits: int = 3) -> str:
    if value is None:
        return MISSING
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return f"{value:+}"
    if value == 0:
        return "0"

    sign = "+" if signed else ""
    size = abs(value)
    if not 1e-3 <= size < 1e6:
        return f"{value:{sign}.1e}".replace("e-0", "e-").replace("e+0", "e+")

    if size < 0.01:
        digits = 4
    elif size >= 1000:
        digits = 0
    return f"{value:{sign}.{digits}f}"


def percent(share: float | None) -> str:
    if share is None or not math.isfinite(share):
        return MISSING
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def table_cell(value: Any) -> str:
    if value is None or isinstance(value, float):
        return number(value, digits=1 if value and abs(value) >= 100 else 4)

    if isinstance(value, list):
        value = value[:_LONGEST_CELL]
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return visible(str(value)[:_LONGEST_CELL])
