"""Gives each imported rollout its id and what the options supply, and stores both its sides."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.format import Format, Imported
from rolltape.traces.importers.record import Record
from rolltape.traces.importers.sink import Sink
from rolltape.traces.secrets import scrub_name
from rolltape.traces.trainer import TRAINER

_LABELS = ("id", "request_id", "group", "cache_salt", "unreplayable", "finish_reason")


class Destination:
    def __init__(self, trace: Path, sampling: dict[str, Any], engine: Engine, trainer: Engine) -> None:
        self.sink, self._trainer_sink = Sink(trace), Sink(trace / TRAINER)
        self.places: dict[str, str] = {}  # by id
        self._sampling, self._trainer = sampling, trainer
        self._overrides = {name: value for name, value in vars(engine).items() if value}
        self._engines = (Engine(), engine, replace(trainer, model=engine.model))  # as dumped, and for each side
        self._repeats = Counter[str]()
        self._remarks = Counter[str]()

    def add(self, found: Imported, record: Record, source: Format) -> None:
        rollout = found.rollout
        for label in _LABELS:
            if text := getattr(rollout, label):
                setattr(rollout, label, scrub_name(text))
        rollout.id = self._unique(rollout.id or str(len(self.places) + 1), record, source)
        rollout.sampling = self._sampling | rollout.sampling
        if not self._sampling.items() <= rollout.sampling.items():
            self._remarks["have sampling parameters of their own, which were kept"] += 1
        if found.engine is not self._engines[0]:
            engine = replace(found.engine, **self._overrides)
            self._engines = found.engine, engine, replace(self._trainer, model=engine.model)
        if found.notes:
            self.sink.describe(found.notes)
        self.sink.add(rollout, self._engines[1], found.writer)
        if found.trainer:
            found.trainer.id, found.trainer.sampling = rollout.id, rollout.sampling
            found.trainer.group = found.trainer.group and scrub_name(found.trainer.group)
            self._trainer_sink.add(found.trainer, self._engines[2])
        if "temperature" not in rollout.sampling:
            self._remarks["have no temperature, which replay and diagnose need: pass --temperature"] += 1
        if not self._engines[1].model:
            self._remarks["name no model, which replay needs, as does view to show text: pass --model"] += 1
        if rollout.unknown is not None:
            self._remarks["have unknown logprobs"] += 1

    def close(self) -> list[str]:
        self.sink.close()
        self._trainer_sink.close()
        return [f"{count:,} rollouts {remark}." for remark, count in self._remarks.items()]

    def _unique(self, name: str, record: Record, source: Format) -> str:
        if name in self.places and source.ids_are_given:
            raise RolltapeError(
                f"{record.place}: the id {name[:80]!r} is also that of {self.places[name]}. An id pairs a rollout "
                "across traces, so it must be unique: import a baseline and its candidate separately."
            )
        unique = name
        while unique in self.places:
            self._repeats[name] += 1
            unique = f"{name}#{self._repeats[name] + 1}"
        if unique != name:
            self._remarks["have the same name as an earlier one, and were numbered (#2, #3)"] += 1
        self.places[unique] = record.place
        return unique
