"""What a back end tells the driver, through one file for each start of an engine.

The files stay in the output until it is complete, so a resumed replay counts everything once.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from rolltape.traces.secrets import scrub
from rolltape.traces.storage.access import private


class Message(msgspec.Struct, omit_defaults=True):
    kind: Literal["start", "ready", "condition", "progress", "skip", "not_reproduced", "fatal", "crashed"]
    text: str = ""
    ids: list[str] = []  # of rollouts
    tokens: int = 0


@dataclass(frozen=True)
class Reporter:
    """It can be pickled, and used from any thread or process."""

    path: Path

    def ready(self) -> None:
        """The engine has started and passed its checks."""
        self.send(Message("ready"))

    def condition(self, sentence: str) -> None:
        """Something that the replay runs with. The user is told once, and the trace keeps it."""
        self.send(Message("condition", sentence))

    def progress(self, tokens: int) -> None:
        """This many more generated tokens have been replayed."""
        self.send(Message("progress", tokens=tokens))

    def skip(self, rollout: str, why: str) -> None:
        """This engine cannot replay the rollout, or failed on it. Equal reasons are counted together."""
        self.send(Message("skip", why, [rollout]))

    def not_reproduced(self, what: str, rollout: str | None = None) -> None:
        """Completes "replayed without ...", for one rollout or for the whole job."""
        self.send(Message("not_reproduced", what, [] if rollout is None else [rollout]))

    def send(self, message: Message) -> None:
        with open(self.path, "ab", buffering=0, opener=private) as file:
            file.write(msgspec.json.encode(message) + b"\n")


@dataclass
class Attempt:
    """What one start of one engine has reported so far."""

    path: Path
    ids: list[str] = field(default_factory=list)
    ready: bool = False
    crashed: bool = False
    fatal: str | None = None
    tokens: int = 0
    conditions: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # why, by rollout
    not_reproduced: dict[str, set[str]] = field(default_factory=dict)  # the rollouts, by what
    _offset: int = 0

    def read(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._offset)
            whole_lines, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole_lines + newline)

        for message in msgspec.json.Decoder(Message).decode_lines(whole_lines):
            match message.kind:
                case "start":
                    self.ids = message.ids
                case "ready":
                    self.ready = True
                case "crashed":
                    self.crashed = True
                case "fatal":
                    self.fatal = message.text
                case "condition":
                    self.conditions.append(message.text)
                case "progress":
                    self.tokens += message.tokens
                case "skip":
                    self.skipped |= dict.fromkeys(message.ids, message.text)
                case "not_reproduced":
                    self.not_reproduced.setdefault(message.text, set()).update(message.ids or self.ids)


class Reports:
    """Of all the engines that a replay has started, in this run and in earlier ones."""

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
        return {what: len(ids) for what, ids in affected.items() if ids}
