"""Follows what back ends report. The files stay in the output until it is complete, so a resumed replay counts once."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rolltape.traces.secrets import scrub
from rolltape.traces.storage.access import private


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


@dataclass(frozen=True)
class Reporter:
    """Appends messages to a file that the driver follows. It can be pickled, and used from any thread or process."""

    path: Path

    def ready(self) -> None:
        """The engine has started and passed its checks."""
        self.send("ready")

    def condition(self, sentence: str) -> None:
        """Something that the replay runs with. The user is told once, and the trace keeps it."""
        self.send("condition", sentence=sentence)

    def progress(self, tokens: int) -> None:
        """This many more generated tokens have been replayed."""
        self.send("progress", tokens=tokens)

    def skip(self, rollout: str, why: str) -> None:
        """This engine cannot replay the rollout, or failed on it. Equal reasons are counted together."""
        self.send("skip", rollout=rollout, why=why)

    def not_reproduced(self, what: str, rollout: str | None = None) -> None:
        """Completes "replayed without ...", for one rollout or for the whole job."""
        self.send("not_reproduced", rollout=rollout, what=what)

    def fatal(self, message: str) -> None:
        """The worker does this for a RolltapeError that `run` raises; call it only from another process."""
        self.send("fatal", message=message)

    def send(self, kind: str, **values: Any) -> None:
        with open(self.path, "ab", buffering=0, opener=private) as file:
            file.write(json.dumps({"kind": kind} | values).encode() + b"\n")
