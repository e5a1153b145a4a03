"""`export`: a whole trace as one JSONL or Parquet file, which `import` reads back without loss."""

import gzip
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa

from rolltape.traces.background import Background
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.json_lines import lines_of
from rolltape.traces.output import new_file
from rolltape.traces.reader import Source, Trace
from rolltape.traces.schema import ROLLOUTS

_SUFFIXES = (".jsonl", ".jsonl.zst", ".jsonl.gz", ".parquet")
# Every row names its engine, so that any selection of rows can be imported. `trace` is on the first alone.
_SHARED = [("model", pa.string()), ("engine", pa.string()), ("writer", pa.int32()), ("trace", pa.string())]
# `exact` tells import that a logprob of -9999 is that number, and no stand-in for -inf.
_PARQUET = pa.schema([*ROLLOUTS, *_SHARED, ("exact", pa.bool_())])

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
    import pyarrow.parquet as pq  # slow to import

    texts = [column.name for column in _PARQUET if column.type == pa.string() and not column.name.endswith("id")]
    options = {"use_dictionary": texts, "write_statistics": False, "write_page_checksum": True}
    with pq.ParquetWriter(path, _PARQUET, compression="zstd", **options) as file, Background() as background:
        for batch, shared in parts:
            for name, kind in _SHARED:
                value = json.dumps(shared[name]) if isinstance(shared.get(name), dict) else shared.get(name)
                batch = batch.append_column(name, pa.repeat(pa.scalar(value, kind), len(batch)))
            background.run(file.write_batch, batch.append_column("exact", pa.repeat(True, len(batch))))


def _write_jsonl(parts: Iterable[_Part], path: Path) -> None:
    # Arrow would gzip at the highest level, which takes ten times as long.
    with (
        gzip.open(path, "wb", 1) if path.suffix == ".gz" else pa.output_stream(path) as file,
        Background() as background,
    ):
        for batch, shared in parts:
            background.run(file.write, b"".join(lines_of(batch, shared)))
