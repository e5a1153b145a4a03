"""What the driver asks of a back end, which usually runs in another environment."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rolltape.replayer.checkpoints import is_adapter
from rolltape.traces.engine import Engine, Event
from rolltape.traces.format.schema import PARTIAL
from rolltape.traces.reader import Trace
from rolltape.traces.rollout import Rollout, from_batch
from rolltape.traces.storage.access import private

Saved = TypeVar("Saved")
Mode = Literal["forced", "score", "free"]
Backend = Literal["vllm", "reference", "http"]


@dataclass(frozen=True)
class Job:
    """Rollouts that one engine, started once, can replay."""

    backend: Backend
    source: str
    # Every one of these has generated tokens, and none is marked unreplayable.
    ids: list[str]
    output: str
    model: str
    mode: Mode = "forced"
    # vLLM arguments taken from the recording. A back end leaves out those that it lacks, and reports that.
    carried: dict[str, Any] = field(default_factory=dict)
    # The user's settings, which win. A key that the back end lacks is an error.
    settings: dict[str, Any] = field(default_factory=dict)
    # Weight version to checkpoint or LoRA adapter. A version that is absent uses `model`.
    weights: dict[int, str] = field(default_factory=dict)
    cold: bool = False
    # False when the user means to replay on other weights, or another tokenizer, than were recorded.
    check_identity: bool = True
    top_k: int | None = None  # None: each rollout's own
    recorded: Engine = field(default_factory=Engine)
    events: list[Event] = field(default_factory=list)
    # The writers in `source` that hold the ids; only one when weights changed. Empty: any.
    writers: list[str] = field(default_factory=list)
    salvage: bool = False
    # Rollouts that run only to fill the prefix cache. A back end stores them as partial, and the driver drops them.
    primers: list[str] = field(default_factory=list)
    server: str | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        return self.carried | self.settings

    @property
    def updates(self) -> dict[int, dict[str, Any]]:
        return updates_in(self.events)

    def checkpoint_at(self, version: int) -> str:
        """The whole model's weights: those last named, up to this version."""
        named = (self.weights[given] for given in sorted(self.weights, reverse=True) if given <= version)
        return next((location for location in named if not is_adapter(location)), self.model)

    def adapter_at(self, version: int, lora: dict[str, Any]) -> str:
        """Where a rollout's adapter is. An update that loaded one adapter leaves the others as they were."""
        updates = self.updates
        for given in sorted(self.weights.keys() | updates.keys(), reverse=True):
            loaded = updates.get(given, {}).get("lora") or {}
            if given > version or loaded.get("id", lora.get("id")) != lora.get("id"):
                continue
            if is_adapter(self.weights.get(given)):
                return self.weights[given]
            if loaded:
                break
        return str(lora.get("path"))

    def rollouts(self) -> Iterator[Rollout]:
        """Streams the rollouts in stored order. Each call starts again."""
        trace = Trace(self.source, self.salvage)
        primers = set(self.primers)
        wanted = primers.union(self.ids)

        for chunk in trace.chunks:
            if not wanted or (self.writers and chunk.source.name not in self.writers):
                continue
            batch = trace.read(chunk)
            found = pa.array(wanted.intersection(batch["id"].to_pylist()), pa.string())
            for rollout in from_batch(batch.filter(pc.is_in(batch["id"], found))):
                if rollout.id in wanted:
                    wanted.remove(rollout.id)
                    yield _as_replayed(rollout, rollout.id in primers)


def updates_in(events: list[Event]) -> dict[int, dict[str, Any]]:
    """The details of each weight update, by the version that it began."""
    return {event.weight_version: event.details for event in events if event.kind == "weights"}


def _as_replayed(rollout: Rollout, is_primer: bool) -> Rollout:
    if is_primer:
        return replace(rollout, id=f"primer of {rollout.id}", finish_reason=PARTIAL)
    # What was in flight when the recording ended is replayed in full, as far as it goes.
    return replace(rollout, finish_reason="length") if rollout.finish_reason == PARTIAL else rollout


def save(value: Any, path: Path) -> None:
    """Hands a dataclass to another process. It may hold credentials."""
    # Not msgspec's own JSON, which would turn an infinite setting into null.
    with open(path, "w", opener=private) as file:
        json.dump(asdict(value), file)


def load(kind: type[Saved], path: Path) -> Saved:
    return msgspec.convert(json.loads(path.read_text()), kind, strict=False, str_keys=True)
