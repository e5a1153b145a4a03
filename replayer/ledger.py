"""Follows what back ends report. The files stay in the output until it is complete, so a resumed replay counts once."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from rolltape.traces.secrets import scrub


@dataclass
class Attempt:
    """One start of one engine."""

    path: Path
    ids: list[str] = field(default_factory=list)
    ready: bool = False
    crashed: bool = False
    fatal: str | None = None
    tokens: int = 0
    conditions: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    not_reproduced: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    _offset: int = 0

    def read(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        self._offset += sum(map(len, lines)) + len(lines)
        for line in lines:
            match json.loads(line):
                case {"kind": "start", "ids": ids}:
                    self.ids = ids
                case {"kind": "ready"}:
                    self.ready = True
                case {"kind": "crashed"}:
                    self.crashed = True
                case {"kind": "fatal", "message": message}:
                    self.fatal = self.fatal or message
                case {"kind": "condition", "sentence": sentence}:
                    self.conditions.append(sentence)
                case {"kind": "progress", "tokens": tokens}:
                    self.tokens += tokens
                case {"kind": "skip", "rollout": rollout, "why": why}:
                    self.skipped[rollout] = why
                case {"kind": "not_reproduced", "rollout": rollout, "what": what}:
                    self.not_reproduced[what].update(self.ids if rollout is None else [rollout])


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._attempts: dict[Path, Attempt] = {}

    def attempts(self) -> Collection[Attempt]:
        for path in sorted(self._folder.glob("*.jsonl")):
            self._attempts.setdefault(path, Attempt(path)).read()
        return self._attempts.values()

    def tokens(self) -> int:
        return sum(attempt.tokens for attempt in self.attempts())

    def conditions(self) -> list[str]:
        return list(dict.fromkeys(scrub(sentence) for attempt in self.attempts() for sentence in attempt.conditions))

    def skipped(self) -> dict[str, str]:
        return {name: why for attempt in self.attempts() for name, why in attempt.skipped.items()}

    def not_reproduced(self, done: set[str]) -> dict[str, int]:
        affected = defaultdict[str, set[str]](set)
        for attempt in self.attempts():
            for what, ids in attempt.not_reproduced.items():
                affected[scrub(what)] |= ids & done
        return dict(+Counter({what: len(ids) for what, ids in affected.items()}))
