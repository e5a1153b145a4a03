"""PipelineRL's streams/actor/…/0.jsonl: each line is one group, a list of TrainingText."""

from collections.abc import Iterator
from pathlib import Path

from rolltape.traces.engine import Engine
from rolltape.traces.importers.episode import HAS_IMAGES, Episode, spread
from rolltape.traces.importers.format import Dropped, Format, Imported, one_version
from rolltape.traces.importers.record import Record

_MASKED = -100
_ENGINE = Engine(name="vllm")


class PipelineRL(Format):
    name = "PipelineRL"

    def recognises(self, record: Record) -> bool:
        return record.has("input_ids", "labels") and not record.values.keys().isdisjoint({"logprobs", "n_predicted"})

    def read(self, record: Record, path: Path) -> Iterator[Imported | Dropped]:
        token_ids = record.integers("input_ids")
        generated = record.integers("labels", len(token_ids), low=_MASKED) != _MASKED
        logprobs = spread(record.floats("logprobs", int(generated.sum())), generated)
        metadata, group = record.child("metadata"), record.label("group_id")
        parts = [group, metadata.label("rollout_index"), metadata.label("step_index")]
        finished = record.typed("finished", "true or false", bool)
        yield from Episode(token_ids, generated, logprobs).rollouts(
            record,
            "/".join(filter(None, parts)) or "rollout",
            _ENGINE,
            group=group,
            reward=record.number("reward"),
            finish_reason=None if finished is None else "stop" if finished else "length",
            unreplayable=HAS_IMAGES if record.has("visual_features") else None,
            # The version when the rollout began: the dump does not say where a later update fell.
            **one_version(metadata.integer("model_version")),
        )
