"""Reads the rollouts in the journal of an unfinished trace, of any format."""

import json
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from rolltape.traces import frames
from rolltape.traces.assembly import Assembly
from rolltape.traces.columns import flat_values, lists_of
from rolltape.traces.errors import DamagedTraceError
from rolltape.traces.journal import DTYPES, ENDS, STARTS, End, Steps, runs_of
from rolltape.traces.schema import JOURNAL_FILE, START_FIELDS, TOKEN_FIELDS, TOP_FIELDS

_FORMAT_1_FILE = "journal.arrows.zst"
JOURNAL_FILES = (JOURNAL_FILE, _FORMAT_1_FILE)
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, pa.ArrowException)
_FORMAT_1 = pa.schema(
    [
        ("stored", pa.int64()),
        ("starts", pa.list_(pa.struct([*STARTS, START_FIELDS[-1]]))),
        ("ends", pa.list_(ENDS)),
        ("keys", pa.list_(pa.int32())),
        ("versions", pa.list_(pa.int32())),
        *TOKEN_FIELDS,
        *TOP_FIELDS,
    ]
)


def read_journal(journal: pa.NativeFile, name: str) -> tuple[pa.RecordBatch, int]:
    """Its rollouts, and how many were in segments when it began."""
    try:
        if name.endswith(_FORMAT_1_FILE):
            decoded = list(map(_decode_format_1, frames.read_all(journal, name, _FORMAT_1)))
        else:
            decoded = list(map(Steps.decode, frames.contents(journal, name)))
        if not decoded:
            raise DamagedTraceError(name, "is cut short")
        assembly = Assembly([steps for steps, _ in decoded])
        keys = sorted(assembly.started)
        # A shared prompt is stored once, so a small file can ask for any amount of memory.
        if 4 * assembly.sizes(keys).sum() > frames.MAX_FRAME_BYTES:
            raise DamagedTraceError(name, "holds more than 2 GiB of tokens")
        return assembly.batch(keys), decoded[0][1]
    except _MALFORMED as error:
        raise DamagedTraceError(name, "holds invalid steps") from error


def has_unknown_columns(path: Path) -> bool:
    """Whether a later release wrote this journal, with more for each token than `read_journal` returns."""
    if path.name == _FORMAT_1_FILE:
        return False
    with suppress(DamagedTraceError, *_MALFORMED), pa.OSFile(str(path)) as journal:
        headers = (json.loads(frame[: frame.index(b"\n")]) for frame in frames.contents(journal, str(path)))
        return any(header["tokens"].keys() - DTYPES.keys() for header in headers)
    return False


def _decode_format_1(batch: pa.RecordBatch) -> tuple[Steps, int]:
    keys, versions = flat_values(batch["keys"]), flat_values(batch["versions"])
    tokens = {name: flat_values(batch[name]) for name in DTYPES if len(keys) and not batch[name].null_count}
    for name in tokens.keys() & {column.name for column in TOP_FIELDS}:
        tokens[name] = tokens[name].reshape(len(keys), -1)
    *columns, prompts = batch["starts"].flatten().flatten()
    steps = Steps(
        list(zip(*(column.to_pylist() for column in columns), strict=True)),
        [prompt.tobytes() for prompt in lists_of(prompts)],
        [End(**end) for end in batch["ends"].flatten().to_pylist()],
        runs_of(keys, versions),
        tokens,
    )
    return steps, batch["stored"][0].as_py()
