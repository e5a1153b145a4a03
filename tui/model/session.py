"""What is being browsed: the traces, their comparison, and the vocabulary that spells their tokens."""

from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow.compute as pc

from rolltape.analysis.compare import Comparison, compare_or_list
from rolltape.analysis.listing import Listing, list_trace
from rolltape.analysis.pairing.join import Progress
from rolltape.diagnosis.result import Diagnosis
from rolltape.traces.columns import Array
from rolltape.traces.reader import Trace
from rolltape.tui.model.rollout_view import Scene
from rolltape.tui.model.search import holding
from rolltape.tui.model.vocabulary import Vocabulary, vocabulary_of

_KEPT_SCENES = 6


@dataclass(frozen=True, eq=False)
class Session:
    listing: Listing
    vocabulary: Vocabulary
    # The last few scenes, by rollout id.
    kept: dict[str, Scene] = field(default_factory=dict)
    # The last search, which sorting or a new condition need not repeat.
    _found: dict[str, Array] = field(default_factory=dict)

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
        return cls(listing, vocabulary or vocabulary_of([trace.engine for trace in (baseline, candidate) if trace]))

    @property
    def comparison(self) -> Comparison | None:
        return self.listing if isinstance(self.listing, Comparison) else None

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
        return list(dict.fromkeys(found)) + ([self.vocabulary.hint] if self.vocabulary.hint and with_text else [])

    def first_rollout(self) -> str | None:
        """The worst of a comparison, or the first of one trace."""
        if self.comparison and (worst := self.comparison.summary.worst):
            return str(worst["rollout"])
        rollouts = self.listing.rollouts
        if not len(rollouts):
            return None
        # At parity no rollout is named the worst, and the list still begins with the most severe.
        row = max(pc.index(rollouts["severity"], pc.max(rollouts["severity"])).as_py(), 0) if self.comparison else 0
        return str(rollouts["id"][row].as_py())

    def scene(self, rollout: str) -> Scene:
        scene = self.kept.pop(rollout, None) or Scene(
            self.vocabulary, self.listing.pair(rollout), bool(self.comparison)
        )
        self.kept[rollout] = scene
        for oldest in list(self.kept)[:-_KEPT_SCENES]:
            self.kept.pop(oldest, None)
        return scene

    def holding(self, text: str, progress: Progress) -> Array:
        if text not in self._found:
            self._found.clear()
            self._found[text] = holding(self.listing, self.vocabulary, text, progress)
        return self._found[text]

    def diagnose(self) -> Diagnosis | None:
        """The tests that need only the traces: looking at a result never loads a model."""
        if not self.comparison or self.comparison.verdict != "diverged":
            return None
        from rolltape.diagnosis.diagnose import diagnose

        return diagnose(self.comparison, use_model=False)

    def grown(self, progress: Progress) -> Self:
        """The live trace as it is now; this very session if nothing has changed."""
        before = self.listing.baseline
        now = Trace(before.location, before.salvage)
        if now.digest == before.digest:
            return self
        # A recording names its model only once its engine is up.
        unnamed = self.vocabulary.hint and now.engine != before.engine
        vocabulary = vocabulary_of([now.engine]) if unnamed else self.vocabulary
        return type(self)(list_trace(now, progress, previous=self.listing), vocabulary)
