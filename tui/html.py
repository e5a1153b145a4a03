"""The report's parts as HTML. Only `tag` makes markup, and it escapes all else."""

from html import escape

from rich.style import Style

from rolltape.traces.text import counted, printable_lines
from rolltape.tui.model.formatting import figure
from rolltape.tui.model.plots import SERIES_ROLES, Bars, Curves, Plot
from rolltape.tui.model.rollout_view import Scene
from rolltape.tui.widgets.canvas import Line
from rolltape.tui.widgets.inspector import inspect
from rolltape.tui.widgets.palette import COLOURS, Colours, roles

# Tokens quoted on each side of the first divergence.
_CONTEXT = 200
_WIDTH, _HEIGHT, _LEFT, _TOP = 370, 120, 52, 8


class Html(str):
    """Markup that is safe to embed."""


def tag(name: str, /, *children: str, **attributes: object) -> Html:
    listed = "".join(f' {key.rstrip("_")}="{_escaped(str(value))}"' for key, value in attributes.items())
    content = "".join(child if isinstance(child, Html) else _escaped(child) for child in children)
    return Html(f"<{name}{listed}>{content}</{name}>")


def _escaped(text: str) -> str:
    return escape(printable_lines(text))


def table(rows: list[list[str]], header: list[str] | None = None, **attributes: object) -> Html:
    head = tag("tr", *[tag("th", title) for title in header]) if header else ""
    return tag("table", head, *[tag("tr", *[tag("td", text) for text in row]) for row in rows], **attributes)


def spans(line: Line) -> list[Html]:
    return [tag("span", span.text, class_=span.role) for span in line]


def stylesheet() -> str:
    """The browser's palette, as classes."""
    return f"{_rules(COLOURS['light'])}\n@media (prefers-color-scheme: dark) {{\n{_rules(COLOURS['dark'])}\n}}"


def _rules(colours: Colours) -> str:
    variables = "".join(f"--{name}: {colour}; " for name, colour in vars(colours).items())
    classes = [f".{role} {{ {Style.parse(style).get_html_style()} }}" for role, style in roles(colours).items()]
    return "\n".join([f":root {{ {variables}}}", *classes])


def excerpt(scene: Scene) -> list[Html]:
    """The text around the first divergence, with the inspector's view of that token."""
    shown = scene.around(_CONTEXT)
    parts = [tag("small", f"… {counted(shown.start, 'earlier token')}")] if shown.start else []
    for section in scene.sections(shown):
        parts += [tag("h4", section.title), _text(scene, section.first, section.last)]
    if shown.stop < scene.length and scene.fork is None:
        parts.append(tag("small", f"… {counted(scene.length - shown.stop, 'more token')}"))
    if scene.branch and scene.fork is not None:
        fork, branch = scene.origin + scene.fork, scene.branch
        end = branch.starts[min(_CONTEXT, len(branch.starts) - 1)]
        ours = _text(scene, fork, min(scene.length, fork + _CONTEXT))
        theirs = tag("pre", _broken(branch.text[:end]))
        sides = [
            tag("div", tag("h4", f"{side} from the fork"), text)
            for side, text in (("baseline", ours), ("candidate", theirs))
        ]
        parts.append(tag("div", *sides, class_="fork"))
    inspector = [part for line in inspect(scene, scene.opening, 44) for part in (*spans(line), "\n")]
    return [tag("div", tag("div", *parts), tag("pre", *inspector, class_="inspector"), class_="rollout")]


def _broken(text: str) -> str:
    return text.replace("↵", "↵\n")


def _text(scene: Scene, first: int, last: int) -> Html:
    starts = scene.passage.starts
    pieces = [
        tag("span", _broken(text), class_=scene.shade(tokens), title=_tooltip(scene, tokens[-1]))
        for text, tokens in scene.passage.runs(starts[first], starts[last])
    ]
    return tag("pre", *pieces)


def _tooltip(scene: Scene, token: int) -> str:
    position = token - scene.origin
    if not (scene.deltas and scene.candidate and 0 <= position < len(scene.deltas.delta)):
        return f"id {scene.token_ids[token]}"
    values = {
        "baseline": scene.baseline.logprobs,
        "candidate": scene.candidate.logprobs,
        "delta": scene.deltas.delta,
        "noise floor": scene.deltas.floor,
    }
    return f"token {position}: " + ", ".join(f"{name} {figure(float(each[position]))}" for name, each in values.items())


def figure_of(plot: Plot) -> Html:
    title: list[str] = [plot.title]
    if isinstance(plot, Bars):
        marks, labels = _bars(plot), ("", plot.top)
    else:
        marks, labels = _curves(plot), (figure(plot.bounds[0]), figure(plot.bounds[1]))
        named = zip(plot.series, SERIES_ROLES, strict=False) if len(plot.series) > 1 else []
        title += [tag("small", f"● {name}", class_=role) for name, role in named]
    bottom = _TOP + _HEIGHT
    marks.append(tag("path", d=f"M{_LEFT} {_TOP}V{bottom}h{_WIDTH}", class_="axis"))
    marks += [
        tag("text", label, x=_LEFT - 6, y=y + 4, class_="y") for label, y in zip(labels, (bottom, _TOP), strict=True)
    ]
    marks += [tag("text", label, x=round(_LEFT + share * _WIDTH), y=bottom + 16) for share, label in plot.ticks.items()]
    drawing = tag(
        "svg", *marks, viewBox=f"0 0 {_LEFT + _WIDTH + 24} {bottom + 22}", role="img", **{"aria-label": plot.title}
    )
    return tag("figure", tag("figcaption", *title), drawing)


def _bars(plot: Bars) -> list[Html]:
    step, heights = _WIDTH / len(plot.heights), plot.heights / (plot.heights.max() or 1) * _HEIGHT
    return [
        tag(
            "path",
            tag("title", detail),
            class_=f"bar {role}_bar",
            d=f"M{_LEFT + step * n:.1f} {_TOP + _HEIGHT}v{-height:.1f}h{step * 0.88:.1f}v{height:.1f}z",
        )
        for n, (height, role, detail) in enumerate(zip(heights, plot.roles, plot.details, strict=True))
    ]


def _curves(plot: Curves) -> list[Html]:
    lines = []
    for name, role in zip(plot.series, SERIES_ROLES, strict=False):
        across, up = plot.points(name)
        points = [f"{x:.1f},{y:.1f}" for x, y in zip(_LEFT + across * _WIDTH, _TOP + (1 - up) * _HEIGHT, strict=True)]
        lines.append(tag("polyline", points=" ".join(points), class_=role))
    return lines
