"""A scene laid out in rows of a given width, and each row drawn on demand."""

from bisect import bisect_right
from collections.abc import Sequence

from rich.cells import cell_len

from rolltape.tui.page import Line, Span, fit, joined, rule, width_of
from rolltape.tui.scene import Scene

Characters = tuple[int, int]
_EXCERPT = 1000  # tokens on each side


class Sheet:
    """A row is a range of the scene's characters, or a finished line such as a heading."""

    def __init__(self, scene: Scene, width: int, excerpt: bool = False) -> None:
        """An `excerpt` holds only the text around the first divergence."""
        self.scene = scene
        self.gutter = len(str(max(scene.length - scene.origin, 10))) + 2
        self.width = max(width - self.gutter, 12)
        self.rows: list[Characters | Line] = []
        # The rows that hold text, and the character at which each starts.
        self._text_rows: list[int] = []
        self._starts: list[int] = []
        # After a fork, the candidate's characters beside each row.
        self._branch: dict[int, Characters] = {}
        self._half = (self.width - 3) // 2
        self._notes = sorted((scene.passage.anchor(at), note) for at, note in scene.notes.items() if at < scene.length)
        shown = scene.around(_EXCERPT) if excerpt else range(scene.length)
        for section in scene.sections(shown):
            self.rows.append([Span(" " * self.gutter), *rule(section.title, self.width, "accent")])
            self._add(scene.passage.wrap(section.first, section.last, self.width))
        if scene.fork is not None and scene.origin + scene.fork <= shown.stop:
            self._add_fork(scene.origin + scene.fork, shown.stop, _EXCERPT if excerpt else None)

    def _add(self, lines: list[Characters], beside: Sequence[Characters] = ()) -> None:
        """Rows of text, with each note under the row that it is about."""
        starts = [start for start, _ in lines]
        held = range(starts[0], lines[-1][1]) if lines else range(0)
        noted = [(bisect_right(starts, at), at, note) for at, note in self._notes if at in held]
        done = 0
        for stop, character, note in [*noted, (len(lines), 0, "")]:
            numbers = range(len(self.rows), len(self.rows) + stop - done)
            self._text_rows += numbers
            self._branch.update(zip(numbers, beside[done:stop], strict=False))
            self.rows += lines[done:stop]
            done = stop
            if note:
                self.rows.append(self._pointer(self.scene.passage.column(starts[stop - 1], character), note))
        self._starts += starts

    def _pointer(self, column: int, note: str) -> Line:
        room = cell_len(note) + 1
        if column + room >= self.width and column >= room:
            return [Span(" " * (self.gutter + column - room) + f"{note} ▲", "key")]
        return [Span(" " * (self.gutter + column) + f"▲ {note}", "key")]

    def _add_fork(self, token: int, stop: int, most: int | None) -> None:
        scene, branch = self.scene, self.scene.branch
        assert branch is not None
        left, right = (rule(f"{side} from the fork", self._half, "accent") for side in ("baseline", "candidate"))
        self.rows.append([Span(" " * self.gutter), *left, Span("─┬ ", "rule"), *right])
        ours = scene.passage.wrap(token, stop, self._half)
        theirs = branch.wrap(0, len(branch.starts[:most]) - 1, self._half)
        self._add(ours, [*theirs, *[(0, 0)] * len(ours)])
        for beside in theirs[len(ours) :]:
            self._branch[len(self.rows)] = beside
            self.rows.append((0, 0))

    def place(self, token: int) -> tuple[int, int]:
        """A token's row and column."""
        if not self._starts:
            return 0, 0
        character = self.scene.passage.anchor(token)
        index = max(bisect_right(self._starts, character) - 1, 0)
        return self._text_rows[index], self.scene.passage.column(self._starts[index], character)

    def token_near(self, row: int, column: int, direction: int = 0) -> int | None:
        """The token at a place; from a row without text, in the nearest one in `direction`."""
        if not self._starts:
            return None
        index = bisect_right(self._text_rows, row - (direction > 0)) - (direction <= 0)
        characters = self.rows[self._text_rows[max(0, min(index, len(self._starts) - 1))]]
        assert isinstance(characters, tuple)
        passage = self.scene.passage
        return passage.token_at(passage.character_at(*characters, column))

    def line(self, number: int, cursor: int | None = None) -> Line:
        row, scene = self.rows[number], self.scene
        if not isinstance(row, tuple):
            return row
        runs = list(scene.passage.runs(*row))
        line = [Span(text, "cursor" if cursor in tokens else scene.shade(tokens)) for text, tokens in runs]
        if runs and runs[-1][0] == " " and scene.passage.starts[runs[-1][1].stop] > row[1]:
            line.pop()  # the leading space of a token that goes on in the next row
        if scene.branch and number in self._branch:
            beside = fit(scene.branch.text[slice(*self._branch[number])], self._half)
            line += [Span(" " * (self._half - width_of(line)) + " │ ", "rule"), Span(beside)]
        position = runs[0][1].start - scene.origin if runs else -1
        return [Span(f"{position if position >= 0 else '':>{self.gutter - 2}}  ", "muted"), *joined(line)]


def glimpse(scene: Scene, width: int, height: int) -> list[Line]:
    """The rows around the place where the cursor would open."""
    sheet = Sheet(scene, width, excerpt=True)
    top = max(min(sheet.place(scene.opening)[0] - height // 3, len(sheet.rows) - height), 0)
    return [sheet.line(row) for row in range(top, min(top + height, len(sheet.rows)))]
