"""One rollout as it is shown, on screen or in the report: its text, each token's shade, and the places to mark."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from rich.cells import get_character_cell_size

from rolltape.analysis.listing import Pair
from rolltape.analysis.summary import Summary
from rolltape.traces.columns import Array, offsets_of
from rolltape.traces.text import counted
from rolltape.tui.model.formatting import Phrase, number, visible
from rolltape.tui.model.vocabulary import Vocabulary

# Roles in the palette. Where tokens share a character, it takes the later one.
_SHADES = ("muted", "", "higher1", "lower1", "higher2", "lower2", "higher3", "lower3", "broken", "first")
_PROMPT, PLAIN, _BROKEN, _NOTED = map(_SHADES.index, ("muted", "", "broken", "first"))
# Nats beyond the noise floor at which a token's shade deepens.
EXCESSES = (0.0, 0.1, 0.5)
# The same for one trace alone: probabilities under which it does.
PROBABILITIES = (0.25, 0.05, 0.005)

_JOINER, _EMOJI_STYLE, _REPLACEMENT = 0x200D, 0xFE0F, 0xFFFD


class DecodedText:
    """Tokens as text that is safe to show: which characters belong to which token, and where lines break."""

    def __init__(self, vocabulary: Vocabulary, token_ids: Array) -> None:
        data, byte_offsets = vocabulary.spell(token_ids)

        # Each stray byte becomes one surrogate, so the characters can be mapped back to bytes.
        codes = _code_points(str(data, errors="surrogateescape"))
        stray = (codes >= 0xD800) & (codes < 0xE000)
        byte_sizes = np.where(stray, 1, 1 + np.searchsorted([0x80, 0x800, 0x10000], codes, "right"))
        first_characters = np.searchsorted(offsets_of(byte_sizes), byte_offsets, "right") - 1

        distinct, which = np.unique(np.where(stray, _REPLACEMENT, codes), return_inverse=True)
        shown = visible("".join(map(chr, distinct.tolist())))
        self.text = _code_points(shown)[which].tobytes().decode("utf-32-le")
        widths = np.array([get_character_cell_size(character) for character in shown], np.int64)[which]

        # Accents and the parts of an emoji are drawn with the character before them, and must stay with it.
        attached = np.append(widths == 0, False)
        attached[1:-1] |= (codes[:-1] == _JOINER) & (codes[1:] > _JOINER)
        self._cluster_starts = np.maximum.accumulate(np.where(attached, 0, np.arange(len(attached))))

        # Where each token starts in `text`, and the last one ends. Tokens that share a character start together.
        self.starts: list[int] = self._cluster_starts[first_characters].tolist()

        # Memory views, because bisect reads those several times faster than arrays.
        self._cells = offsets_of(widths + (codes == _EMOJI_STYLE)).data
        self._paragraph_ends = np.append(np.flatnonzero(codes == ord("\n")) + 1, len(codes)).data

    def wrap(self, tokens: range, width: int) -> list[range]:
        """Breaks the tokens into lines, as ranges of characters."""
        start, stop = self.starts[tokens.start], self.starts[tokens.stop]
        breaks = [start]
        paragraph_end = start

        while start < stop:
            if start >= paragraph_end:
                paragraph_end = min(stop, self._paragraph_ends[bisect_right(self._paragraph_ends, start)])

            if self._cells[paragraph_end] - self._cells[start] <= width:
                start = paragraph_end
            else:
                end = self.character_at(range(start, paragraph_end), width)
                # Tokens carry their space in front, but a line reads better with it at the end.
                after_space = self.text.rfind(" ", (start + end) // 2, end) + 1
                start = after_space or max(int(self._cluster_starts[end]), start + 1)
            breaks.append(start)

        return [range(*ends) for ends in pairwise(breaks)]

    def pieces(self, characters: range) -> Iterator[tuple[str, range]]:
        """Cuts the characters into pieces of text, each with the tokens that it shows."""
        start = characters.start
        while start < characters.stop:
            token = self.token_at(start)
            stop = min(characters.stop, self.starts[token + 1])
            yield self.text[start:stop], range(bisect_left(self.starts, self.starts[token]), token + 1)
            start = stop

    def token_at(self, character: int) -> int:
        return bisect_right(self.starts, character, hi=len(self.starts) - 1) - 1

    def anchor(self, token: int) -> int:
        """The character that stands for a token: its first, or the one after its leading space."""
        start, end = self.starts[token], self.starts[token + 1]
        return start + (end > start + 1 and self.text[start] == " ")

    def column_of(self, line: range, character: int) -> int:
        return self._cells[character] - self._cells[line.start]

    def character_at(self, line: range, column: int) -> int:
        return bisect_right(self._cells, self._cells[line.start] + max(column, 0), line.start, line.stop) - 1


@dataclass(frozen=True)
class TextSection:
    title: str
    tokens: range


class RolloutView:
    """A *token* is counted from the start of the prompt, and a *position* from `origin`, the first generated token."""

    def __init__(self, vocabulary: Vocabulary, pair: Pair, summary: Summary | None) -> None:
        self.id = pair.id
        self.vocabulary = vocabulary

        # A rollout that only one side has is shown as it would be in that trace alone.
        baseline = pair.baseline or pair.candidate
        assert baseline
        self.baseline = baseline
        self.candidate = pair.candidate if pair.baseline else None
        self.pair = pair if self.candidate else None
        self.only_in = None
        if summary and not self.pair:
            self.only_in = "baseline" if pair.baseline else "candidate"

        self.token_ids = np.concatenate([baseline.prompt_token_ids, baseline.token_ids])
        self.origin = len(baseline.prompt_token_ids)
        self.length = len(self.token_ids)
        self.decoded = DecodedText(vocabulary, self.token_ids)

        # The position from which the candidate wrote something else, and what it wrote.
        self.fork, self.branch = None, None
        if self.candidate:
            self.fork = _first_difference(baseline.token_ids, self.candidate.token_ids)
            if self.fork is not None:
                self.branch = DecodedText(vocabulary, self.candidate.token_ids[self.fork :])

        # Those that make the pair diverge, and give this rollout as their example.
        findings = summary.findings if summary else []
        self._findings = [finding for finding in findings if finding.diverges and finding.rollout == self.id]

        self._prompt_fork = None
        if self.candidate:
            self._prompt_fork = _first_difference(baseline.prompt_token_ids, self.candidate.prompt_token_ids)

        self.notes = self._notes()
        noted = np.array([token for token in self.notes if token < self.length], int)
        self.shades = self._shades()
        self.shades[noted] = _NOTED

        # The tokens that the keys step through.
        striking = self.pair.divergent if self.pair else baseline.logprobs < np.log(PROBABILITIES[1])
        self.stops = np.union1d(self.origin + np.flatnonzero(striking), noted)

    @property
    def opening(self) -> int:
        """The token on which the cursor opens."""
        token = next(iter(self.notes), self.origin)
        return max(0, min(token, self.length - 1))

    def around_opening(self, tokens: int) -> range:
        return range(max(self.opening - tokens, 0), min(self.opening + tokens, self.length))

    def shade(self, tokens: range) -> str:
        return _SHADES[max(self.shades.data[tokens.start : tokens.stop])]

    def sections(self, shown: range) -> list[TextSection]:
        """The prompt and the completion up to any fork, cut where the cached prefix ends or the weights change."""
        titles = self._prompt_titles() | self._completion_titles()
        end = self.length if self.fork is None else self.origin + self.fork
        starts = sorted(start for start in titles if start < end)

        return [
            TextSection(titles[start], range(max(start, shown.start), min(stop, shown.stop)))
            for start, stop in pairwise([*starts, end])
            if start < shown.stop and shown.start < stop
        ]

    def status(self) -> Phrase:
        if self.only_in:
            return Phrase(f"only in the {self.only_in}", "lower")
        if not self.pair:
            return Phrase("", "")
        if self.pair.first_divergence is not None:
            return Phrase(f"✗ diverges at token {self.pair.first_divergence}", "lower")
        if self.fork is not None:
            return Phrase(f"forks at token {self.fork}", "accent")
        if self._prompt_fork is not None:
            return Phrase("✗ the prompts differ", "lower")
        if self._findings:
            return Phrase(f"✗ {self._findings[0].code}", "lower")
        return Phrase("no divergent token", "good")

    def facts(self) -> str:
        rollout = self.baseline
        facts = [counted(len(rollout.token_ids), "token")]
        if rollout.finish_reason:
            facts.append(f"finish: {rollout.finish_reason}")
        if "temperature" in rollout.sampling:
            facts.append(f"T={rollout.sampling['temperature']}")
        if rollout.reward is not None:
            facts.append(f"reward {rollout.reward:g}")
        return " · ".join(facts)

    def _prompt_titles(self) -> dict[int, str]:
        sides = {"baseline": self.baseline, "candidate": self.candidate}
        cached = {side: min(one.cached_tokens, self.origin) for side, one in sides.items() if one and one.cached_tokens}

        titles = {}
        for start in {0, *cached.values()}:
            titles[start] = "prompt"
            if holders := [side for side, count in cached.items() if count > start]:
                titles[start] += " · cached prefix"
                if self.candidate:
                    titles[start] += f" in the {' and '.join(holders)}"
        return titles

    def _completion_titles(self) -> dict[int, str]:
        titles = {self.origin: "completion"}

        starts, versions = self.baseline.version_starts, self.baseline.versions
        if starts is not None and versions is not None:
            for start, version in zip(starts.tolist(), versions.tolist(), strict=True):
                where = f"weights change at token {start}" if start else "completion"
                titles[self.origin + start] = f"{where} · weight version {version}"
        return titles

    @np.errstate(invalid="ignore")
    def _shades(self) -> Array:
        if self.pair:
            values = self.pair.delta
            levels = np.searchsorted(EXCESSES, np.nan_to_num(np.abs(values) - self.pair.floor))
            broken = ~np.isfinite(values) & self.pair.divergent
        else:
            values = self.baseline.logprobs
            levels = np.searchsorted(-np.log(PROBABILITIES), np.nan_to_num(-values))
            broken = ~np.isfinite(values)
            if self.baseline.unknown is not None:
                broken &= ~self.baseline.unknown

        shades = np.full(self.length, PLAIN, np.uint8)
        shades[: self.origin] = _PROMPT
        graded = np.where(levels, 2 * levels + (values < 0), PLAIN)
        shades[self.origin : self.origin + len(values)] = np.where(broken, _BROKEN, graded)
        return shades

    def _notes(self) -> dict[int, str]:
        """What to write under a token, the most telling first."""
        notes: dict[int, str] = {}
        if not (self.candidate and self.pair):
            return notes

        other_prompt, differing = self.candidate.prompt_token_ids, self._prompt_fork
        if differing is not None and self.origin:
            has = f"has {self.vocabulary.label(other_prompt[differing])}" if differing < len(other_prompt) else "ends"
            notes[min(differing, self.origin - 1)] = f"the prompts differ: the candidate's {has}"

        if (first := self.pair.first_divergence) is not None:
            size = f", delta {number(self.pair.delta[first], signed=True)}" if first < len(self.pair.delta) else ""
            notes[self.origin + first] = f"first divergence: token {first}{size}"

        if self.fork is not None:
            notes.setdefault(self.origin + self.fork, f"fork: token {self.fork}")

        for finding in self._findings:
            if finding.position is not None and not notes:
                notes[self.origin + finding.position] = f"{finding.code}: token {finding.position}"
        return notes


def _code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def _first_difference(one: Array, other: Array) -> int | None:
    shared = min(len(one), len(other))
    differing = np.flatnonzero(one[:shared] != other[:shared])
    if len(differing):
        return int(differing[0])
    return None if len(one) == len(other) else shared
