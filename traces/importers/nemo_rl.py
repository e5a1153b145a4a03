"""NeMo-RL's train_data_step{N}.jsonl: each line is a padded batch of one, with both sides' logprobs."""

from collections.abc import Iterator
from pathlib import Path

from rolltape.traces.engine import Engine
from rolltape.traces.importers.episode import Episode
from rolltape.traces.importers.format import Dropped, Format, Imported
from rolltape.traces.importers.record import Record

_ENGINE = Engine()  # NeMo-RL has several back ends, and the dump does not name one


class NemoRL(Format):
    name = "NeMo-RL"

    def recognises(self, record: Record) -> bool:
        return record.has("generation_logprobs")

    def read(self, record: Record, path: Path) -> Iterator[Imported | Dropped]:
        record = _unbatched(record)
        token_ids = record.integers("token_ids")
        padded = len(token_ids)
        generated = record.flags("token_loss_mask", padded).copy()
        if record.has("input_lengths"):
            generated[record.integer("input_lengths", high=padded) :] = False
        trainer = record.floats("prev_logprobs", padded) if record.has("prev_logprobs") else None
        # With force_on_policy_ratio the trainer computes none, and the dump holds zeros.
        if trainer and not trainer[0].any():
            trainer = None
        # With dynamic sampling, `rewards` also covers samples that were left out, and does not line up.
        reward = record.number("filtered_rewards" if record.has("filtered_rewards") else "rewards")
        name = "/".join(filter(None, [path.name.partition(".")[0].removeprefix("train_data_"), record.label("idx")]))
        episode = Episode(token_ids, generated, record.floats("generation_logprobs", padded), trainer)
        yield from episode.rollouts(record, name, _ENGINE, reward=reward)


def _unbatched(record: Record) -> Record:
    values = dict(record.values)
    for name in ("token_ids", "token_loss_mask", "generation_logprobs", "prev_logprobs"):
        if len(batch := record.items(name)) == 1 and isinstance(batch[0], list):
            values[name] = batch[0]
    for name in ("input_lengths", "rewards", "filtered_rewards"):
        if hasattr(values.get(name), "__len__") and len(batch := record.items(name)) == 1:
            values[name] = batch[0]
    return Record(values, record.place, record.prefix)
