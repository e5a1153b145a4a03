"""Gives each imported rollout its id and what the options supply, and stores both its sides."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from rolltape.traces.engine import LIKELIEST_CUT_OFF, Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.format import Format, Imported, ImportedBatch
from rolltape.traces.importers.record import Record
from rolltape.traces.importers.sink import Sink
from rolltape.traces.rollout import sampling_of, sampling_text
from rolltape.traces.secrets import scrub_name
from rolltape.traces.storage.background import Background
from rolltape.traces.storage.layout import TRAINER

_LABELS = ("id", "request_id", "group", "cache_salt", "unreplayable", "finish_reason")

_NO_TEMPERATURE = "No temperature is known for {rollouts}, and replay and diagnose need it. Pass --temperature."
_NO_MODEL = "No model is named for {rollouts}. Replay needs it, as does view to show text. Pass --model."
_NO_LOGPROBS = "No logprob is known for {rollouts}, so diff has nothing to compare. Have the engine return logprobs."
_OWN_VALUE = "The dump gives another `{name}` than the options for {{rollouts}}, and was followed. Check the option."
_NUMBERED = (
    "Names that repeat were numbered (#2, #3) for {rollouts}. That is right after a restart. "
    "If these files come from different runs, import each run by itself."
)


class Destination:
    def __init__(
        self, trace: Path, sampling: dict[str, Any], engine: Engine, trainer: Engine, background: Background
    ) -> None:
        self.sink, self._trainer_sink = Sink(trace, background), Sink(trace / TRAINER, background)
        self.places: dict[str, str] = {}  # by id
        self.remarks = Counter[str]()  # rollouts, by the warning about them
        self._sampling, self._trainer = sampling, trainer
        self._overrides = {name: value for name, value in vars(engine).items() if value}
        self._engines = (Engine(), engine, replace(trainer, model=engine.model))  # as dumped, and for each side
        self._repeats = Counter[str]()
        self._cut_off = 0.0

    def add(self, found: Imported, record: Record, source: Format) -> None:
        rollout = found.rollout
        for label in _LABELS:
            if text := getattr(rollout, label):
                setattr(rollout, label, scrub_name(text))
        rollout.id = self._unique(rollout.id or str(len(self.places) + 1), record.place, source)
        rollout.sampling = self._completed(rollout.sampling, 1)
        if rollout.unknown is not None and rollout.unknown.all():
            self.remarks[_NO_LOGPROBS] += 1

        engine, trainer = self._described(found.engine, 1)
        if found.notes:
            self.sink.describe(found.notes)
        self.sink.add(rollout, engine, found.writer, found.labels)
        if found.trainer:
            found.trainer.id, found.trainer.sampling = rollout.id, rollout.sampling
            found.trainer.group = found.trainer.group and scrub_name(found.trainer.group)
            self._trainer_sink.add(found.trainer, trainer)
            self._cut_off = max(self._cut_off, found.cut_off)

    def add_batch(self, found: ImportedBatch, places: list[str], source: Format) -> None:
        """As `add` for each row."""
        columns = dict(zip(found.batch.schema.names, found.batch.columns, strict=True))
        for label in _LABELS:
            if columns[label].null_count < len(places):
                columns[label] = [text and scrub_name(text) for text in columns[label].to_pylist()]
        named = zip(columns["id"], places, strict=True)
        columns["id"] = [self._unique(name or str(len(self.places) + 1), place, source) for name, place in named]

        # The seed has a column of its own.
        given = list(zip(columns["sampling"].to_pylist(), columns["seed"].to_pylist(), strict=True))
        has_seed = "seed" in self._sampling
        keys = given if has_seed else [(text, None) for text, _ in given]
        completed = {key: self._completed(sampling_of(*key), count) for key, count in Counter(keys).items()}
        texts = {key: sampling_text(sampling) for key, sampling in completed.items()}
        columns["sampling"] = [texts[key] for key in keys]
        if has_seed:
            columns["seed"] = [completed[key]["seed"] for key in keys]

        engine, _ = self._described(found.engine, len(places))
        self.sink.add_batch(pa.RecordBatch.from_pydict(columns, found.batch.schema), engine, found.writer)

    def close(self) -> list[str]:
        self.sink.close()
        self._trainer_sink.close({LIKELIEST_CUT_OFF: self._cut_off} if self._cut_off else None)
        counts = self.remarks.items()
        return [text.replace("{rollouts}", f"{count:,} rollout{'s' * (count != 1)}") for text, count in counts]

    def _completed(self, own: dict[str, Any], rollouts: int) -> dict[str, Any]:
        sampling = self._sampling | own
        for name, value in self._sampling.items():
            if sampling[name] != value:
                self.remarks[_OWN_VALUE.format(name=name)] += rollouts
        if "temperature" not in sampling:
            self.remarks[_NO_TEMPERATURE] += rollouts
        return sampling

    def _described(self, dumped: Engine, rollouts: int) -> tuple[Engine, Engine]:
        """The engine and the trainer, with what the options say."""
        if dumped is not self._engines[0]:
            engine = replace(dumped, **self._overrides)
            self._engines = dumped, engine, replace(self._trainer, model=engine.model)
        if not self._engines[1].model:
            self.remarks[_NO_MODEL] += rollouts
        return self._engines[1:]

    def _unique(self, name: str, place: str, source: Format) -> str:
        unique = name
        if name in self.places:
            if source.ids_are_given:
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
