"""Plots drawn with block and braille characters."""

from itertools import groupby
from math import ceil

import numpy as np

from rolltape.traces.columns import Array
from rolltape.tui.model.plots import Bars, Curve, Curves, Plot
from rolltape.tui.widgets.canvas import Line, beside, ruled, spread

BLOCKS = " ▁▂▃▄▅▆▇█"
GAP = 4
_HEIGHT = 6
_LABEL_WIDTH = 7
_NARROWEST = 36
_EMPTY_BRAILLE = 0x2800
# The bit of each dot in a braille character, by row and column.
_DOTS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])


def draw_plots(plots: list[Plot], width: int) -> list[Line]:
    """The bar charts in one row and the curves in another, folded where they do not fit."""
    most_across = max((width + GAP) // (_NARROWEST + GAP), 1)
    lines = []

    for _, same_kind in groupby(plots, type):
        group = list(same_kind)
        across = ceil(len(group) / ceil(len(group) / most_across))
        each_width = (width + GAP) // across
        charts = [_chart(plot, each_width - GAP) for plot in group]

        for start in range(0, len(charts), across):
            lines += [*beside(charts[start : start + across], each_width), Line()]
    return lines


def _chart(plot: Plot, width: int) -> list[Line]:
    title = ruled(Line((plot.title, "heading")), width)
    if isinstance(plot, Curves) and len(plot.series) > 1:
        legend = Line(*[(f" ● {curve.name}", curve.role) for curve in plot.series])
        title = spread(Line((plot.title, "heading")), legend, width)

    inner = max(width - _LABEL_WIDTH - 1, 4)
    body = _bars(plot, inner) if isinstance(plot, Bars) else _curves(plot, inner)
    labels = [plot.top, *[""] * (_HEIGHT - 2), plot.bottom]
    margin = " " * _LABEL_WIDTH

    lines = [title]
    for label, row in zip(labels, body, strict=True):
        lines.append(Line((label.rjust(_LABEL_WIDTH), "muted"), ("│", "rule"), row))
    lines.append(Line((f"{margin}└{'─' * inner}", "rule")))
    lines.append(Line((f"{margin} {_ticks(plot.ticks, inner)}", "muted")))
    return lines


def _bars(plot: Bars, width: int) -> list[Line]:
    first_bars = np.arange(width) * len(plot.heights) // width
    roles = [f"{plot.roles[bar]}_bar" for bar in first_bars]
    heights = np.maximum.reduceat(plot.heights, first_bars)
    eighths = np.ceil(heights / (heights.max() or 1) * (8 * _HEIGHT - 4)).astype(int)

    lines = []
    for row in reversed(range(_HEIGHT)):
        blocks = [BLOCKS[level] for level in np.clip(eighths - 8 * row, 0, 8)]
        lines.append(Line.merged(zip(blocks, roles, strict=True)))
    return lines


def _curves(plot: Curves, width: int) -> list[Line]:
    codes = np.full((_HEIGHT, width), _EMPTY_BRAILLE)
    roles = np.full((_HEIGHT, width), plot.series[0].role, object)

    for curve in plot.series:
        rows, columns = _dots(curve, 2 * width, 4 * _HEIGHT)
        cells = rows // 4, columns // 2
        np.bitwise_or.at(codes, cells, _DOTS[rows % 4, columns % 2])
        roles[cells] = curve.role

    codes[codes == _EMPTY_BRAILLE] = ord(" ")
    return [Line.merged(zip(map(chr, codes[row]), roles[row], strict=True)) for row in range(_HEIGHT)]


def _dots(curve: Curve, width: int, height: int) -> tuple[Array, Array]:
    """The row and the column of each."""
    # The points themselves too, so that a spike between two samples is not lost.
    samples = np.append(np.linspace(curve.across[0], curve.across[-1], width * height), curve.across)
    rows = (1 - np.interp(samples, curve.across, curve.up)) * (height - 1)
    columns = samples * (width - 1)
    return rows.round().astype(int), columns.round().astype(int)


def _ticks(ticks: dict[float, str], width: int) -> str:
    line = ""
    for share, label in sorted(ticks.items()):
        centred = round(share * width - len(label) / 2)
        start = max(0, min(centred, width - len(label)))
        if not line or start > len(line):
            line = line.ljust(start) + label
    return line
