"""One self-contained HTML file about a comparison. It has no scripts and loads nothing."""

from collections.abc import Iterator
from html import escape
from importlib.resources import files
from string import Template

import pyarrow.compute as pc
from rich.style import Style

from rolltape.analysis.summary import Summary
from rolltape.analysis.wording import describe_noise
from rolltape.traces.text import counted, printable, printable_lines
from rolltape.tui.model import overview
from rolltape.tui.model.formatting import MISSING, number
from rolltape.tui.model.plots import Bars, Curves, Plot, comparison_plots
from rolltape.tui.model.rollout_view import RolloutView
from rolltape.tui.model.session import Session
from rolltape.tui.widgets.canvas import Line
from rolltape.tui.widgets.inspector import inspect_token, legend
from rolltape.tui.widgets.palette import COLOURS, Colours, roles

# Tokens quoted on each side of the first divergence.
_CONTEXT = 200
_UNFOLDED_ROLLOUTS = 3
_INSPECTOR_WIDTH = 44
# The area of a plot inside its drawing.
_WIDTH, _HEIGHT, _LEFT, _TOP = 370, 120, 52, 8
_BOTTOM = _TOP + _HEIGHT


def render_report(session: Session, rollouts: int) -> str:
    """Quotes the text of the `rollouts` worst."""
    summary = session.summary
    assert summary
    with_text = quotes_text(session, rollouts)

    causes = _section("Causes", *_causes(session))
    findings = _section("Findings", *map(_finding, overview.finding_rows(summary)))

    body = [
        *_head(session, summary, with_text),
        *(findings + causes if overview.findings_come_first(summary) else causes + findings),
        *_section("Metrics", *_metrics(summary)),
        _tag("div", *map(_plot, comparison_plots(summary)), class_="plots"),
        *_section("Worst rollouts", *(_worst_rollouts(session, rollouts) if with_text else [])),
        *_section("Settings that differ", *_settings(session)),
    ]

    palette = f"{_css(COLOURS['light'])}\n@media (prefers-color-scheme: dark) {{\n{_css(COLOURS['dark'])}\n}}"
    template = Template(files("rolltape.tui").joinpath("report.html").read_text(encoding="utf-8"))
    return template.substitute(verdict=summary.verdict, palette=palette, body="\n".join(body))


def quotes_text(session: Session, rollouts: int) -> bool:
    return bool(rollouts and session.comparison and session.comparison.verdict != "identical")


# Markup. Only `_tag` makes any, and it escapes all else.


class Html(str):
    """Markup that is safe to embed."""


def _tag(name: str, /, *children: str, **attributes: object) -> Html:
    listed = "".join(f' {key.rstrip("_")}="{_escaped(str(value))}"' for key, value in attributes.items())
    content = "".join(child if isinstance(child, Html) else _escaped(child) for child in children)
    return Html(f"<{name}{listed}>{content}</{name}>")


def _escaped(text: str) -> str:
    return escape(printable_lines(text))


def _row(cells: list[str], kind: str = "td") -> Html:
    return _tag("tr", *[_tag(kind, cell) for cell in cells])


def _spans(line: Line) -> list[Html]:
    """What was drawn for the terminal, with its roles as classes."""
    return [_tag("span", printable(text), class_=role) for text, role, _ in line.pieces]


def _css(colours: Colours) -> str:
    variables = "".join(f"--{name}: {colour}; " for name, colour in vars(colours).items())
    classes = [f".{role} {{ {Style.parse(style).get_html_style()} }}" for role, style in roles(colours).items()]
    return "\n".join([f":root {{ {variables}}}", *classes])


# The sections.


def _section(title: str, *content: Html) -> list[Html]:
    return [_tag("h2", title), *content] if content else []


def _head(session: Session, summary: Summary, with_text: bool) -> Iterator[Html]:
    badge = overview.badge(summary.verdict)
    yield _tag("h1", _tag("span", badge.text.strip(), class_=f"badge {badge.role}"), " ", overview.headline(summary))

    rows = [[side, trace.engine.title, overview.engine_facts(trace.engine)] for side, trace in session.traces.items()]
    noise = _tag("tr", _tag("td", "noise"), _tag("td", describe_noise(summary.noise), colspan=2, class_="muted"))
    yield _tag("table", *map(_row, rows), noise, class_="engines")

    for warning in session.warnings(with_text):
        yield _tag("p", warning, class_="lower")


def _causes(session: Session) -> Iterator[Html]:
    if not (diagnosis := session.diagnose()):
        return

    for cause in diagnosis.causes:
        parts = [
            _tag("h3", _tag("code", cause.code, class_="key"), _tag("small", overview.cause_facts(cause))),
            _tag("p", cause.evidence),
            _tag("p", _tag("b", "Fix: "), _tag("span", cause.fix, class_="good")),
        ]
        if cause.rollout:
            token = "" if cause.position is None else f", token {cause.position}"
            parts.append(_tag("small", f"Seen in rollout {cause.rollout}{token}."))
        yield _tag("article", *parts)

    yield _tag("p", overview.ABOUT_CAUSES, class_="muted")


def _finding(row: overview.FindingRow) -> Html:
    code = [_tag("code", row.finding.code, class_="key"), ": "] if row.finding else []
    return _tag("p", _tag("span", row.mark.text, class_=row.mark.role), " ", *code, row.text)


def _metrics(summary: Summary) -> list[Html]:
    cards = [
        _tag("div", _tag("small", row.title), _tag("b", row.value), _tag("small", row.interval, title="95% interval"))
        for row in overview.metric_rows(summary)
    ]
    return [_tag("div", *cards, class_="metrics")] if cards else []


def _settings(session: Session) -> Iterator[Html]:
    if not (settings := session.settings().filter(pc.field("suspect")).to_pylist()):
        return

    rows = [_row(["setting", "baseline", "candidate"], "th")]
    rows += [_row([each["name"], each["baseline"] or MISSING, each["candidate"] or MISSING]) for each in settings]

    title = _tag("summary", f"{len(settings):,} different", _tag("small", overview.ABOUT_SETTINGS))
    yield _tag("details", title, _tag("table", *rows, class_="settings"))


def _worst_rollouts(session: Session, most: int) -> Iterator[Html]:
    hint = _tag("small", "Point at a token for its logprobs.")
    yield _tag("p", *_spans(legend(compared=True)), hint, class_="legend")

    rollouts = session.listing.rollouts
    rows = pc.array_sort_indices(rollouts["severity"], order="descending")[:most]
    # Where no token diverges, the first is a finding's example and need not be severe.
    ids = dict.fromkeys(filter(None, [session.first_rollout(), *rollouts["id"].take(rows).to_pylist()]))

    for rank, rollout in enumerate(list(ids)[:most]):
        view = session.view(rollout)
        status = view.status()
        title = _tag(
            "summary", _tag("b", view.id), _tag("span", status.text, class_=status.role), _tag("small", view.facts())
        )

        lines = inspect_token(view, view.opening, _INSPECTOR_WIDTH)
        inspector = [part for line in lines for part in (*_spans(line), "\n")]
        columns = [_tag("div", *_excerpt(view)), _tag("pre", *inspector, class_="inspector")]

        unfolded = {"open": ""} if rank < _UNFOLDED_ROLLOUTS else {}
        yield _tag("details", title, _tag("div", *columns, class_="rollout"), **unfolded)


# A rollout's text.


def _excerpt(view: RolloutView) -> Iterator[Html]:
    """The text around the first divergence."""
    shown = view.around_opening(_CONTEXT)
    if shown.start:
        yield _tag("small", f"… {counted(shown.start, 'earlier token')}")

    for section in view.sections(shown):
        yield _tag("h4", section.title)
        yield _tokens(view, section.tokens)

    if view.branch and view.fork is not None:
        fork = view.origin + view.fork
        ours = _tokens(view, range(fork, min(view.length, fork + _CONTEXT)))
        end = view.branch.starts[: _CONTEXT + 1][-1]
        theirs = _tag("pre", _with_line_breaks(view.branch.text[:end]))

        left = _tag("div", _tag("h4", "baseline from the fork"), ours)
        right = _tag("div", _tag("h4", "candidate from the fork"), theirs)
        yield _tag("div", left, right, class_="fork")
    elif shown.stop < view.length:
        yield _tag("small", f"… {counted(view.length - shown.stop, 'more token')}")


def _tokens(view: RolloutView, tokens: range) -> Html:
    starts = view.decoded.starts
    spans = [
        _tag("span", _with_line_breaks(text), class_=view.shade(shown), title=_tooltip(view, shown[-1]))
        for text, shown in view.decoded.pieces(range(starts[tokens.start], starts[tokens.stop]))
    ]
    return _tag("pre", *spans)


def _with_line_breaks(text: str) -> str:
    return text.replace("↵", "↵\n")


def _tooltip(view: RolloutView, token: int) -> str:
    position = token - view.origin
    if not (view.pair and view.candidate and 0 <= position < len(view.pair.delta)):
        return f"id {view.token_ids[token]}"

    columns = {
        "baseline": view.baseline.logprobs,
        "candidate": view.candidate.logprobs,
        "delta": view.pair.delta,
        "noise floor": view.pair.floor,
    }
    values = [f"{name} {number(float(column[position]))}" for name, column in columns.items()]
    return f"token {position}: {', '.join(values)}"


# Plots, as SVG.


def _plot(plot: Plot) -> Html:
    caption = [plot.title]
    if isinstance(plot, Curves) and len(plot.series) > 1:
        caption += [_tag("small", f"● {curve.name}", class_=curve.role) for curve in plot.series]

    marks = list(_bars(plot) if isinstance(plot, Bars) else _curves(plot))
    marks.append(_tag("path", d=f"M{_LEFT} {_TOP}V{_BOTTOM}h{_WIDTH}", class_="axis"))
    for label, y in [(plot.bottom, _BOTTOM), (plot.top, _TOP)]:
        marks.append(_tag("text", label, x=_LEFT - 6, y=y + 4, class_="y"))
    for share, label in plot.ticks.items():
        marks.append(_tag("text", label, x=round(_LEFT + share * _WIDTH), y=_BOTTOM + 16))

    box = f"0 0 {_LEFT + _WIDTH + 24} {_BOTTOM + 22}"
    drawing = _tag("svg", *marks, viewBox=box, role="img", **{"aria-label": plot.title})
    return _tag("figure", _tag("figcaption", *caption), drawing)


def _bars(plot: Bars) -> Iterator[Html]:
    step = _WIDTH / len(plot.heights)
    heights = plot.heights / (plot.heights.max() or 1) * _HEIGHT

    for index, (height, role, detail) in enumerate(zip(heights, plot.roles, plot.details, strict=True)):
        outline = f"M{_LEFT + step * index:.1f} {_BOTTOM}v{-height:.1f}h{step * 0.88:.1f}v{height:.1f}z"
        yield _tag("path", _tag("title", detail), class_=f"bar {role}_bar", d=outline)


def _curves(plot: Curves) -> Iterator[Html]:
    for curve in plot.series:
        points = zip(_LEFT + curve.across * _WIDTH, _BOTTOM - curve.up * _HEIGHT, strict=True)
        yield _tag("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in points), class_=curve.role)
