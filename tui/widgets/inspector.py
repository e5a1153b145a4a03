"""What both sides say about the token under the cursor, and where that token lies in its rollout."""

import math

import numpy as np
from rich.cells import cell_len

from rolltape.traces.rollout import Rollout
from rolltape.tui.model.formatting import MISSING, figure, percent
from rolltape.tui.model.rollout_view import EXCESSES, PROBABILITIES, SHADES, Scene
from rolltape.tui.widgets.canvas import Line, Span, beside, fit, joined, spread
from rolltape.tui.widgets.charts import BLOCKS

_FACTS_WIDTH = 35
Sides = dict[str, Rollout]


def inspect(scene: Scene, token: int, width: int) -> list[Line]:
    """One column, or two where there is room."""
    if not 0 <= token < scene.length:
        return []
    position, token_id = token - scene.origin, int(scene.token_ids[token])
    where = f"token {position}" if position >= 0 else f"prompt token {token}"
    wide = width > 2 * _FACTS_WIDTH
    facts_width = _FACTS_WIDTH if wide else width
    name = fit(scene.vocabulary.label(token_id), facts_width - len(where) - 14).rstrip()
    title = [Span(where + "  ", "heading"), Span(name, "key")]
    facts = [spread(title, [Span(f"id {token_id}", "muted")], facts_width)]
    if position < 0:
        return [*facts, [], [Span("Prompt tokens have no logprobs.", "muted")]]
    sides = {"baseline": scene.baseline} if scene.deltas else {"": scene.baseline}
    if scene.candidate is not None and (scene.fork is None or position <= scene.fork):
        sides["candidate"] = scene.candidate
    sides = {name: rollout for name, rollout in sides.items() if position < len(rollout.token_ids)}
    values, verdict = _values(scene, sides, position, facts_width), _verdict(scene, position)
    if wide:
        return beside(
            [facts + verdict + values, _top(scene, sides, position, width - facts_width - 3)], facts_width + 3
        )
    return [*facts, [], *verdict, *([[]] if verdict else []), *values, [], *_top(scene, sides, position, width)]


def _verdict(scene: Scene, position: int) -> list[Line]:
    if not (deltas := scene.deltas):
        return []
    if position >= len(deltas.delta):
        return [[Span("Not compared: the tokens differ.", "muted")]]
    delta, floor = float(deltas.delta[position]), float(deltas.floor[position])
    direction = "higher" if delta > 0 else "lower"
    judged = Span("within the floor", "good")
    if math.isnan(delta):
        judged = Span("not comparable", "lower")
    elif abs(delta) > floor:
        times = abs(delta) / floor if floor else math.inf
        size = "over" if times >= 1e6 else f"{times:,.{1 if times < 100 else 0}f}×"
        judged = Span(f"{'▲' if delta > 0 else '▼'} {size} the floor", direction)
    ratio = math.inf if delta > 700 else math.exp(delta)
    return [
        [Span("delta  ", "muted"), Span(f"{figure(delta, True):<9}", "heading"), judged],
        [Span("ratio  ", "muted"), Span(f"{figure(ratio):<9}"), Span("noise floor ", "muted"), Span(figure(floor))],
    ]


def _values(scene: Scene, sides: Sides, position: int, width: int) -> list[Line]:
    column = (width - 11) // 2
    said = [_said(scene, rollout, position) for rollout in sides.values()]
    lines = [[Span(" " * 11 + "".join(name.rjust(column) for name in sides), "muted")]] if scene.deltas else []
    for name in said[0]:
        if any(side[name] is not None for side in said):
            cells = [fit(side[name] or MISSING, column - 1).rstrip() for side in said]
            lines.append([Span(f"{name:<11}", "muted"), *[Span(_right(text, column)) for text in cells]])
    return lines


def _right(text: str, width: int) -> str:
    return " " * (width - cell_len(text)) + text


def _said(scene: Scene, rollout: Rollout, position: int) -> dict[str, str | None]:
    known = rollout.unknown is None or not rollout.unknown[position]
    logprob, token_id = float(rollout.logprobs[position]), int(rollout.token_ids[position])
    rank = None if rollout.ranks is None or rollout.ranks[position] < 1 else str(rollout.ranks[position])
    if rank is None and rollout.top_ids is not None:
        listed = rollout.top_ids[position].tolist()
        rank = str(listed.index(token_id) + 1) if token_id in listed else None
    picked = None if rollout.picked_ids is None or rollout.picked_ids[position] < 0 else rollout.picked_ids[position]
    return {
        "sampled": scene.vocabulary.label(token_id) if position == scene.fork else None,
        "logprob": figure(logprob, digits=4) if known else "unknown",
        "probability": percent(math.exp(min(logprob, 1))) if known else None,
        "rank": rank,
        "entropy": None if rollout.entropies is None else figure(float(rollout.entropies[position])),
        "would pick": None if picked is None else scene.vocabulary.label(int(picked)),
    }


def _top(scene: Scene, sides: Sides, position: int, width: int) -> list[Line]:
    if not any(rollout.top_k for rollout in sides.values()):
        return [[Span("No top-k was recorded.", "muted")]]
    column = min((width + 2) // len(sides), 32)
    return beside([_top_of(scene, name, rollout, position, column - 2) for name, rollout in sides.items()], column)


def _top_of(scene: Scene, name: str, rollout: Rollout, position: int, width: int) -> list[Line]:
    lines = [[Span(f"{name} top {rollout.top_k or 'k'}".strip(), "muted")]]
    if rollout.top_ids is None or rollout.top_logprobs is None:
        return [*lines, [Span("not recorded", "muted")]]
    for token_id, logprob in zip(rollout.top_ids[position].tolist(), rollout.top_logprobs[position], strict=True):
        if token_id >= 0:
            mark, role = ("▸", "key") if token_id == rollout.token_ids[position] else (" ", "")
            label = fit(scene.vocabulary.label(token_id), width - 9)
            lines.append([Span(f"{mark}{label}{figure(float(logprob)):>8}", role)])
    return lines


def minimap(scene: Scene, token: int, width: int) -> Line:
    """The whole completion on one line: in each cell its largest delta, or for one trace its least likely token."""
    values = np.nan_to_num(scene.deltas.delta if scene.deltas else scene.baseline.logprobs, posinf=0, neginf=0)
    if not len(values):
        return []
    edges = np.arange(width) * len(values) // width
    highest, lowest = np.maximum.reduceat(values, edges), np.minimum.reduceat(values, edges)
    sizes = np.maximum(highest, -lowest)
    heights = (sizes / max(float(sizes.max()), EXCESSES[-1]) * 6).round().astype(int) + 1
    shaded = np.maximum.reduceat(scene.shades[scene.origin : scene.origin + len(values)], edges) > SHADES.index("")
    roles = np.where(shaded, np.where(highest > -lowest, "higher_bar", "lower_bar"), "rule")
    line = [Span(BLOCKS[height], role) for height, role in zip(heights.tolist(), roles.tolist(), strict=True)]
    if 0 <= (position := token - scene.origin) < len(values):
        line[(2 * position + 1) * width // (2 * len(values))] = Span("┃", "heading")
    return joined(line)


def legend(compared: bool) -> Line:
    if not compared:
        shades = [Span(f" <{share:.1%} ".replace(".0", ""), f"lower{n}") for n, share in enumerate(PROBABILITIES, 1)]
        return [Span("probability ", "muted"), *shades]
    lower = [Span(text, f"lower{level}") for level, text in ((3, " - "), (2, " - "), (1, " - "))]
    higher = [Span(" + ", f"higher{level}") for level in (1, 2, 3)]
    return [Span("candidate lower ", "muted"), *lower, Span(" noise ", "muted"), *higher, Span(" higher", "muted")]
