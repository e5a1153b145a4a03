"""What both sides say about the token under the cursor, and where that token lies in its rollout."""

import math

import numpy as np
from rich.cells import cell_len

from rolltape.traces.rollout import Rollout
from rolltape.tui.model.formatting import MISSING, Phrase, number, percent
from rolltape.tui.model.rollout_view import EXCESSES, PLAIN, PROBABILITIES, RolloutView
from rolltape.tui.widgets.canvas import Line, beside, fit, spread
from rolltape.tui.widgets.charts import BLOCKS

_FACTS_WIDTH = 35
_LABEL_WIDTH = 11


def inspect_token(view: RolloutView, token: int, width: int) -> list[Line]:
    """One column, or two where there is room."""
    if not 0 <= token < view.length:
        return []

    two_columns = width > 2 * _FACTS_WIDTH
    facts_width = _FACTS_WIDTH if two_columns else width
    title = _title(view, token, facts_width)

    position = token - view.origin
    if position < 0:
        return [title, Line(), Line(("Prompt tokens have no logprobs.", "muted"))]

    sides = {"baseline" if view.pair else "": view.baseline}
    if view.candidate and position < len(view.candidate.token_ids) and (view.fork is None or position <= view.fork):
        sides["candidate"] = view.candidate

    delta = _delta(view, position)
    values = _values(view, sides, position, facts_width)
    if two_columns:
        top_k = _top_k(view, sides, position, width - facts_width - 3)
        return beside([[title, *delta, *values], top_k], facts_width + 3)

    lines = [title]
    for block in filter(None, [delta, values, _top_k(view, sides, position, width)]):
        lines += [Line(), *block]
    return lines


def _title(view: RolloutView, token: int, width: int) -> Line:
    token_id = int(view.token_ids[token])
    where = f"token {token - view.origin}" if token >= view.origin else f"prompt token {token}"
    label = fit(view.vocabulary.label(token_id), width - len(where) - 14).rstrip()

    return spread(Line((f"{where}  ", "heading"), (label, "key")), Line((f"id {token_id}", "muted")), width)


def _delta(view: RolloutView, position: int) -> list[Line]:
    if not view.pair:
        return []
    if position >= len(view.pair.delta):
        return [Line(("Not compared: the tokens differ.", "muted"))]

    delta = float(view.pair.delta[position])
    floor = float(view.pair.floor[position])
    ratio = math.inf if delta > 700 else math.exp(delta)
    return [
        Line(("delta  ", "muted"), (f"{number(delta, signed=True):<9}", "heading"), _against_floor(delta, floor)),
        Line(("ratio  ", "muted"), f"{number(ratio):<9}", ("noise floor ", "muted"), number(floor)),
    ]


def _against_floor(delta: float, floor: float) -> Phrase:
    if math.isnan(delta):
        return Phrase("not comparable", "lower")
    if not abs(delta) > floor:
        return Phrase("within the floor", "good")

    times = abs(delta) / floor if floor else math.inf
    size = "over" if times >= 1e6 else f"{times:,.{1 if times < 100 else 0}f}×"
    arrow, role = ("▲", "higher") if delta > 0 else ("▼", "lower")
    return Phrase(f"{arrow} {size} the floor", role)


def _values(view: RolloutView, sides: dict[str, Rollout], position: int, width: int) -> list[Line]:
    """A table with a column for each side, and a row for each value that either has."""
    column_width = (width - _LABEL_WIDTH) // 2
    columns = [_values_of(view, rollout, position) for rollout in sides.values()]

    def row(label: str, cells: list[str], role: str = "") -> Line:
        cut = [fit(cell, column_width - 1).rstrip() for cell in cells]
        aligned = "".join(" " * (column_width - cell_len(cell)) + cell for cell in cut)
        return Line((label.ljust(_LABEL_WIDTH), "muted"), (aligned, role))

    lines = [row("", list(sides), "muted")] if view.pair else []
    for label in ("sampled", "logprob", "probability", "rank", "entropy", "would pick"):
        if any(label in column for column in columns):
            lines.append(row(label, [column.get(label) or MISSING for column in columns]))
    return lines


def _values_of(view: RolloutView, rollout: Rollout, position: int) -> dict[str, str]:
    token_id = int(rollout.token_ids[position])
    values = {"logprob": "unknown"}

    if position == view.fork:
        values["sampled"] = view.vocabulary.label(token_id)

    if rollout.unknown is None or not rollout.unknown[position]:
        logprob = float(rollout.logprobs[position])
        values["logprob"] = number(logprob, digits=4)
        values["probability"] = percent(math.exp(min(logprob, 1)))

    if rollout.ranks is not None and rollout.ranks[position] >= 1:
        values["rank"] = str(rollout.ranks[position])
    elif rollout.top_ids is not None and token_id in (top_ids := rollout.top_ids[position].tolist()):
        values["rank"] = str(top_ids.index(token_id) + 1)

    if rollout.entropies is not None:
        values["entropy"] = number(float(rollout.entropies[position]))
    if rollout.picked_ids is not None and rollout.picked_ids[position] >= 0:
        values["would pick"] = view.vocabulary.label(int(rollout.picked_ids[position]))
    return values


def _top_k(view: RolloutView, sides: dict[str, Rollout], position: int, width: int) -> list[Line]:
    if not any(rollout.top_k for rollout in sides.values()):
        return [Line(("No top-k was recorded.", "muted"))]

    column_width = min((width + 2) // len(sides), 32)
    columns = [_top_k_of(view, side, rollout, position, column_width - 2) for side, rollout in sides.items()]
    return beside(columns, column_width)


def _top_k_of(view: RolloutView, side: str, rollout: Rollout, position: int, width: int) -> list[Line]:
    lines = [Line((f"{side} top {rollout.top_k or 'k'}".strip(), "muted"))]
    if rollout.top_ids is None or rollout.top_logprobs is None:
        return [*lines, Line(("not recorded", "muted"))]

    for token_id, logprob in zip(rollout.top_ids[position].tolist(), rollout.top_logprobs[position], strict=True):
        if token_id >= 0:
            mark, role = ("▸", "key") if token_id == rollout.token_ids[position] else (" ", "")
            label = fit(view.vocabulary.label(token_id), width - 9)
            lines.append(Line((f"{mark}{label}{number(float(logprob)):>8}", role)))
    return lines


def minimap(view: RolloutView, token: int, width: int) -> Line:
    """The whole completion on one line: in each cell its largest delta, or for one trace its least likely token."""
    values = np.nan_to_num(view.pair.delta if view.pair else view.baseline.logprobs, posinf=0, neginf=0)
    if not len(values):
        return Line()

    cell_starts = np.arange(width) * len(values) // width
    highest = np.maximum.reduceat(values, cell_starts)
    lowest = np.minimum.reduceat(values, cell_starts)
    sizes = np.maximum(highest, -lowest)
    heights = (sizes / max(float(sizes.max()), EXCESSES[-1]) * 6).round().astype(int) + 1

    shades = view.shades[view.origin : view.origin + len(values)]
    is_shaded = np.maximum.reduceat(shades, cell_starts) > PLAIN
    roles = np.where(is_shaded, np.where(highest > -lowest, "higher_bar", "lower_bar"), "rule")

    cells = [(BLOCKS[height], role) for height, role in zip(heights.tolist(), roles.tolist(), strict=True)]
    if 0 <= (position := token - view.origin) < len(values):
        cells[(2 * position + 1) * width // (2 * len(values))] = ("┃", "heading")
    return Line.merged(cells)


def legend(compared: bool) -> Line:
    if not compared:
        shades = [(f" <{100 * share:g}% ", f"lower{level}") for level, share in enumerate(PROBABILITIES, 1)]
        return Line(("probability ", "muted"), *shades)

    lower = [(" - ", f"lower{level}") for level in (3, 2, 1)]
    higher = [(" + ", f"higher{level}") for level in (1, 2, 3)]
    return Line(("candidate lower ", "muted"), *lower, (" noise ", "muted"), *higher, (" higher", "muted"))
