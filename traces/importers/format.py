"""What each module in formats/ provides, and what it yields."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from rolltape.traces.engine import Engine, Event
from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.record import Record
from rolltape.traces.rollout import Rollout

# Every turn or choice may repeat one long prompt, so a short line could otherwise ask for any amount of disk.
MAX_REPEATED_TOKENS = 2**27
HAS_IMAGES = "multimodal input"
RECORD_INSTEAD = "Record the job instead: rolltape record -o TRACE -- COMMAND"


class NoRolloutsError(RolltapeError):
    """A sound file that holds something else. In a folder, it is passed over."""


@dataclass(frozen=True)
class WriterNotes:
    engine: Engine
    finished: bool = True
    dropped: dict[str, int] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    event_count: int = 0  # of those that the export put in lines of their own


@dataclass(frozen=True)
class TraceNotes:
    """What an exported trace held besides its rollouts."""

    writers: list[WriterNotes]
    replay: dict[str, Any]


@dataclass
class Imported:
    rollout: Rollout  # with an empty id where the dump has none
    engine: Engine
    trainer: Rollout | None = None  # the same tokens as the trainer scored them
    writer: int = 0
    notes: TraceNotes | None = None
    labels: dict[int, str] = field(default_factory=dict)  # the trainer's names for its weight versions
    cut_off: float = 0.0  # the most probability that a token held which the trainer cut off, where no setting says why


@dataclass(frozen=True)
class ImportedBatch:
    """Many rollouts of one engine, one for each line, with an empty id where the dump has none."""

    batch: pa.RecordBatch
    engine: Engine
    writer: int


@dataclass(frozen=True)
class ImportedEvents:
    """Some consecutive events of one writer, from an export that had too many for its first line."""

    batch: pa.RecordBatch
    writer: int
    first: int  # the first one's number among the writer's events


@dataclass(frozen=True)
class Dropped:
    """A record that holds no rollout. The trace counts these by reason."""

    reason: str


@dataclass(frozen=True)
class Remark:
    """A warning about one rollout. It is printed once, with the count of such rollouts in place of {rollouts}."""

    text: str


Found = Imported | ImportedEvents | Dropped | Remark


class Format(ABC):
    name: str
    # Ids that the user chose must be unique. Those that a format puts together are numbered when they repeat.
    ids_are_given = False
    # Whether its files wait until those of every other format have been read.
    is_read_last = False

    @abstractmethod
    def recognises(self, record: Record) -> bool:
        """Whether a file that starts with this record is in this format."""

    @abstractmethod
    def read(self, record: Record, path: Path) -> Iterator[Found]: ...

    def read_together(self, lines: list[bytes]) -> ImportedBatch | None:
        """A quicker way than `read` for each, where the format has one and it suits these lines."""
        return None

    def finish(self) -> Iterator[Found]:
        """What the format still holds back once every file has been read."""
        yield from ()
