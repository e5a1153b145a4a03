"""What is being browsed: the traces, their comparison, and the vocabulary that spells their tokens."""

import re
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from rolltape.analysis.compare import Comparison, compare_or_list
from rolltape.analysis.listing import Listing, list_trace
from rolltape.analysis.pairing.join import Progress
from rolltape.analysis.summary import Summary
from rolltape.diagnosis.result import Diagnosis
from rolltape.traces.columns import Array
from rolltape.traces.engine import INCIDENTAL
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.tui.model.rollout_view import RolloutView
from rolltape.tui.model.tasks import BackgroundTask
from rolltape.tui.model.vocabulary import Vocabulary, vocabulary_of

_CACHED_VIEWS = 6

_UNSET = "('null', '{}', '[]', '')"
# `differs` is NULL where only one side states the setting. What differs between any two runs is no suspect.
_SETTINGS_COMPARED = f"""
SELECT if(suspect, '≠', '') AS mark, name, baseline, candidate, suspect, if(suspect, '', 'muted') AS role
FROM (SELECT *, differs AND NOT regexp_matches(name, '{INCIDENTAL}') AS suspect FROM settings)
ORDER BY suspect IS NOT TRUE, differs IS NULL, baseline IN {_UNSET} AND candidate IN {_UNSET}, contains(name, '.'), name
"""
_SETTINGS_ALONE = "SELECT name, baseline FROM settings ORDER BY contains(name, '.'), name"


@dataclass(frozen=True, eq=False)
class Session:
    listing: Listing
    vocabulary: Vocabulary
    # The last few that were read, by rollout id.
    views: dict[str, RolloutView] = field(default_factory=dict)
    # The matches of the last search by its text, so that sorting or a new condition need not repeat it.
    last_search: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def open(
        cls,
        baseline: Trace,
        candidate: Trace | None,
        vocabulary: Vocabulary | None,
        progress: Progress | None = None,
        **comparing: Any,
    ) -> Self:
        """`comparing` are the options of `compare`."""
        listing = compare_or_list(baseline, candidate, progress, **comparing)
        engines = [trace.engine for trace in (baseline, candidate) if trace]
        return cls(listing, vocabulary or vocabulary_of(engines))

    @property
    def comparison(self) -> Comparison | None:
        return self.listing if isinstance(self.listing, Comparison) else None

    @property
    def summary(self) -> Summary | None:
        return self.comparison.summary if self.comparison else None

    @property
    def traces(self) -> dict[str, Trace]:
        baseline, candidate = self.listing.baseline, self.listing.candidate
        return {"baseline": baseline, "candidate": candidate} if candidate else {"trace": baseline}

    @property
    def live(self) -> bool:
        return not self.comparison and self.listing.baseline.may_grow

    def warnings(self, with_text: bool = True) -> list[str]:
        """A missing tokenizer matters only where text is shown."""
        found = [warning for trace in self.traces.values() for warning in trace.warnings()]
        if with_text and self.vocabulary.hint:
            found.append(self.vocabulary.hint)
        return list(dict.fromkeys(found))

    def first_rollout(self) -> str | None:
        """The worst of a comparison, or else one that shows why it diverged; or the first of one trace."""
        if summary := self.summary:
            if summary.worst:
                return summary.worst["rollout"]
            for finding in summary.findings:
                if finding.diverges and finding.rollout:
                    return finding.rollout

        rollouts = self.listing.rollouts
        if not len(rollouts):
            return None

        row = 0
        if self.comparison:
            # No rollout is named the worst, and the list still begins with the most severe.
            severity = rollouts["severity"]
            row = max(pc.index(severity, pc.max(severity)).as_py(), 0)
        return str(rollouts["id"][row].as_py())

    def view(self, rollout: str) -> RolloutView:
        view = self.views.pop(rollout, None)
        if view is None:
            view = RolloutView(self.vocabulary, self.listing.pair(rollout), self.summary)

        self.views[rollout] = view
        for oldest in list(self.views)[:-_CACHED_VIEWS]:
            self.views.pop(oldest, None)
        return view

    def diagnose(self) -> Diagnosis | None:
        """The tests that need only the traces: looking at a result never loads a model."""
        if not self.comparison or self.comparison.verdict != "diverged":
            return None

        from rolltape.diagnosis.diagnose import diagnose

        return diagnose(self.comparison, use_model=False)

    def settings(self, task: BackgroundTask | None = None) -> pa.Table:
        """Those that differ come first."""
        return self.query(_SETTINGS_COMPARED if self.comparison else _SETTINGS_ALONE, task)

    def query(
        self, sql: str, task: BackgroundTask | None = None, limit: int | None = None, reach_files: bool = False
    ) -> pa.Table:
        """Runs over the views of `rolltape sql`. Stopping the `task` interrupts it."""
        # Not at the top: the first screen is drawn without waiting for DuckDB to load.
        import duckdb

        from rolltape.analysis.sql.views import connect
        from rolltape.analysis.sql.writes import check_writes

        if reach_files:
            check_writes(sql, False, "run it with rolltape sql --force")

        with connect(self.listing, reach_files) as connection:
            if task:
                task.interrupt = connection.interrupt
            try:
                result = connection.sql(sql)
                if result is None:
                    return pa.table({})
                if limit is not None:
                    result = result.limit(limit)
                # Python's dates and times cannot hold all of DuckDB's.
                if any(re.search("DATE|TIME|INTERVAL", str(kind)) for kind in result.types):
                    result = result.project("COLUMNS(*)::VARCHAR")
                return pa.table(result)
            except (duckdb.Error, OSError) as error:
                raise RolltapeError(str(error)) from error
            finally:
                if task:
                    task.interrupt = None

    def refreshed(self, progress: Progress) -> Self:
        """The live trace as it is now; this very session if nothing has changed."""
        before = self.listing.baseline
        now = Trace(before.location, before.salvage)
        if now.digest == before.digest:
            return self

        vocabulary = self.vocabulary
        # A recording names its model only once its engine is up.
        if vocabulary.hint and now.engine != before.engine:
            vocabulary = vocabulary_of([now.engine])
        return type(self)(list_trace(now, progress, previous=self.listing), vocabulary)
