"""A run of tokens as text that is safe to show: which characters belong to which token, and where lines break."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from rich.cells import get_character_cell_size

from rolltape.traces.columns import Array, offsets_of
from rolltape.traces.text import printable
from rolltape.tui.model.vocabulary import Vocabulary

_GLYPHS = str.maketrans({"\n": "↵", "\t": "⇥", "\u2028": "↵", "\u2029": "↵"})
_JOINER, _EMOJI_STYLE = 0x200D, 0xFE0F


def visible(text: str) -> str:
    """Character for character, so that offsets hold."""
    return printable(text.translate(_GLYPHS))


class Passage:
    def __init__(self, vocabulary: Vocabulary, token_ids: Array) -> None:
        data, byte_offsets = vocabulary.spell(token_ids)
        # Each stray byte becomes one surrogate, so the characters can be mapped back to bytes.
        codes = np.frombuffer(str(data, errors="surrogateescape").encode("utf-32-le", "surrogatepass"), np.uint32)
        stray = (codes >= 0xD800) & (codes < 0xE000)
        sizes = np.where(stray, 1, 1 + np.searchsorted([0x80, 0x800, 0x10000], codes, "right"))
        distinct, which = np.unique(np.where(stray, 0xFFFD, codes), return_inverse=True)
        shown = visible("".join(map(chr, distinct.tolist())))
        self.text = np.frombuffer(shown.encode("utf-32-le"), np.uint32)[which].tobytes().decode("utf-32-le")
        widths = np.array([get_character_cell_size(character) for character in shown], np.int64)[which]

        # Accents and the parts of an emoji are drawn with the character before them, and must stay with it.
        joined = np.append(widths == 0, False)
        joined[1:-1] |= (codes[:-1] == _JOINER) & (codes[1:] > _JOINER)
        self._cluster_starts = np.maximum.accumulate(np.where(joined, 0, np.arange(len(joined))))
        first_characters = np.searchsorted(offsets_of(sizes), byte_offsets, "right") - 1
        # Where each token starts in `text`, and the last one ends. Tokens that share a character start together.
        self.starts: list[int] = self._cluster_starts[first_characters].tolist()
        # Views, because bisect reads those several times faster than arrays.
        self._cells = offsets_of(widths + (codes == _EMOJI_STYLE)).data
        self._paragraph_ends = np.append(np.flatnonzero(codes == ord("\n")) + 1, len(codes)).data

    def wrap(self, first: int, last: int, width: int) -> list[tuple[int, int]]:
        """Breaks the tokens from `first` up to `last` into lines, as ranges of characters."""
        start, stop = self.starts[first], self.starts[last]
        breaks = [start]
        cells, ends, text, paragraph_end = self._cells, self._paragraph_ends, self.text, start
        while start < stop:
            if start >= paragraph_end:
                paragraph_end = min(stop, ends[bisect_right(ends, start)])
            if cells[paragraph_end] - cells[start] <= width:
                start = paragraph_end
            else:
                end = bisect_right(cells, cells[start] + width, start, paragraph_end) - 1
                # Tokens carry their space in front, but a line reads better with it at the end.
                start = text.rfind(" ", (start + end) // 2, end) + 1 or max(int(self._cluster_starts[end]), start + 1)
            breaks.append(start)
        return list(pairwise(breaks))

    def token_at(self, character: int) -> int:
        return bisect_right(self.starts, character, hi=len(self.starts) - 1) - 1

    def anchor(self, token: int) -> int:
        """The character that stands for a token: its first, or the one after its leading space."""
        start, end = self.starts[token], self.starts[token + 1]
        return start + (end > start + 1 and self.text[start] == " ")

    def runs(self, start: int, end: int) -> Iterator[tuple[str, range]]:
        """Cuts a range of characters into pieces of text, each with the tokens that it shows."""
        while start < end:
            token = self.token_at(start)
            stop = min(end, self.starts[token + 1])
            yield self.text[start:stop], range(bisect_left(self.starts, self.starts[token]), token + 1)
            start = stop

    def column(self, start: int, character: int) -> int:
        return self._cells[character] - self._cells[start]

    def character_at(self, start: int, end: int, column: int) -> int:
        return bisect_right(self._cells, self._cells[start] + max(column, 0), start, end) - 1
