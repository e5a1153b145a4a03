"""Whether the engines agree, where they first part, and why."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rolltape.analysis.summary import Summary
from rolltape.diagnosis.result import Cause, Diagnosis
from rolltape.traces.errors import RolltapeError
from rolltape.traces.text import counted
from rolltape.tui import digest
from rolltape.tui.census import census
from rolltape.tui.model.plots import Bars, Curves, Plot
from rolltape.tui.model.rollout_view import Scene
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import Job, Lane
from rolltape.tui.panes.pane import Jump, Keys, Pane
from rolltape.tui.widgets.canvas import Line, Page, Span, beside, fit, paragraph, plain, rule
from rolltape.tui.widgets.charts import GAP, grid
from rolltape.tui.widgets.token_text import glimpse

_METRICS_WIDTH = 50


def badge(verdict: str) -> Span:
    words, role = digest.verdict_mark(verdict)
    return Span(f" {words} ", role)


class OverviewPane(Pane):
    TITLE = "Overview"
    KEYS: ClassVar[Keys] = [("enter", "first divergence"), ("c", "a cause's token"), ("j k", "scroll"), ("y", "copy")]
    ALONE: ClassVar[dict[str, str | None]] = {"enter": "first rollout", "c": None}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open_first"),
        Binding("c", "next_cause"),
        Binding("y", "copy"),
    ]

    def __init__(self, session: Session, running: list[Job]) -> None:
        super().__init__(session, running)
        self.diagnosis: Diagnosis | RolltapeError | None = None
        self._summary = session.comparison.summary if session.comparison else None
        self._plots: list[Plot] = digest.plots(self._summary) if self._summary else []
        self._worst: Scene | None = None
        self._visited = -1
        self._diagnoses = Lane(self, running)
        self._page = Page(self._draw, "summary", scrolls=True)

    def compose(self) -> ComposeResult:
        yield self._page

    def on_mount(self) -> None:
        session = self.session
        if not self._summary:
            self.refresh_session(session)
        elif self._summary.verdict != "identical" and (rollout := session.first_rollout()):
            self.read(rollout, self._show_worst, self.lane)

    def refresh_session(self, session: Session) -> None:
        super().refresh_session(session)
        self.lane.start("", lambda job: census(session, job), self._show_plots)

    def _show_plots(self, plots: list[Plot]) -> None:
        self._plots = plots
        self._page.redraw()

    def _show_worst(self, scene: Scene) -> None:
        self._worst = scene
        self._page.redraw()
        self._diagnoses.start("Diagnosing", lambda job: self.session.diagnose(), self._show_why, self._show_why)

    def _show_why(self, diagnosis: Diagnosis | RolltapeError | None) -> None:
        self.diagnosis = diagnosis
        self._page.redraw()

    @property
    def _causes(self) -> list[Cause]:
        return self.diagnosis.causes if isinstance(self.diagnosis, Diagnosis) else []

    def _draw(self, width: int) -> list[Line]:
        width -= 1
        lines, plots = self._head(width), self._plots
        if summary := self._summary:
            left = width - _METRICS_WIDTH - GAP if width >= 122 and self._worst and self._worst.notes else width
            story = self._where(left) + self._why(summary, left) + self._findings(summary, left)
            if left < width:
                bars, plots = ([plot for plot in plots if isinstance(plot, kind)] for kind in (Bars, Curves))
                figures = self._metrics(summary, _METRICS_WIDTH) + grid(bars, _METRICS_WIDTH)
                lines += beside([story, figures], left + GAP)
            else:
                lines += story + self._metrics(summary, width)
        return lines + grid(plots, width)

    def _head(self, width: int) -> list[Line]:
        if self._summary:
            lines = paragraph(
                digest.headline(self._summary), width, "heading", [badge(self._summary.verdict), Span(" ")]
            )
        else:
            trace = self.session.listing.baseline
            size = f"{counted(trace.rollout_count, 'rollout')}, {counted(trace.token_count, 'token')}."
            lines = [[Span(size if trace.rollout_count else "Waiting for the first rollout.", "heading")]]
        lines.append([])
        titles = max(len(trace.engine.title) for trace in self.session.traces.values())
        for side, trace in self.session.traces.items():
            lead = [Span(f"{side:<11}", "muted"), Span(f"{trace.engine.title:<{titles}}  ")]
            lines.append([*lead, Span(fit(digest.engine_facts(trace.engine), max(width - titles - 13, 0)), "muted")])
        for warning in self.session.warnings():
            lines += paragraph(warning, width, "lower", [Span("! ", "lower")])
        return [*lines, []]

    def _where(self, width: int) -> list[Line]:
        if not (scene := self._worst) or not scene.notes:
            return []
        # On a small screen the cause must stay in sight.
        lines = glimpse(scene, width, 10 if self.app.size.height >= 36 else 4)
        excerpt = [[span._replace(action="open_first") for span in line] for line in lines]
        title = [Span("Where", "heading"), Span(f"  the worst rollout, {scene.id}", "muted")]
        return [rule(title, width), *excerpt, []]

    def _why(self, summary: Summary, width: int) -> list[Line]:
        if summary.verdict != "diverged":
            return []
        lines = [rule("Why", width)]
        if not isinstance(self.diagnosis, Diagnosis):
            return [*lines, *paragraph(str(self.diagnosis or "Looking for causes…"), width, "muted"), []]
        for number, cause in enumerate(self._causes):
            facts = Span(f"  {digest.cause_facts(cause)}", "muted")
            lines.append([Span(cause.code, "key", f"cause({number})"), facts])
            lines += paragraph(cause.evidence, width, lead=[Span("  ")])
            lines += [*paragraph(cause.fix, width, "good", [Span("  Fix: ", "heading")]), []]
        return [*lines, *paragraph(digest.ADVICE, width, "muted"), []]

    def _findings(self, summary: Summary, width: int) -> list[Line]:
        lines = [
            line for text in digest.findings(summary) for line in paragraph(text, width, lead=[Span("• ", "muted")])
        ]
        return [rule("Findings", width), *lines, []] if lines else []

    def _metrics(self, summary: Summary, width: int) -> list[Line]:
        rows = [
            [Span(f"{title:<21}", "muted"), Span(f"{value:>8}", "heading"), Span(f"  {interval}", "muted")]
            for title, value, interval in digest.metrics(summary)
        ]
        across = min(max((width + GAP) // (_METRICS_WIDTH + GAP), 1), 2)
        each = max(-(-len(rows) // across), 1)
        columns = beside([rows[start : start + each] for start in range(0, len(rows), each)], (width + GAP) // across)
        return [rule([Span("Metrics", "heading"), Span("  with 95% intervals", "muted")], width), *columns, []]

    def action_open_first(self) -> None:
        if rollout := self.session.first_rollout():
            self.post_message(Jump(rollout))

    def action_next_cause(self) -> None:
        self.action_cause((self._visited + 1) % max(len(self._causes), 1))

    def action_cause(self, number: int) -> None:
        self._visited = number
        for cause in self._causes[number : number + 1]:
            if cause.rollout:
                self.post_message(Jump(cause.rollout, cause.position))

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(plain(self._draw(100)))
