"""Tells a file's format from its name and its first record, or says why it cannot be imported."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.format import Format
from rolltape.traces.importers.formats.http_log import BatchInput, BatchOutput, HttpLog
from rolltape.traces.importers.formats.nemo_gym import NemoGym
from rolltape.traces.importers.formats.nemo_rl import NemoRL
from rolltape.traces.importers.formats.pipelinerl import PipelineRL
from rolltape.traces.importers.formats.plain import Plain
from rolltape.traces.importers.formats.prime_rl import PrimeRL
from rolltape.traces.importers.formats.slime import Slime, slime_records
from rolltape.traces.importers.jsonl import Lines, json_stretches
from rolltape.traces.importers.parquet import parquet_records
from rolltape.traces.importers.record import Record

_RECORD_INSTEAD = "Record the job instead: rolltape record -o TRACE -- COMMAND"
# By the fields of verl's rollout_data_dir, TRL's completions, NeMo-RL's validation dumps and chat logs.
_TEXT_ONLY = ({"input", "output"}, {"prompt", "completion"}, {"prompt", "response"}, {"content"}, {"messages"})

_ARCHIVES = (".zip", ".tar", ".tgz", ".tzst", ".txz", ".tbz2", ".7z", ".rar")
_OTHER_CODECS = (".bz2", ".xz", ".lz4")


class NoRolloutsError(RolltapeError):
    """A sound file that holds something else. In a folder, it is passed over."""


def all_formats(sampling: Mapping[str, Any]) -> list[Format]:
    """`sampling` is what the user gave for rollouts that lack it."""
    inputs = BatchInput()
    trainers = [NemoRL(sampling), NemoGym(), PrimeRL()]
    return [*trainers, Plain(), PipelineRL(), HttpLog(), inputs, BatchOutput(inputs), Slime()]


def contents(path: Path, file: BinaryIO) -> Iterator[Record | Lines]:
    suffix = path.suffix.lower()
    if suffix in _ARCHIVES or path.stem.lower().endswith(".tar"):
        raise RolltapeError(f"{path} is an archive. Unpack it, and import the folder.")
    if suffix in _OTHER_CODECS:
        raise RolltapeError(f"{path} is compressed, and only .gz and .zst are read as they are. Decompress it first.")
    if suffix in (".pkl", ".pickle", ".bin"):
        raise NoRolloutsError(f"{path} is a pickle, and of those only slime's .pt files are read. {_RECORD_INSTEAD}")
    if suffix == ".parquet":
        return parquet_records(path, file)
    return slime_records(path, file) if suffix == ".pt" else json_stretches(path, file)


def recognise(first: Record, formats: Sequence[Format]) -> Format:
    for known in formats:
        if known.recognises(first):
            return known
    if "token_ids" not in first.values and any(first.has(*names) for names in _TEXT_ONLY):
        raise NoRolloutsError(
            f"{first.place} holds text but no token ids. Text cannot be replayed: it may tokenize differently from "
            f"what the engine sampled. {_RECORD_INSTEAD}"
        )
    found = ", ".join(name[:30] for name in list(first.values)[:12]) or "none"
    missing = [name for name in ("prompt_token_ids", "token_ids", "logprobs") if not first.has(name)]
    raise NoRolloutsError(
        f"{first.place} is in no format that rolltape reads. Its fields: {found}. "
        f"As plain JSONL it lacks {', '.join(missing)}."
    )
