"""`export`: a whole trace as one JSONL or Parquet file, which `import` reads back without loss."""

import gzip
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from rolltape.traces.columns import Array, flat_values, lists_of, offsets_of, unknown_of
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.format.schema import ROLLOUTS
from rolltape.traces.importers.record import HTTP_MINUS_INFINITY
from rolltape.traces.reader import Source, Trace
from rolltape.traces.rollout import sampling_of
from rolltape.traces.storage.background import Background
from rolltape.traces.storage.output import new_file

_SUFFIXES = (".jsonl", ".jsonl.zst", ".jsonl.gz", ".parquet")
# Every row names its engine, so that any selection of rows can be imported. `trace` is on the first of them alone.
_SHARED = [("model", pa.string()), ("engine", pa.string()), ("writer", pa.int32()), ("trace", pa.string())]
# `exact` tells import that a logprob of -9999 is that number, and no stand-in for -inf.
_PARQUET = pa.schema([*ROLLOUTS, *_SHARED, ("exact", pa.bool_())])

# More events than this follow the rollouts in rows of their own, so that no row is too long to import.
MAX_INLINE_EVENT_BYTES = 32 * 2**20
_EVENT_ROW_BYTES = 2**17

_AS_THEY_ARE = ("group", "cached_tokens", "finish_reason", "request_id", "cache_salt", "unreplayable")
_INTEGER_LISTS = ("ranks", "picked_ids", "preempted_at")
# orjson writes null for all that is not finite. Doubles that no float32 reaches stand in, and are then spelled out.
_STAND_INS = {"nan": 1e301, "neginf": -1e300, "posinf": 1e300}
_SPELLINGS = list(zip(map(orjson.dumps, _STAND_INS.values()), (b"NaN", b"-Infinity", b"Infinity"), strict=True))
_AS_A_LINE = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE

# By field, each row's value; None leaves the field out.
_Columns = dict[str, list[Any]]


class _Part(NamedTuple):
    """Rollouts."""

    batch: pa.RecordBatch
    shared: dict[str, Any]  # the fields of _SHARED, which are the same in all its rows


class _EventRows(NamedTuple):
    """One writer's events, in rows that hold no rollout."""

    writer: int
    notes: list[str]  # each row's `trace`, as JSON


def export(
    trace: Trace | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    force: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Writes `trace` in the format that the name of `output` ends in. The file appears whole or not at all."""
    trace = trace if isinstance(trace, Trace) else Trace(trace)
    output = Path(output)
    if not output.name.lower().endswith(_SUFFIXES):
        raise RolltapeError(f"cannot tell the format from the name {output}. End it in {', '.join(_SUFFIXES)}.")

    with new_file(output, force) as draft:
        write = _write_parquet if draft.suffix == ".parquet" else _write_jsonl
        is_inline = sum(source.event_table.nbytes for source in trace.sources) <= MAX_INLINE_EVENT_BYTES
        write(_parts(trace, _notes(trace, is_inline), progress), [] if is_inline else _event_rows(trace), draft)


def _parts(trace: Trace, notes: dict[str, Any] | None, progress: Callable[[int, int], None] | None) -> Iterator[_Part]:
    numbers = {source: number for number, source in enumerate(trace.sources)} if len(trace.sources) > 1 else {}
    done, total = 0, trace.token_count

    for chunk in trace.chunks:
        batch = trace.read(chunk)
        engine = chunk.source.engine
        shared = {"model": engine.model, "engine": _brief(engine) or None, "writer": numbers.get(chunk.source)}
        if notes and len(batch):
            yield _Part(batch[:1], shared | {"trace": notes})
            batch, notes = batch[1:], None
        if len(batch):
            yield _Part(batch, shared)

        done += chunk.tokens
        if progress:
            progress(done, total)


def _notes(trace: Trace, with_events: bool) -> dict[str, Any] | None:
    """What the trace holds besides its rollouts, if anything."""
    if not trace.replay and all(map(_is_told_by_lines, trace.sources)):
        return None

    writers = []
    for source in trace.sources:
        writer = {"engine": asdict(source.engine), "finished": source.finished, "dropped": source.dropped}
        if with_events:
            writers.append(writer | {"events": list(map(vars, source.events))})
        else:
            writers.append(writer | {"event_count": len(source.event_table)})
    return {"writers": writers, "replay": trace.replay}


def _event_rows(trace: Trace) -> Iterator[_EventRows]:
    for number, source in enumerate(trace.sources):
        if events := _event_texts(source.event_table):
            row_of_each = offsets_of(np.fromiter(map(len, events), np.int64))[:-1] // _EVENT_ROW_BYTES
            firsts = np.unique(row_of_each, return_index=True)[1].tolist()
            spans = pairwise([*firsts, len(events)])
            notes = [f'{{"first_event":{first},"events":[{",".join(events[first:end])}]}}' for first, end in spans]
            yield _EventRows(number, notes)


def _event_texts(table: pa.Table) -> list[str]:
    """The details are JSON already. A line break in them can only be white space."""
    quoted = cache(json.dumps)
    texts = []
    for time, kind, version, details in zip(*(column.to_pylist() for column in table.columns), strict=True):
        text = f'{{"time":{json.dumps(time)},"kind":{quoted(kind)},"weight_version":{version},"details":{details}}}'
        texts.append(text.replace("\n", " "))
    return texts


def _is_told_by_lines(source: Source) -> bool:
    brief = Engine(model=source.engine.model, **_brief(source.engine))
    return source.finished and not source.dropped and not source.event_counts and source.engine == brief


def _brief(engine: Engine) -> dict[str, Any]:
    return {name: value for name in ("name", "version", "dtype", "logprobs_mode") if (value := getattr(engine, name))}


def _write_parquet(parts: Iterable[_Part], events: Iterable[_EventRows], path: Path) -> None:
    import pyarrow.parquet as pq  # slow to import

    texts = [column.name for column in _PARQUET if column.type == pa.string() and not column.name.endswith("id")]
    options = {"use_dictionary": texts, "write_statistics": False, "write_page_checksum": True}
    with pq.ParquetWriter(path, _PARQUET, compression="zstd", **options) as file, Background() as background:
        for batch, shared in parts:
            for name, kind in _SHARED:
                value = json.dumps(shared[name]) if isinstance(shared.get(name), dict) else shared.get(name)
                batch = batch.append_column(name, pa.repeat(pa.scalar(value, kind), len(batch)))
            background.run(file.write_batch, batch.append_column("exact", pa.repeat(True, len(batch))))

        for writer, notes in events:
            rows = [{"writer": writer, "trace": text} for text in notes]
            background.run(file.write_batch, pa.RecordBatch.from_pylist(rows, _PARQUET))


def _write_jsonl(parts: Iterable[_Part], events: Iterable[_EventRows], path: Path) -> None:
    # Arrow would gzip at the highest level, which takes ten times as long.
    with (
        gzip.open(path, "wb", 1) if path.suffix == ".gz" else pa.output_stream(path) as file,
        Background() as background,
    ):
        for batch, shared in parts:
            background.run(file.write, b"".join(_lines(batch, shared)))

        for writer, notes in events:
            background.run(file.write, "".join(f'{{"writer":{writer},"trace":{text}}}\n' for text in notes).encode())


def _lines(batch: pa.RecordBatch, shared: dict[str, Any]) -> Iterator[bytes]:
    """Column by column, since rollouts may be short and many."""
    columns = _columns(batch)
    columns |= {name: [_json(value)] * len(batch) for name, value in shared.items() if value is not None}

    for row in zip(*columns.values(), strict=True):
        line = {name: value for name, value in zip(columns, row, strict=True) if value is not None}
        yield orjson.dumps(line, option=_AS_A_LINE)


def _columns(batch: pa.RecordBatch) -> _Columns:
    def used(*names: str) -> list[str]:
        return [name for name in names if batch[name].null_count < len(batch)]

    columns = {"id": batch["id"].to_pylist()}
    columns |= {name: lists_of(batch[name]) for name in ("prompt_token_ids", "token_ids")}
    columns["logprobs"] = _floats(batch["logprobs"])
    columns |= _tops(batch) if used("top_ids") else {}
    columns |= {name: _floats(batch[name]) for name in used("entropies")}
    columns |= _versions(batch) if used("versions") else {}
    columns |= {name: batch[name].to_pylist() for name in used(*_AS_THEY_ARE)}
    columns |= {name: lists_of(batch[name]) for name in used(*_INTEGER_LISTS)}

    sampling = cache(lambda text, seed: _json(values) if (values := sampling_of(text, seed)) else None)
    columns["sampling"] = list(map(sampling, batch["sampling"].to_pylist(), batch["seed"].to_pylist()))
    for name in used("lora"):
        columns[name] = [text and _json(json.loads(text)) for text in batch[name].to_pylist()]
    for name in used("reward", "time"):
        columns[name] = [n if n is None or math.isfinite(n) else _json(n) for n in batch[name].to_pylist()]
    return columns


def _json(value: Any) -> orjson.Fragment:
    """Python's encoder keeps NaN and Infinity."""
    return orjson.Fragment(json.dumps(value, separators=(",", ":")))


def _floats(column: pa.ListArray) -> list[Any]:
    doubles = column.cast(pa.list_(pa.float64()))
    if _are_ordinary(flat_values(column)):
        return lists_of(doubles)
    rows = zip(lists_of(doubles), unknown_of(column), strict=True)
    return [None if values is None else orjson.Fragment(_numbers(values, unknown)) for values, unknown in rows]


def _versions(batch: pa.RecordBatch) -> _Columns:
    versions = batch["versions"].to_pylist()
    columns = {"weight_version": [spans[0] if spans else None for spans in versions]}
    for name, values in (("versions", versions), ("version_starts", lists_of(batch["version_starts"]))):
        columns[name] = [None if v is None or len(v) == 1 else row for v, row in zip(versions, values, strict=True)]
    return columns


def _tops(batch: pa.RecordBatch) -> _Columns:
    rows = zip(batch["top_k"].to_pylist(), lists_of(batch["top_ids"]), lists_of(batch["top_logprobs"]), strict=True)
    tops = [_top(ids.reshape(-1, k), logprobs.reshape(-1, k)) if k else {} for k, ids, logprobs in rows]
    return {name: [top.get(name) for top in tops] for name in ("top_logprobs", "top_width")}


def _top(ids: Array, logprobs: Array) -> dict[str, Any]:
    # Ids go through as doubles, in one array with the logprobs. Only an id is ever followed by a comma.
    text = _numbers(np.stack([ids, logprobs], axis=2, dtype=np.float64)).replace(b".0,", b",")
    if ids.size and ids.min() >= 0:
        return {"top_logprobs": orjson.Fragment(text)}
    unpadded = text.replace(b",[-1,-Infinity]", b"").replace(b"[-1,-Infinity]", b"")
    return {"top_logprobs": orjson.Fragment(unpadded), "top_width": ids.shape[1]}


def _are_ordinary(values: Array) -> bool:
    """An unknown value is NaN here, and so is not."""
    return bool(HTTP_MINUS_INFINITY < values.min(initial=0) <= values.max(initial=0) < np.inf)


def _numbers(values: Array, unknown: Array | None = None) -> bytes:
    if _are_ordinary(values):
        return orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY) if values.size else b"[]"

    values = np.nan_to_num(values, **_STAND_INS)  # type: ignore[call-overload]
    # A true -9999 must not read back as -inf: the next double is the same float32.
    values[values == HTTP_MINUS_INFINITY] = np.nextafter(HTTP_MINUS_INFINITY, 0)
    if unknown is not None:
        values[unknown] = np.nan

    text = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
    for stand_in, spelling in _SPELLINGS:
        text = text.replace(stand_in, spelling)
    return text
