"""Reads the journal of format 1: an Arrow file with a row a frame, and a key and a weight version for each token."""

import pyarrow as pa

from rolltape.traces.columns import flat_values
from rolltape.traces.journal import DTYPES, ENDS, STARTS, End, Steps, runs_of
from rolltape.traces.schema import START_FIELDS, TOKEN_FIELDS, TOP_FIELDS

FILE = "journal.arrows.zst"
SCHEMA = pa.schema(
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


def decode(batch: pa.RecordBatch) -> tuple[Steps, int]:
    keys, versions = flat_values(batch["keys"]), flat_values(batch["versions"])
    tokens = {name: flat_values(batch[name]) for name in DTYPES if len(keys) and not batch[name].null_count}
    for name in tokens.keys() & {column.name for column in TOP_FIELDS}:
        tokens[name] = tokens[name].reshape(len(keys), -1)
    *columns, prompts = batch["starts"].flatten().flatten()
    steps = Steps(
        list(zip(*(column.to_pylist() for column in columns), strict=True)),
        [prompt.values.to_numpy().tobytes() for prompt in prompts],
        [End(**end) for end in batch["ends"].flatten().to_pylist()],
        runs_of(keys, versions),
        tokens,
    )
    return steps, batch["stored"][0].as_py()
