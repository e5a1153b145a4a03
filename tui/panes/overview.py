"""Whether the engines agree, where they first diverge, and why."""

from collections.abc import Iterator
from math import ceil
from typing import ClassVar

from rich.console import Group, RenderableType
from rich.constrain import Constrain
from rich.table import Column, Table
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from rolltape.analysis.summary import Finding, Summary
from rolltape.analysis.wording import describe_noise
from rolltape.diagnosis.result import Cause, Diagnosis
from rolltape.traces.errors import RolltapeError
from rolltape.traces.text import counted
from rolltape.tui.model import overview
from rolltape.tui.model.plots import Bars, Curves, Plot, comparison_plots, trace_plots
from rolltape.tui.model.rollout_view import RolloutView
from rolltape.tui.model.session import Session
from rolltape.tui.model.tasks import TaskSlot
from rolltape.tui.panes.pane import Jump, Keys, Pane
from rolltape.tui.widgets.canvas import Canvas, Line, beside, fit, hanging, paragraph, ruled
from rolltape.tui.widgets.charts import GAP, draw_plots
from rolltape.tui.widgets.token_text import excerpt

_SIDE_WIDTH = 11
_METRICS_WIDTH = 50
# From this width on, the metrics stand beside the causes.
_TWO_COLUMNS = 122
_COPIED_WIDTH = 100

Parts = Iterator[RenderableType]


class OverviewPane(Pane):
    TITLE = "Overview"
    KEYS: ClassVar[Keys] = {"j k": "scroll", "y": "copy"}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open_first"),
        Binding("c", "next_example"),
        Binding("y", "copy"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.diagnosis: Diagnosis | RolltapeError | None = None

        self._summary = session.summary
        self._plots = comparison_plots(self._summary) if self._summary else []
        self._worst: RolloutView | None = None
        self._last_example = -1
        self._diagnosing = TaskSlot(self)
        self._canvas = Canvas(self._draw, "summary", scrolls=True)

    def compose(self) -> ComposeResult:
        yield self._canvas

    def keys(self) -> Keys:
        summary = self._summary
        keys = {"enter": "first divergence" if summary and summary.worst else "open a rollout"}
        if self._examples:
            keys["c"] = "next example"
        return keys | self.KEYS

    def on_mount(self) -> None:
        if not self._summary:
            self.refresh_session(self.session)
        elif self._summary.verdict != "identical" and (rollout := self.session.first_rollout()):
            self.read(rollout, self._show_worst, self.slot)

    def refresh_session(self, session: Session) -> None:
        super().refresh_session(session)
        self.slot.start("", lambda task: trace_plots(session, task), self._show_plots)

    def action_open_first(self) -> None:
        if rollout := self.session.first_rollout():
            self.post_message(Jump(rollout))

    def action_next_example(self) -> None:
        if self._examples:
            self.action_open_example((self._last_example + 1) % len(self._examples))

    def action_open_example(self, index: int) -> None:
        self._last_example = index
        example = self._examples[index]
        assert example.rollout
        self.post_message(Jump(example.rollout, example.position))

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(self._canvas.plain_text(_COPIED_WIDTH))

    @property
    def _causes(self) -> list[Cause]:
        return self.diagnosis.causes if isinstance(self.diagnosis, Diagnosis) else []

    @property
    def _examples(self) -> list[Cause | Finding]:
        """The causes and findings that name a rollout."""
        claims: list[Cause | Finding] = [*self._causes, *(self._summary.findings if self._summary else [])]
        return [claim for claim in claims if claim.rollout]

    def _show_plots(self, plots: list[Plot]) -> None:
        self._plots = plots
        self._canvas.redraw()

    def _show_worst(self, view: RolloutView) -> None:
        self._worst = view
        self._canvas.redraw()

        show = self._show_diagnosis
        self._diagnosing.start("Diagnosing", lambda task: self.session.diagnose(), show, failed=show)

    def _show_diagnosis(self, diagnosis: Diagnosis | RolltapeError | None) -> None:
        self.diagnosis = diagnosis
        self._canvas.redraw()

    def _draw(self, width: int) -> RenderableType:
        width -= 1  # a margin beside the scroll bar
        return Constrain(Group(*self._head(width), *self._body(width)), width)

    def _head(self, width: int) -> Parts:
        traces = self.session.traces

        if summary := self._summary:
            badge = Line(overview.badge(summary.verdict), " ")
            yield hanging([(badge, paragraph(overview.headline(summary), "heading"))], badge.width)
        elif (trace := traces["trace"]).rollout_count:
            size = f"{counted(trace.rollout_count, 'rollout')}, {counted(trace.token_count, 'token')}."
            yield paragraph(size, "heading")
        else:
            yield paragraph("Waiting for the first rollout.", "heading")
        yield ""

        title_width = max(len(trace.engine.title) for trace in traces.values()) + 2
        for side, trace in traces.items():
            line = Line((side.ljust(_SIDE_WIDTH), "muted"), trace.engine.title.ljust(title_width))
            facts = fit(overview.engine_facts(trace.engine), max(width - line.width, 0))
            yield Line(line, (facts, "muted"))

        if summary:
            yield hanging([(Line(("noise", "muted")), paragraph(describe_noise(summary.noise), "muted"))], _SIDE_WIDTH)

        yield hanging([(Line(("!", "lower")), paragraph(warning, "lower")) for warning in self.session.warnings()], 2)
        yield ""

    def _body(self, width: int) -> Parts:
        summary, plots = self._summary, self._plots

        if summary and width >= _TWO_COLUMNS and (summary.worst or summary.verdict == "diverged"):
            bars: list[Plot] = [plot for plot in plots if isinstance(plot, Bars)]
            plots = [plot for plot in plots if isinstance(plot, Curves)]
            left_width = width - _METRICS_WIDTH - GAP

            columns = Table.grid(Column(width=left_width), Column(width=GAP), Column(width=_METRICS_WIDTH))
            figures = Group(*_metrics(summary, _METRICS_WIDTH), *draw_plots(bars, _METRICS_WIDTH))
            columns.add_row(Group(*self._explanation(summary, left_width)), "", figures)
            yield columns
        elif summary:
            yield from self._explanation(summary, width)
            yield from _metrics(summary, width)

        yield from draw_plots(plots, width)

    def _explanation(self, summary: Summary, width: int) -> list[RenderableType]:
        findings = self._findings(summary, width)
        where = self._where(self._worst, width) if self._worst and self._worst.notes else []
        why = self._why(width) if summary.verdict == "diverged" else []

        return [*findings, *where, *why] if overview.findings_come_first(summary) else [*where, *why, *findings]

    def _findings(self, summary: Summary, width: int) -> Parts:
        yield _heading("Findings", width)
        for row in overview.finding_rows(summary):
            label = Line(row.mark, " ", self._code(row.finding), ":") if row.finding else Line(row.mark)
            yield hanging([(label, paragraph(row.text))], label.width + 1)
        yield ""

    def _code(self, claim: Cause | Finding) -> Line:
        code = Line((claim.code, "key"))
        return code.on_click(f"open_example({self._examples.index(claim)})") if claim.rollout else code

    def _where(self, worst: RolloutView, width: int) -> Parts:
        # On a small screen the cause must stay in sight.
        height = 10 if self.app.size.height >= 36 else 4
        is_worst = self._summary and self._summary.worst

        yield _heading("Where", width, f"the worst rollout, {worst.id}" if is_worst else f"rollout {worst.id}")
        for line in excerpt(worst, width, height):
            yield line.on_click("open_first")
        yield ""

    def _why(self, width: int) -> Parts:
        yield _heading("Why", width)

        for cause in self._causes:
            yield Line(self._code(cause), (f"  {overview.cause_facts(cause)}", "muted"))
            yield hanging([(Line(), paragraph(cause.evidence))], 2)
            yield hanging([(Line(("  Fix:", "heading")), paragraph(cause.fix, "good"))], 7)
            yield ""

        if isinstance(self.diagnosis, Diagnosis):
            yield paragraph(overview.ABOUT_CAUSES, "muted")
        else:
            yield paragraph(str(self.diagnosis or "Looking for causes…"), "muted")
        yield ""


def _heading(title: str, width: int, remark: str = "") -> Line:
    return ruled(Line((title, "heading"), (remark and f"  {remark}", "muted")), width)


def _metrics(summary: Summary, width: int) -> Parts:
    if not (rows := overview.metric_rows(summary)):
        return

    lines = [
        Line((row.title.ljust(21), "muted"), (row.value.rjust(8), "heading"), (f"  {row.interval}", "muted"))
        for row in rows
    ]
    if width >= 2 * _METRICS_WIDTH + GAP:
        half = ceil(len(lines) / 2)
        lines = beside([lines[:half], lines[half:]], (width + GAP) // 2)

    yield _heading("Metrics", width, "with 95% intervals")
    yield from lines
    yield ""
