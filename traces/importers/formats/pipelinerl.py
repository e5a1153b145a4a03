"""PipelineRL's streams/actor/…/0.jsonl: each line is one group, a list of TrainingText."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rolltape.traces.engine import Engine
from rolltape.traces.importers.episode import Episode, episode_name
from rolltape.traces.importers.format import HAS_IMAGES, Format, Found, Imported
from rolltape.traces.importers.record import Record

_MASKED = -100
_ENGINE = Engine(name="vllm")
_FINISH_REASONS = {True: "stop", False: "length", None: None}


class PipelineRL(Format):
    name = "PipelineRL"

    def __init__(self) -> None:
        self._step_sizes: dict[Path, int | None] = {}  # by dump

    def recognises(self, record: Record) -> bool:
        return record.has("input_ids", "labels") and not record.values.keys().isdisjoint({"logprobs", "n_predicted"})

    def read(self, record: Record, path: Path) -> Iterator[Found]:
        token_ids = record.integers("input_ids")
        generated = record.integers("labels", len(token_ids), low=_MASKED) != _MASKED
        logprobs = record.floats("logprobs", int(generated.sum())).spread(generated)

        metadata = record.child("metadata")
        group = record.label("group_id")
        # The version when the rollout began: the dump does not say where a later update fell.
        version = metadata.integer("model_version")
        episode = Episode(
            episode_name(group, metadata.label("rollout_index"), metadata.label("step_index")),
            token_ids,
            generated,
            logprobs,
            group=group,
            reward=record.number("reward"),
            finish_reason=_FINISH_REASONS[record.flag("finished")],
            unreplayable=HAS_IMAGES if record.has("visual_features") else None,
            weight_version=version,
        )

        for found in episode.rollouts(record, _ENGINE):
            if isinstance(found, Imported) and version is not None:
                found.labels = self._labels(version, path)
            yield found

    def _labels(self, version: int, path: Path) -> dict[int, str]:
        """A version counts the samples trained on, and a checkpoint is named by its step."""
        if path not in self._step_sizes:
            self._step_sizes[path] = _samples_per_step(path)
        size = self._step_sizes[path]
        return {version: str(version // size)} if size and version % size == 0 else {}


def _samples_per_step(dump: Path) -> int | None:
    """From the summary that the trainer leaves beside the streams."""
    for streams in (folder for folder in dump.absolute().parents if folder.name == "streams"):
        with suppress(OSError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
            summary = json.loads((streams.parent / "finetune" / "summary.json").read_bytes())
            size, left_over = divmod(summary["samples"], summary["completed_steps"])
            return None if left_over else int(size)
    return None
