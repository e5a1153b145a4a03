"""The formats that `import` reads. A new one is a module here with a `Format`, and an entry in `all_formats`."""

from collections.abc import Mapping, Sequence
from typing import Any

from rolltape.traces.importers.format import RECORD_INSTEAD, Format, NoRolloutsError
from rolltape.traces.importers.formats.http_log import BatchInput, BatchOutput, HttpLog
from rolltape.traces.importers.formats.nemo_gym import NemoGym
from rolltape.traces.importers.formats.nemo_rl import NemoRL
from rolltape.traces.importers.formats.pipelinerl import PipelineRL
from rolltape.traces.importers.formats.plain import REQUIRED, Plain
from rolltape.traces.importers.formats.prime_rl import PrimeRL
from rolltape.traces.importers.formats.slime import Slime
from rolltape.traces.importers.record import Record

# By the fields of verl's rollout_data_dir, TRL's completions, NeMo-RL's validation dumps and chat logs.
_TEXT_ONLY = ({"input", "output"}, {"prompt", "completion"}, {"prompt", "response"}, {"content"}, {"messages"})


def all_formats(sampling: Mapping[str, Any]) -> list[Format]:
    """In the order in which they are tried. `sampling` is what the user gave for rollouts that lack it."""
    batch_input = BatchInput()
    return [
        NemoRL(sampling),
        NemoGym(),
        PrimeRL(),
        Plain(),
        PipelineRL(),
        HttpLog(),
        batch_input,
        BatchOutput(batch_input),
        Slime(),
    ]


def recognise(first: Record, formats: Sequence[Format]) -> Format:
    """Tells a file's format from its first record, or says why it cannot be imported."""
    for known in formats:
        if known.recognises(first):
            return known

    if "token_ids" not in first.values and any(first.has(*names) for names in _TEXT_ONLY):
        raise NoRolloutsError(
            f"{first.place} holds text but no token ids. Text cannot be replayed: it may tokenize differently from "
            f"what the engine sampled. {RECORD_INSTEAD}"
        )

    found = ", ".join(name[:30] for name in list(first.values)[:12]) or "none"
    missing = [name for name in REQUIRED if not first.has(name)]
    raise NoRolloutsError(
        f"{first.place} is in no format that rolltape reads. Its fields: {found}. "
        f"As plain JSONL it lacks {', '.join(missing)}."
    )
