"""NeMo-RL's train_data_step{N}.jsonl: each line is a padded batch of one, with both sides' logprobs."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rolltape.traces.columns import Array
from rolltape.traces.engine import Engine
from rolltape.traces.importers.episode import Episode, episode_name
from rolltape.traces.importers.format import Format, Found, Imported, Remark
from rolltape.traces.importers.record import Floats, Record

_ENGINE = Engine()  # NeMo-RL has several back ends, and the dump does not name one
# A token that top-p or top-k can cut off is not the likeliest, so it holds at most half of the probability.
_LIKELIEST_ABOVE = math.log(0.5)
# NeMo-RL's guide takes a token_mult_prob_error above this for a fault.
_HEALTHY_ERROR = 1.05

_CUT_OFF = Remark(
    "NeMo-RL wrote 0 for tokens outside the trainer's top-p or top-k in {rollouts}. They are stored as unknown. "
    "Pass the run's setting, as in --set top_p=0.9, which replay and diagnose need."
)
_NOT_SCORED = Remark(
    "NeMo-RL wrote only zeros as the trainer's logprobs of {rollouts}. To compare the trainer with the engine, "
    "run it without force_on_policy_ratio."
)
_MASKED_MISMATCH = Remark(
    f"The token_mult_prob_error is above {_HEALTHY_ERROR} in {{rollouts}} that NeMo-RL masked out of its loss, "
    "and that diff therefore leaves out. Replay the engine's trace to see which side is at fault."
)


class NemoRL(Format):
    name = "NeMo-RL"

    def __init__(self, sampling: Mapping[str, Any]) -> None:
        self._cuts_off = sampling.get("top_p", 1) < 1 or sampling.get("top_k", 0) > 0
        self._keeps_all = "top_p" in sampling and not self._cuts_off

    def recognises(self, record: Record) -> bool:
        return record.has("generation_logprobs")

    def read(self, record: Record, path: Path) -> Iterator[Found]:
        record = _unbatched(record)
        episode = self._episode(record, path)
        is_masked = _weight(record) == 0
        if record.has("prev_logprobs") and not episode.trainer_logprobs and not is_masked:
            yield _NOT_SCORED

        for found in episode.rollouts(record, _ENGINE):
            if isinstance(found, Imported) and found.trainer:
                if is_masked:
                    if _error(found.rollout.logprobs, found.trainer.logprobs) > _HEALTHY_ERROR:
                        yield _MASKED_MISMATCH
                    found.trainer = None
                elif found.trainer.unknown is not None and not self._cuts_off:
                    found.cut_off = _likeliest_cut_off(found.rollout.logprobs[found.trainer.unknown])
                    yield _CUT_OFF
            yield found

    def _episode(self, record: Record, path: Path) -> Episode:
        token_ids = record.integers("token_ids")
        padded = len(token_ids)
        generated = record.flags("token_loss_mask", padded).copy()
        if record.has("input_lengths"):
            generated[record.integer("input_lengths", high=padded) :] = False

        step = path.name.partition(".")[0].removeprefix("train_data_")
        engine = record.floats("generation_logprobs", padded)
        episode = Episode(episode_name(step, record.label("idx")), token_ids, generated, engine)
        # With dynamic sampling, `rewards` also covers samples that were left out, and does not line up.
        episode.reward = record.number("filtered_rewards" if record.has("filtered_rewards") else "rewards")

        # With force_on_policy_ratio the trainer computes none, and the dump holds zeros.
        if record.has("prev_logprobs") and (trainer := record.floats("prev_logprobs", padded)).values.any():
            episode.trainer_logprobs = self._without_placeholders(trainer, engine.values, generated)
        return episode

    def _without_placeholders(self, trainer: Floats, engine: Array, generated: Array) -> Floats:
        """NeMo-RL writes 0 for -inf. A true 0, of a token that was the only one kept, is likely for the engine too."""
        values, unknown = trainer
        placeholders = (values == 0) & (engine < _LIKELIEST_ABOVE) & generated
        if self._keeps_all or not placeholders.any():
            return trainer
        if self._cuts_off:
            return Floats(np.where(placeholders, np.float32(-np.inf), values), unknown)

        # Without the setting, a comparison could not tell the edge of the kept set from a fault.
        unknown = placeholders if unknown is None else placeholders | unknown
        return Floats(np.where(placeholders, np.float32(np.nan), values), unknown)


def _likeliest_cut_off(logprobs: Array) -> float:
    lowered = np.minimum(logprobs, _LIKELIEST_ABOVE)
    return float(np.exp(np.nan_to_num(lowered, nan=-np.inf).max(initial=-np.inf)))


def _weight(record: Record) -> float | None:
    mask = record.values.get("sample_loss_mask")
    return float(mask) if isinstance(mask, bool) else record.number("sample_loss_mask")


@np.errstate(over="ignore", invalid="ignore")
def _error(engine: Array, trainer: Array) -> float:
    sizes = np.abs(trainer - engine)
    sizes = sizes[np.isfinite(sizes)]
    return float(np.exp(sizes).mean()) if len(sizes) else 1.0


def _unbatched(record: Record) -> Record:
    values = dict(record.values)
    for name in ("token_ids", "token_loss_mask", "generation_logprobs", "prev_logprobs"):
        if len(batch := record.items(name)) == 1 and isinstance(batch[0], list):
            values[name] = batch[0]
    for name in ("input_lengths", "rewards", "filtered_rewards", "sample_loss_mask"):
        if hasattr(values.get(name), "__len__") and len(batch := record.items(name)) == 1:
            values[name] = batch[0]
    return record.with_values(values)
