"""Completes each imported rollout from the options, and stores it: the engine's side, and the trainer's."""

from collections import Counter
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from rolltape.traces.engine import LIKELIEST_CUT_OFF, Engine, Event
from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.format import Format, Imported, ImportedBatch, ImportedEvents, TraceNotes, WriterNotes
from rolltape.traces.rollout import Rollout, sampling_of, sampling_text, to_batch
from rolltape.traces.secrets import scrub_name
from rolltape.traces.storage.background import Background
from rolltape.traces.storage.layout import TRAINER
from rolltape.traces.storage.manifest import update_manifest
from rolltape.traces.text import counted
from rolltape.traces.writer import BATCH_ROLLOUTS, BATCH_TOKENS, TraceWriter

MAX_WRITERS = 4096
_MAX_OPEN_WRITERS = 64
_LABELS = ("id", "request_id", "group", "cache_salt", "unreplayable", "finish_reason")

_TOO_MANY_WRITERS = f"these files name over {MAX_WRITERS:,} engines. Import fewer at a time."
_NO_TEMPERATURE = "No temperature is known for {rollouts}, and replay and diagnose need it. Pass --temperature."
_NO_MODEL = "No model is named for {rollouts}. Replay needs it, as does view to show text. Pass --model."
_NO_LOGPROBS = "No logprob is known for {rollouts}, so diff has nothing to compare. Have the engine return logprobs."
_OWN_VALUE = "The dump gives another `{name}` than the options for {{rollouts}}, and was followed. Check the option."
_LACKS_EVENTS = (
    "The trace lacks {events} of the export, which replay and diff may need. "
    "Keep the lines or rows that have no `token_ids`: they hold the events."
)
_NUMBERED = (
    "Names that repeat were numbered (#2, #3) for {rollouts}. That is right after a restart. "
    "If these files come from different runs, import each run by itself."
)


class Destination:
    """`sampling` fills in what a rollout lacks, and what is known of `engine` replaces what the dump says."""

    def __init__(
        self, trace: Path, sampling: dict[str, Any], engine: Engine, trainer: Engine, background: Background
    ) -> None:
        self._trace = _TraceBuilder(trace, background)
        self._trainer_trace = _TraceBuilder(trace / TRAINER, background)
        self.dropped = self._trace.dropped
        self.places: dict[str, str] = {}  # by id
        self.remarks = Counter[str]()  # rollouts, by the warning about them
        self._repeats = Counter[str]()  # by name
        self._cut_off = 0.0

        self._sampling = sampling
        self._overrides = engine
        # The last engine that the dump named, and what that makes of each side.
        self._dumped: Engine | None = None
        self._engine = engine
        self._trainer = trainer

    def add(self, found: Imported, place: str, format: Format) -> None:
        rollout = found.rollout
        for label in _LABELS:
            if text := getattr(rollout, label):
                setattr(rollout, label, scrub_name(text))
        rollout.id = self._unique_id(rollout.id, place, format)
        rollout.sampling = self._completed(rollout.sampling, 1)
        if rollout.unknown is not None and rollout.unknown.all():
            self.remarks[_NO_LOGPROBS] += 1

        self._use_engine(found.engine, 1)
        if found.notes:
            self._trace.exports.append(found.notes)
        self._trace.add(rollout, self._engine, found.writer, found.labels)

        if scored := found.trainer:
            scored.id = rollout.id
            scored.sampling = rollout.sampling
            scored.group = rollout.group
            self._trainer_trace.add(scored, self._trainer, 0, {})
            self._cut_off = max(self._cut_off, found.cut_off)

    def add_batch(self, found: ImportedBatch, places: list[str], format: Format) -> None:
        """As `add` for each row."""
        columns = dict(zip(found.batch.schema.names, found.batch.columns, strict=True))
        for label in _LABELS:
            if columns[label].null_count < len(places):
                columns[label] = [text and scrub_name(text) for text in columns[label].to_pylist()]
        named = zip(columns["id"], places, strict=True)
        columns["id"] = [self._unique_id(name, place, format) for name, place in named]

        # The seed has a column of its own, and matters here only if the options give one too.
        has_seed = "seed" in self._sampling
        seeds = columns["seed"].to_pylist() if has_seed else [None] * len(places)
        given = list(zip(columns["sampling"].to_pylist(), seeds, strict=True))
        completed = {own: self._completed(sampling_of(*own), count) for own, count in Counter(given).items()}
        texts = {own: sampling_text(sampling) for own, sampling in completed.items()}
        columns["sampling"] = [texts[own] for own in given]
        if has_seed:
            columns["seed"] = [completed[own]["seed"] for own in given]

        self._use_engine(found.engine, len(places))
        self._trace.add_batch(pa.RecordBatch.from_pydict(columns, found.batch.schema), self._engine, found.writer)

    def add_events(self, found: ImportedEvents) -> None:
        self._trace.add_events(found)

    def close(self) -> list[str]:
        """Returns the warnings."""
        self._trace.close({})
        self._trainer_trace.close({LIKELIEST_CUT_OFF: self._cut_off} if self._cut_off else {})

        warnings = [text.replace("{rollouts}", counted(count, "rollout")) for text, count in self.remarks.items()]
        if missing := self._trace.missing_events:
            warnings.append(_LACKS_EVENTS.format(events=counted(missing, "event")))
        return warnings

    def _completed(self, own: dict[str, Any], rollouts: int) -> dict[str, Any]:
        sampling = self._sampling | own
        for name, value in self._sampling.items():
            if sampling[name] != value:
                self.remarks[_OWN_VALUE.format(name=name)] += rollouts
        if "temperature" not in sampling:
            self.remarks[_NO_TEMPERATURE] += rollouts
        return sampling

    def _use_engine(self, dumped: Engine, rollouts: int) -> None:
        if dumped is not self._dumped:
            self._dumped = dumped
            self._engine = _overridden(dumped, self._overrides)
            self._trainer = replace(self._trainer, model=self._engine.model)
        if not self._engine.model:
            self.remarks[_NO_MODEL] += rollouts

    def _unique_id(self, name: str, place: str, format: Format) -> str:
        unique = name = name or str(len(self.places) + 1)
        if name in self.places:
            if format.ids_are_given:
                raise RolltapeError(
                    f"{place}: the id {name[:80]!r} is also that of {self.places[name]}. An id pairs a rollout "
                    "across traces, so it must be unique: import a baseline and its candidate separately."
                )
            self.remarks[_NUMBERED] += 1

        while unique in self.places:
            self._repeats[name] += 1
            unique = f"{name}#{self._repeats[name] + 1}"
        self.places[unique] = place
        return unique


def _overridden(engine: Engine, overrides: Engine) -> Engine:
    return replace(engine, **{name: value for name, value in vars(overrides).items() if value})


class _Origin(NamedTuple):
    """Which exported trace a rollout came from, and which of its writers. Any other dump is the first of each."""

    export: int
    writer: int


@dataclass(eq=False)
class _Part:
    """What one writer will hold. Its folder is made only once there is something to store."""

    origin: _Origin
    engine: Engine
    writer: TraceWriter | None = None
    labels: dict[int, str] = field(default_factory=dict)


class _TraceBuilder:
    """Sorts rollouts into a trace's writers, one for each engine that the dump names."""

    def __init__(self, trace: Path, background: Background) -> None:
        self.dropped = Counter[str]()
        # The first notes also cover earlier rollouts, since lines may have been shuffled.
        self.exports: list[TraceNotes] = []
        self.missing_events = 0  # known after `close`
        self._events: dict[_Origin, list[ImportedEvents]] = {}
        self._trace = trace
        self._background = background
        self._parts: dict[tuple[_Origin, str], _Part] = {}  # by origin and engine
        self._open_writers: set[TraceWriter] = set()
        self._last_part: _Part | None = None
        self._waiting: dict[_Part, list[Rollout]] = {}
        self._waiting_rollouts = self._waiting_values = 0

    def add(self, rollout: Rollout, engine: Engine, writer: int, labels: dict[int, str]) -> None:
        part = self._current_part(engine, writer)
        part.labels |= labels

        self._waiting.setdefault(part, []).append(rollout)
        self._waiting_rollouts += 1
        self._waiting_values += len(rollout.prompt_token_ids) + (1 + rollout.top_k) * len(rollout.token_ids)
        if self._waiting_rollouts >= BATCH_ROLLOUTS or self._waiting_values >= BATCH_TOKENS:
            self._flush()

    def add_batch(self, batch: pa.RecordBatch, engine: Engine, writer: int) -> None:
        self._flush()
        self._store(self._current_part(engine, writer), batch)

    def add_events(self, found: ImportedEvents) -> None:
        """They wait until the end, since lines may have been shuffled."""
        self._events.setdefault(self._origin(found.writer), []).append(found)
        if len(self._events) > MAX_WRITERS:
            raise RolltapeError(_TOO_MANY_WRITERS)

    def close(self, config: dict[str, float]) -> None:
        """`config` is what only the whole dump showed of its engines."""
        self._flush()
        notes = {
            _Origin(export, writer): noted
            for export, exported in enumerate(self.exports)
            for writer, noted in enumerate(exported.writers)
        }
        for without_rollouts in sorted({*notes, *self._events} - {part.origin for part in self._parts.values()}):
            self._part(without_rollouts, Engine())

        for part in self._parts.values():
            writer = self._writer(part)
            noted = notes.get(part.origin, WriterNotes(Engine()))

            # What a line says wins: that is where a user corrects the model's name.
            engine = _overridden(noted.engine, part.engine)
            writer.engine = replace(engine, config=engine.config | config)

            apart = [found.batch for found in sorted(self._events.get(part.origin, []), key=attrgetter("first"))]
            writer.add_event_batches(apart)
            self.missing_events += max(noted.event_count - sum(map(len, apart)), 0)

            labels = [Event(0.0, "label", version, {"label": label}) for version, label in sorted(part.labels.items())]
            writer.add_events(noted.events + labels)

            # Each count goes to the first writer that it belongs to.
            writer.write_dropped(dict(self.dropped + Counter(noted.dropped)))
            self.dropped.clear()
            noted.dropped.clear()

            writer.close(noted.finished)
            self._open_writers.discard(writer)

        if replays := [exported.replay for exported in self.exports if exported.replay]:
            update_manifest(self._trace, replay=replays[0])

    def _origin(self, writer: int) -> _Origin:
        return _Origin(max(len(self.exports) - 1, 0), writer)

    def _current_part(self, engine: Engine, writer: int) -> _Part:
        origin = self._origin(writer)
        part = self._last_part
        if not (part and part.engine is engine and part.origin == origin):
            part = self._last_part = self._part(origin, engine)
        return part

    def _part(self, origin: _Origin, engine: Engine) -> _Part:
        part = self._parts.setdefault((origin, repr(engine)), _Part(origin, engine))
        if len(self._parts) > MAX_WRITERS:
            raise RolltapeError(_TOO_MANY_WRITERS)
        part.engine = engine  # equal to the one it had, and the object that the next rollouts bring
        return part

    def _flush(self) -> None:
        for part, rollouts in self._waiting.items():
            self._store(part, to_batch(rollouts))
        self._waiting.clear()
        self._waiting_rollouts = self._waiting_values = 0

    def _store(self, part: _Part, batch: pa.RecordBatch) -> None:
        self._background.run(self._writer(part).add_batch, batch)

    def _writer(self, part: _Part) -> TraceWriter:
        self._background.wait()
        part.writer = part.writer or TraceWriter(self._trace, part.engine)
        if part.writer not in self._open_writers and len(self._open_writers) == _MAX_OPEN_WRITERS:
            self._open_writers.pop().close()
        self._open_writers.add(part.writer)
        return part.writer
