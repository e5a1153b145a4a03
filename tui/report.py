"""One self-contained HTML file about a comparison. It has no scripts and loads nothing."""

from importlib.resources import files
from string import Template

import pyarrow.compute as pc

from rolltape.analysis.compare import Comparison
from rolltape.analysis.summary import Summary
from rolltape.diagnosis.result import Diagnosis
from rolltape.tui import digest
from rolltape.tui.html import Html, excerpt, figure_of, spans, stylesheet, table, tag
from rolltape.tui.model.queries import SETTINGS, fetch
from rolltape.tui.model.rollout_view import Scene
from rolltape.tui.model.session import Session
from rolltape.tui.widgets.inspector import legend


def render_report(session: Session, rollouts: int) -> str:
    """Quotes the text of the `rollouts` worst."""
    comparison = session.comparison
    assert comparison
    summary = comparison.summary
    body = [
        *_head(session, summary, quotes_text(session, rollouts)),
        *_section("Causes", _causes(session.diagnose())),
        *_section("Findings", [tag("p", text) for text in digest.findings(summary)]),
        *_section("Metrics", [tag("div", *map(_metric, digest.metrics(summary)), class_="metrics")]),
        tag("div", *map(figure_of, digest.plots(summary)), class_="plots"),
        *_section("Worst rollouts", _worst(session, comparison, rollouts)),
        *_section("Settings that differ", _settings(session)),
    ]
    template = Template(files("rolltape.tui").joinpath("report.html").read_text(encoding="utf-8"))
    return template.substitute(verdict=summary.verdict, palette=stylesheet(), body="\n".join(body))


def quotes_text(session: Session, rollouts: int) -> bool:
    return bool(rollouts and session.comparison and session.comparison.verdict != "identical")


def _section(title: str, content: list[Html]) -> list[Html]:
    return [tag("h2", title), *content] if content else []


def _head(session: Session, summary: Summary, with_text: bool) -> list[Html]:
    words, role = digest.verdict_mark(summary.verdict)
    sides = [[side, trace.engine.title, digest.engine_facts(trace.engine)] for side, trace in session.traces.items()]
    return [
        tag("h1", tag("span", words, class_=f"badge {role}"), " ", digest.headline(summary)),
        table(sides, class_="engines"),
        *[tag("p", warning, class_="lower") for warning in session.warnings(with_text)],
    ]


def _causes(diagnosis: Diagnosis | None) -> list[Html]:
    if diagnosis is None:
        return []
    cards = []
    for cause in diagnosis.causes:
        title = tag("h3", tag("code", cause.code, class_="key"), tag("small", digest.cause_facts(cause)))
        fix = tag("p", tag("b", "Fix: "), tag("span", cause.fix, class_="good"))
        where = f"Seen in rollout {cause.rollout}" + ("." if cause.position is None else f", token {cause.position}.")
        cards.append(tag("article", title, tag("p", cause.evidence), fix, tag("small", where) if cause.rollout else ""))
    return [*cards, tag("p", digest.ADVICE, class_="muted")]


def _metric(metric: digest.Metric) -> Html:
    interval = tag("small", metric.interval, title="95% interval")
    return tag("div", tag("small", metric.title), tag("b", metric.value), interval)


def _worst(session: Session, comparison: Comparison, most: int) -> list[Html]:
    if not quotes_text(session, most):
        return []
    rows = pc.array_sort_indices(comparison.rollouts["severity"], order="descending")[:most]
    scenes = [session.scene(rollout) for rollout in comparison.rollouts["id"].take(rows).to_pylist()]
    key = tag("p", *spans(legend(True)), tag("small", "Point at a token for its logprobs."), class_="legend")
    return [key, *[_rollout(scene, unfolded=number < 3) for number, scene in enumerate(scenes)]]


def _rollout(scene: Scene, unfolded: bool) -> Html:
    words, role = scene.status()
    title = tag("summary", tag("b", scene.id), tag("span", words, class_=role), tag("small", scene.summary()))
    return tag("details", title, *excerpt(scene), **({"open": ""} if unfolded else {}))


def _settings(session: Session) -> list[Html]:
    settings = fetch(session, SETTINGS).filter(pc.field("suspect")).to_pylist()
    rows = [[row["name"], row["baseline"] or "–", row["candidate"] or "–"] for row in settings]
    title = tag("summary", f"{len(rows):,} different", tag("small", "A difference is a suspect, never a proof."))
    return [tag("details", title, table(rows, ["setting", "baseline", "candidate"], class_="settings"))] if rows else []
