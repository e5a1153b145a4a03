"""Numbers and values as they are shown."""

import json
import math
from typing import Any

from rolltape.tui.passage import visible

MISSING = "–"
# No screen is wider, and a cell can hold a list of 128k tokens.
_LONGEST_CELL = 400


def figure(value: float | None, signed: bool = False, digits: int = 3) -> str:
    if value is None:
        return MISSING
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "-inf" if value < 0 else "+inf"
    if value == 0:
        return "0"
    sign = "+" if signed else ""
    if 1e-3 <= abs(value) < 1e6:
        return f"{value:{sign}.{4 if abs(value) < 0.01 else digits if abs(value) < 1000 else 0}f}"
    return f"{value:{sign}.1e}".replace("e-0", "e-").replace("e+0", "e+")


def tick(value: float) -> str:
    return f"{value:+.2g}" if abs(value) >= 0.01 else f"{value:+.0e}".replace("e-0", "e-")


def percent(share: float | None) -> str:
    if share is None or not math.isfinite(share):
        return MISSING
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def cell(value: Any) -> str:
    if value is None or isinstance(value, float):
        return figure(value, digits=1 if value and abs(value) >= 100 else 4)
    if isinstance(value, list):
        value = value[:_LONGEST_CELL]
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    return visible(text[:_LONGEST_CELL])


def short(count: int) -> str:
    return f"{count / 1e6:.1f}M" if count >= 10**6 else f"{count / 1e3:.0f}k" if count >= 10**4 else str(count)
