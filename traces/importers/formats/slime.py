"""slime's .pt files: --save-debug-rollout-data, and --save-debug-train-data with the trainer's logprobs too."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.episode import Episode, episode_name
from rolltape.traces.importers.format import HAS_IMAGES, Format, Found
from rolltape.traces.importers.record import Floats, Record
from rolltape.traces.importers.torch_file import TorchFile

_ENGINE = Engine(name="sglang")
_FINISH_REASONS = {"completed": "stop", "truncated": "length", "aborted": "abort", "failed": "error"}
# The train dump names its fields after a batch's columns.
_RENAMED = {"response_lengths": "response_length", "loss_masks": "loss_mask", "sample_index": "index"}
_EVALUATION = re.compile(r"eval_[0-9]")
_PER_TOKEN = ("tokens", "loss_mask", "rollout_log_probs", "log_probs", "entropy")


def slime_records(path: Path, file: BinaryIO) -> Iterator[Record]:
    archive = TorchFile(path, file)
    content = Record(archive.content if isinstance(archive.content, dict) else {}, str(path))
    if not isinstance(content.values.get("samples"), list):
        yield content
        return

    rewards = content.items("raw_reward")
    budget = archive.size
    for number, sample in enumerate(content.children("samples")):
        values = {_RENAMED.get(name, name): value for name, value in sample.values.items()}
        values |= {name: archive.resolve(values.get(name)) for name in _PER_TOKEN}
        values["dump_id"] = content.label("rollout_id")
        values["is_train_dump"] = sample.has("response_lengths")
        values["is_evaluation"] = not values["is_train_dump"] and bool(_EVALUATION.search(path.name))
        # The train dump's own `rewards` are normalised within each group.
        if sample.has("rollout_position") and rewards:
            values["reward"] = rewards[sample.integer("rollout_position", high=len(rewards) - 1) or 0]

        # A pickle can name one long list any number of times, at two bytes each.
        budget -= len(values) + (len(values["tokens"]) if isinstance(values["tokens"], list | np.ndarray) else 0)
        if budget < 0:
            raise RolltapeError(f"{path} repeats the same tokens in many samples, which slime never does.")
        yield Record(values, f"{path}, sample {number}")


class Slime(Format):
    """Holds one step's samples back, since its rollout dump and its train dump each have a part of them."""

    name = "slime"

    def __init__(self) -> None:
        self._step: str | None = None
        self._samples: list[Record] = []
        # Where each sample is that only one of the two dumps has given so far.
        self._unmatched: dict[tuple[Any, ...], int] = {}

    def recognises(self, record: Record) -> bool:
        return record.has("tokens", "response_length")

    def read(self, record: Record, path: Path) -> Iterator[Found]:
        if (step := record.label("dump_id")) is None:
            yield from self._rollouts(record)
            return
        if step != self._step:
            yield from self.finish()
            self._step = step

        is_train = bool(record.values.get("is_train_dump"))
        sample = record.label("index"), bool(record.values.get("is_evaluation")), record.integers("tokens").tobytes()
        if (place := self._unmatched.pop((not is_train, *sample), None)) is None:
            self._unmatched[is_train, *sample] = len(self._samples)
            self._samples.append(record)
        else:
            earlier = self._samples[place]
            self._samples[place] = _merged(earlier, record) if is_train else _merged(record, earlier)

    def finish(self) -> Iterator[Found]:
        samples, self._samples, self._unmatched = self._samples, [], {}
        for record in samples:
            yield from self._rollouts(record)

    def _rollouts(self, record: Record) -> Iterator[Found]:
        token_ids = record.integers("tokens")
        length = record.require("response_length").integer("response_length", high=len(token_ids)) or 0
        response = np.arange(len(token_ids)) >= len(token_ids) - length
        generated = response.copy()
        if record.has("loss_mask"):
            generated[response] = record.flags("loss_mask", length)

        engine, trainer, entropy = (
            record.floats(name, length).spread(response) if record.has(name) else None
            for name in ("rollout_log_probs", "log_probs", "entropy")
        )
        name = episode_name(record.label("dump_id"), record.label("index"))
        episode = Episode(
            f"eval_{name}" if record.values.get("is_evaluation") is True else name,
            token_ids,
            generated,
            engine or Floats.all_unknown(len(token_ids)),
            trainer,
            entropy.values if entropy else None,
            group=record.label("group_index"),
            # With --reward-key it is an object, and the dump does not say which entry counts.
            reward=record.number("reward") if type(record.values.get("reward")) in (int, float) else None,
            finish_reason=_FINISH_REASONS.get(record.text("status") or ""),
            unreplayable=HAS_IMAGES if _has_images(record) else None,
            weight_version=_version(record),
        )
        yield from episode.rollouts(record, _ENGINE)


def _merged(sampled: Record, trained: Record) -> Record:
    """The train dump adds the trainer's side, and the one reward that counts."""
    added = {name: trained.values[name] for name in ("log_probs", "entropy", "reward") if trained.has(name)}
    return sampled.with_values(sampled.values | added)


def _has_images(record: Record) -> bool:
    inputs = record.values.get("multimodal_inputs")
    return record.has("multimodal_train_inputs") or (isinstance(inputs, dict) and any(inputs.values()))


def _version(record: Record) -> int | None:
    """Known only if every request of the sample ran under the same numbered version."""
    labels = {label if isinstance(label, str) else "" for label in record.items("weight_versions")}
    label = labels.pop() if len(labels) == 1 else ""
    return int(label) if label.isdecimal() and len(label) < 10 else None
