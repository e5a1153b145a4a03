"""One rollout as it is shown, on screen or in the report: its text, each token's shade, and the places to mark."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rolltape.analysis.listing import Pair
from rolltape.traces.columns import Array
from rolltape.traces.text import counted
from rolltape.tui.model.formatting import figure
from rolltape.tui.model.vocabulary import Vocabulary
from rolltape.tui.passage import Passage

# Roles in the palette. Where tokens share a character, it takes the later one.
SHADES = ("muted", "", "higher1", "lower1", "higher2", "lower2", "higher3", "lower3", "broken", "first")
_PROMPT, _PLAIN, _BROKEN, _FIRST = map(SHADES.index, ("muted", "", "broken", "first"))
# Nats beyond the noise floor at which a token's shade deepens.
EXCESSES = (0.0, 0.1, 0.5)
# The same for one trace alone: probabilities under which it does.
PROBABILITIES = (0.25, 0.05, 0.005)


@dataclass(frozen=True)
class Section:
    title: str
    first: int
    last: int


class Scene:
    """Tokens are numbered from the start of the prompt; `origin` is the number of the first generated one."""

    def __init__(self, vocabulary: Vocabulary, pair: Pair, compared: bool) -> None:
        # A rollout that only one side has is shown as it would be in that trace alone.
        baseline = pair.baseline or pair.candidate
        assert baseline
        candidate = pair.candidate if pair.baseline else None
        deltas = pair if candidate else None
        self.id, self.only_in = (
            pair.id,
            ("baseline" if pair.baseline else "candidate") if compared and not deltas else None,
        )
        self.vocabulary, self.baseline, self.candidate, self.deltas = vocabulary, baseline, candidate, deltas
        self.token_ids = np.concatenate([baseline.prompt_token_ids, baseline.token_ids])
        self.origin, self.length = len(baseline.prompt_token_ids), len(self.token_ids)
        self.passage = Passage(vocabulary, self.token_ids)
        self.fork = None if candidate is None else _first_difference(baseline.token_ids, candidate.token_ids)
        # What the candidate went on to write instead.
        self.branch = None
        if candidate is not None and self.fork is not None:
            self.branch = Passage(vocabulary, candidate.token_ids[self.fork :])
        self.shades = self._shades()
        self.notes = self._notes()
        self.shades[[token for token in self.notes if token < self.length]] = _FIRST
        stops = deltas.divergent if deltas else baseline.logprobs < np.log(PROBABILITIES[1])
        # The tokens that the keys step through.
        self.stops = np.union1d(self.origin + np.flatnonzero(stops), np.flatnonzero(self.shades == _FIRST))

    @property
    def opening(self) -> int:
        """Where the cursor opens."""
        return max(0, min(next(iter(self.notes), self.origin), self.length - 1))

    def shade(self, tokens: range) -> str:
        return SHADES[max(self.shades.data[tokens.start : tokens.stop])]

    def around(self, tokens: int) -> range:
        return range(max(self.opening - tokens, 0), min(self.opening + tokens, self.length))

    def sections(self, shown: range) -> list[Section]:
        """The prompt and the completion up to any fork, cut where the cached prefix ends or the weights change."""
        sides = [("baseline", self.baseline), ("candidate", self.candidate)]
        cached = {side: min(r.cached_tokens, self.origin) for side, r in sides if r and r.cached_tokens}
        titles = {}
        for start in sorted({0, *cached.values()} - {self.origin}):
            holders = [side for side, count in cached.items() if count > start]
            titles[start] = "prompt"
            if holders:
                titles[start] += " · cached prefix" + (f" in the {' and '.join(holders)}" if self.candidate else "")
        titles[self.origin] = "completion"
        starts, versions = self.baseline.version_starts, self.baseline.versions
        if starts is not None and versions is not None:
            for start, version in zip(starts.tolist(), versions.tolist(), strict=True):
                where = f"weights change at token {start}" if start else "completion"
                titles[self.origin + start] = f"{where} · weight version {version}"
        end = self.length if self.fork is None else self.origin + self.fork
        firsts = sorted(first for first in titles if first < end)
        return [
            Section(titles[first], max(first, shown.start), min(last, shown.stop))
            for first, last in pairwise([*firsts, end])
            if first < shown.stop and shown.start < last
        ]

    def status(self) -> tuple[str, str]:
        """Words, and their role in the palette."""
        if self.only_in:
            return f"only in the {self.only_in}", "lower"
        if not self.deltas:
            return "", ""
        if (first := self.deltas.first_divergence) is not None:
            return f"✗ diverges at token {first}", "lower"
        if self.fork is not None:
            return f"forks at token {self.fork}", "accent"
        return ("✗ the prompts differ", "lower") if self.notes else ("✓ no divergence", "good")

    def summary(self) -> str:
        rollout = self.baseline
        facts = [counted(len(rollout.token_ids), "token"), rollout.finish_reason and f"finish: {rollout.finish_reason}"]
        facts += [f"T={rollout.sampling['temperature']}" if "temperature" in rollout.sampling else None]
        facts += [None if rollout.reward is None else f"reward {rollout.reward:g}"]
        return " · ".join(filter(None, facts))

    def _shades(self) -> Array:
        shades = np.full(self.length, _PLAIN, np.uint8)
        shades[: self.origin] = _PROMPT
        logprobs = self.baseline.logprobs
        with np.errstate(invalid="ignore"):
            if self.deltas:
                signed, broken = self.deltas.delta, ~np.isfinite(self.deltas.delta) & self.deltas.divergent
                levels = np.searchsorted(EXCESSES, np.nan_to_num(np.abs(signed) - self.deltas.floor))
            else:
                signed, broken = logprobs, ~np.isfinite(logprobs)
                levels = np.searchsorted(-np.log(PROBABILITIES), np.nan_to_num(-logprobs))
                if self.baseline.unknown is not None:
                    broken &= ~self.baseline.unknown
        graded = np.where(levels, 2 * levels + (signed < 0), _PLAIN)
        shades[self.origin : self.origin + len(signed)] = np.where(broken, _BROKEN, graded)
        return shades

    def _notes(self) -> dict[int, str]:
        """What to write under a token, the most telling first."""
        notes: dict[int, str] = {}
        if self.candidate is None or self.deltas is None:
            return notes
        differing = _first_difference(self.baseline.prompt_token_ids, self.candidate.prompt_token_ids)
        if differing is not None and self.origin:
            instead = self.candidate.prompt_token_ids[differing : differing + 1].tolist()
            has = f"has {self.vocabulary.label(instead[0])}" if instead else "ends"
            notes[min(differing, self.origin - 1)] = f"the prompts differ: the candidate's {has}"
        if (first := self.deltas.first_divergence) is not None:
            size = f", delta {figure(self.deltas.delta[first], True)}" if first < len(self.deltas.delta) else ""
            notes[self.origin + first] = f"first divergence: token {first}{size}"
        if self.fork is not None:
            notes.setdefault(self.origin + self.fork, f"fork: token {self.fork}")
        return notes


def _first_difference(one: Array, other: Array) -> int | None:
    shared = min(len(one), len(other))
    differing = np.flatnonzero(one[:shared] != other[:shared])
    return int(differing[0]) if len(differing) else None if len(one) == len(other) else shared
