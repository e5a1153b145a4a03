"""Plots drawn with block and braille characters."""

from itertools import groupby

import numpy as np

from rolltape.traces.columns import Array
from rolltape.tui.model.formatting import figure
from rolltape.tui.model.plots import SERIES_ROLES, Bars, Curves, Plot
from rolltape.tui.widgets.canvas import Line, Span, beside, joined, rule, spread

BLOCKS = " ▁▂▃▄▅▆▇█"
_HEIGHT = 6
_AXIS = 7
_NARROWEST = 38
GAP = 4
# The bit of each dot in a braille character, by row and column.
_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])


def grid(plots: list[Plot], width: int) -> list[Line]:
    """The bar charts in one row and the curves in another, folded where they do not fit."""
    lines: list[Line] = []
    for _, grouped in groupby(plots, type):
        group = list(grouped)
        rows = -(-len(group) // max((width + GAP) // (_NARROWEST + GAP - 2), 1))
        across = -(-len(group) // rows)
        each = (width + GAP) // across
        for start in range(0, len(group), across):
            lines += [*beside([chart(plot, each - GAP) for plot in group[start : start + across]], each), []]
    return lines


def chart(plot: Plot, width: int) -> list[Line]:
    inner = max(width - _AXIS - 1, 4)
    title = rule(plot.title, width)
    if isinstance(plot, Bars):
        body, top, bottom = _bars(plot, inner), plot.top, ""
    else:
        body, (bottom, top) = _curves(plot, inner), map(figure, plot.bounds)
        if len(plot.series) > 1:
            names = [Span(f" ● {name}", role) for name, role in zip(plot.series, SERIES_ROLES, strict=False)]
            title = spread(title[:1], names, width)
    labels = [top, *[""] * (_HEIGHT - 2), bottom]
    rows = [
        [Span(f"{label:>{_AXIS}}", "muted"), Span("│", "rule"), *row] for label, row in zip(labels, body, strict=True)
    ]
    axis = [Span(" " * _AXIS + "└" + "─" * inner, "rule")]
    return [title, *rows, axis, [Span(" " * (_AXIS + 1) + _ticks(plot.ticks, inner), "muted")]]


def _bars(plot: Bars, width: int) -> list[Line]:
    edges = np.arange(width) * len(plot.heights) // width
    heights = np.maximum.reduceat(plot.heights, edges)
    eighths = np.ceil(heights / (heights.max() or 1) * (8 * _HEIGHT - 4)).astype(int)
    roles = [f"{plot.roles[edge]}_bar" for edge in edges]
    rows = [np.clip(eighths - 8 * row, 0, 8) for row in reversed(range(_HEIGHT))]
    return [joined(map(Span, [BLOCKS[level] for level in row], roles)) for row in rows]


def _curves(plot: Curves, width: int) -> list[Line]:
    codes, owners = np.zeros((_HEIGHT, width), int), np.zeros((_HEIGHT, width), int)
    for number, name in enumerate(plot.series):
        rows, columns = _dots(*plot.points(name), 2 * width, 4 * _HEIGHT)
        np.bitwise_or.at(codes, (rows // 4, columns // 2), _DOTS[rows % 4, columns % 2])
        owners[rows // 4, columns // 2] = number
    return [
        joined(Span(chr(0x2800 + code) if code else " ", SERIES_ROLES[owner]) for code, owner in zip(*row, strict=True))
        for row in zip(codes, owners, strict=True)
    ]


def _dots(across: Array, up: Array, width: int, height: int) -> tuple[Array, Array]:
    # The points themselves too, so that a spike between two samples is not lost.
    samples = np.append(np.linspace(across[0], across[-1], width * height), across)
    rows = (1 - np.interp(samples, across, up)) * (height - 1)
    return rows.round().astype(int), (samples * (width - 1)).round().astype(int)


def _ticks(ticks: dict[float, str], width: int) -> str:
    line = ""
    for share, label in sorted(ticks.items()):
        start = max(0, min(round(share * width - len(label) / 2), width - len(label)))
        if not line or start > len(line):
            line = line.ljust(start) + label
    return line
