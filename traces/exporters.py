"""`export`: a whole trace as one JSONL or Parquet file, which `import` reads back without loss."""

import gzip
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from rolltape.traces.columns import Array
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.record import HTTP_MINUS_INFINITY
from rolltape.traces.reader import Source, Trace
from rolltape.traces.rollout import Rollout, from_batch
from rolltape.traces.schema import ROLLOUTS

_SUFFIXES = (".jsonl", ".jsonl.zst", ".jsonl.gz", ".parquet")
_AS_THEY_ARE = ("group", "cached_tokens", "finish_reason", "request_id", "cache_salt", "unreplayable")
_INTEGER_LISTS = ("ranks", "picked_ids", "preempted_at")
# Every row names its engine, so that any selection of rows can be imported. `trace` is on the first alone.
_SHARED = [("model", pa.string()), ("engine", pa.string()), ("writer", pa.int32()), ("trace", pa.string())]
# `exact` tells import that a logprob of -9999 is that number, and no stand-in for -inf.
_PARQUET = pa.schema([*ROLLOUTS, *_SHARED, ("exact", pa.bool_())])
# orjson writes null for all that is not finite. Doubles that no float32 reaches stand in, and are then spelled out.
_STAND_INS = {"nan": 1e301, "neginf": -1e300, "posinf": 1e300}
_SPELLINGS = list(zip(map(orjson.dumps, _STAND_INS.values()), (b"NaN", b"-Infinity", b"Infinity"), strict=True))
_AS_A_LINE = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE

_Part = tuple[pa.RecordBatch, dict[str, Any]]


def export(
    trace: Trace | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    force: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Writes `trace` in the format that the name of `output` ends in. The file appears whole or not at all."""
    trace, output = trace if isinstance(trace, Trace) else Trace(trace), Path(output)
    if not output.name.lower().endswith(_SUFFIXES):
        raise RolltapeError(f"cannot tell the format from the name {output}. End it in {', '.join(_SUFFIXES)}.")
    with new_file(output, force) as draft:
        (_write_parquet if draft.suffix == ".parquet" else _write_jsonl)(_parts(trace, progress), draft)


@contextmanager
def new_file(output: Path, force: bool) -> Iterator[Path]:
    """Yields a draft, as private as a trace, that takes the place of `output` only if the block succeeds."""
    if output.exists() and not output.is_file():
        raise RolltapeError(f"{output} exists and is not a file. Choose another path.")
    if output.exists() and not force:
        raise RolltapeError(f"{output} exists. Choose another path, or pass --force to replace it.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.resolve().parent, prefix=".rolltape-") as scratch:
        draft = Path(scratch) / output.name.lower()
        draft.touch(0o600)
        yield draft
        draft.replace(output.resolve())


def _parts(trace: Trace, progress: Callable[[int, int], None] | None) -> Iterator[_Part]:
    """Each batch with the fields that its rows share."""
    writers = [{name: value for name, value in asdict(source).items() if name != "name"} for source in trace.sources]
    plain = all(map(_is_told_by_lines, trace.sources))
    notes = None if plain and not trace.replay else {"writers": writers, "replay": trace.replay}
    numbers = {source: number for number, source in enumerate(trace.sources)} if len(writers) > 1 else {}
    done, total = 0, trace.token_count
    for chunk in trace.chunks:
        batch, engine = trace.read(chunk), chunk.source.engine
        shared = {"model": engine.model, "engine": _brief(engine) or None, "writer": numbers.get(chunk.source)}
        if notes and len(batch):
            yield batch[:1], shared | {"trace": notes}
            batch, notes = batch[1:], None
        if len(batch):
            yield batch, shared
        if progress:
            progress(done := done + chunk.tokens, total)


def _is_told_by_lines(source: Source) -> bool:
    brief = Engine(model=source.engine.model, **_brief(source.engine))
    return source.finished and not source.dropped and not source.events and source.engine == brief


def _brief(engine: Engine) -> dict[str, Any]:
    return {name: value for name in ("name", "version", "dtype", "logprobs_mode") if (value := getattr(engine, name))}


def _write_parquet(parts: Iterable[_Part], path: Path) -> None:
    texts = [column.name for column in _PARQUET if column.type == pa.string() and not column.name.endswith("id")]
    options = {"use_dictionary": texts, "write_statistics": False, "write_page_checksum": True}
    with pq.ParquetWriter(path, _PARQUET, compression="zstd", **options) as file:
        for batch, shared in parts:
            for name, kind in _SHARED:
                value = json.dumps(shared[name]) if isinstance(shared.get(name), dict) else shared.get(name)
                batch = batch.append_column(name, pa.repeat(pa.scalar(value, kind), len(batch)))
            file.write_batch(batch.append_column("exact", pa.repeat(True, len(batch))))


def _write_jsonl(parts: Iterable[_Part], path: Path) -> None:
    # Arrow would gzip at the highest level, which takes ten times as long.
    with gzip.open(path, "wb", 1) if path.suffix == ".gz" else pa.output_stream(path) as file:
        for batch, shared in parts:
            encoded = {name: _json(value) for name, value in shared.items() if value is not None}
            lines = (orjson.dumps(_fields(rollout) | encoded, option=_AS_A_LINE) for rollout in from_batch(batch))
            file.write(b"".join(lines))


def _json(value: Any) -> orjson.Fragment:
    """Python's encoder keeps NaN and Infinity."""
    return orjson.Fragment(json.dumps(value, separators=(",", ":")))


def _fields(rollout: Rollout) -> dict[str, Any]:
    line: dict[str, Any] = {
        "id": rollout.id,
        "prompt_token_ids": rollout.prompt_token_ids,
        "token_ids": rollout.token_ids,
        "logprobs": orjson.Fragment(_numbers(rollout.logprobs.astype(np.float64), rollout.unknown)),
    }
    if rollout.top_ids is not None and rollout.top_logprobs is not None:
        line |= _top(rollout.top_ids, rollout.top_logprobs)
    if rollout.entropies is not None:
        line["entropies"] = orjson.Fragment(_numbers(rollout.entropies.astype(np.float64)))
    if rollout.versions is not None:
        line["weight_version"] = int(rollout.versions[0]) if len(rollout.versions) else None
        if len(rollout.versions) != 1:
            line |= {"versions": rollout.versions, "version_starts": rollout.version_starts}
    line |= {name: getattr(rollout, name) for name in (*_AS_THEY_ARE, *_INTEGER_LISTS)}
    free_form = {"sampling": rollout.sampling or None, "lora": rollout.lora, "reward": rollout.reward}
    line |= {name: _json(value) for name, value in (free_form | {"time": rollout.time}).items() if value is not None}
    return {name: value for name, value in line.items() if value is not None}


def _top(ids: Array, logprobs: Array) -> dict[str, Any]:
    # Ids go through as doubles, in one array with the logprobs. Only an id is ever followed by a comma.
    text = _numbers(np.stack([ids, logprobs], axis=2, dtype=np.float64)).replace(b".0,", b",")
    if ids.size and ids.min() >= 0:
        return {"top_logprobs": orjson.Fragment(text)}
    unpadded = text.replace(b",[-1,-Infinity]", b"").replace(b"[-1,-Infinity]", b"")
    return {"top_logprobs": orjson.Fragment(unpadded), "top_width": ids.shape[1]}


def _numbers(values: Array, unknown: Array | None = None) -> bytes:
    if unknown is None and np.abs(values).max(initial=0) < -HTTP_MINUS_INFINITY:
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
