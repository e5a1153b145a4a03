"""prime-rl's token_exports/step_N/rank_R.jsonl: each line is one sequence, with both sides' logprobs."""

from collections.abc import Iterator
from pathlib import Path

from rolltape.traces.engine import Engine
from rolltape.traces.importers.episode import Episode, episode_name
from rolltape.traces.importers.format import Dropped, Format, Imported
from rolltape.traces.importers.record import Floats, Record

_ENGINE = Engine(name="vllm")
_NAME_PARTS = {"step": "step", "rank": "rank", "export_sequence_idx": ""}


class PrimeRL(Format):
    name = "prime-rl"

    def recognises(self, record: Record) -> bool:
        return record.has("inference_logprobs")

    def read(self, record: Record, path: Path) -> Iterator[Imported | Dropped]:
        if record.integer("schema_version") not in (None, 1):
            record.fail("schema_version", "is one that this rolltape does not read. Upgrade rolltape")

        token_ids = record.integers("token_ids")
        length = len(token_ids)
        generated = record.flags("loss_mask", length)
        # Tokens that are trained by cross-entropy alone were not sampled, and their logprobs are placeholders.
        if record.has("rl_weights") and None not in record.items("rl_weights")[:1]:
            sampled = record.floats("rl_weights", length).values != 0
            if record.has("ref_kl_weights"):
                sampled |= record.floats("ref_kl_weights", length).values > 0
            generated = generated & sampled

        parts = [f"{prefix}{record.label(name)}" for name, prefix in _NAME_PARTS.items() if record.has(name)]
        episode = Episode(episode_name(*parts), token_ids, generated, record.floats("inference_logprobs", length))
        if record.has("trainer_logprobs"):
            # prime-rl writes null for NaN and for infinities. From the trainer, either is a fault.
            episode.trainer_logprobs = Floats(record.floats("trainer_logprobs", length).values)
        if record.has("entropy"):
            episode.trainer_entropies = record.floats("entropy", length, logprobs=False).values
        yield from episode.rollouts(record, _ENGINE)
