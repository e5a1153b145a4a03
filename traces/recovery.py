"""Closes the parts of a trace whose writers have died, so that a job can carry on where it stopped."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import count, groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from rolltape.traces.format import schema
from rolltape.traces.format.frames import ArrowFile, FrameReader
from rolltape.traces.format.journal import has_unknown_columns
from rolltape.traces.reader import Chunk, Source, Trace
from rolltape.traces.storage import layout, manifest
from rolltape.traces.storage.access import make_folder
from rolltape.traces.writer import write_dropped

# Beside a writer's draft, once that is complete.
_READY = ".ready"


def seal(path: Path) -> None:
    """Rewrites each unfinished or partial source as a finished one that holds only whole rollouts.

    Columns, members and files that this release does not know are kept. No writer may be alive. If this is
    interrupted, calling it again completes it.
    """
    _move_into_place(path)
    trace = Trace(path)
    for source in trace.sources:
        chunks = [chunk for chunk in trace.chunks if chunk.source is source]
        if not source.finished or any(_is_whole(trace.read(chunk)).false_count for chunk in chunks):
            draft = path / layout.SEALING_FOLDER / source.name
            make_folder(draft.parent)
            make_folder(draft)
            _rewrite(trace, source, chunks, path / source.name, draft)
            draft.with_suffix(_READY).touch()
            _move_into_place(path)


def _is_whole(batch: pa.RecordBatch) -> pa.BooleanArray:
    return pc.not_equal(batch["finish_reason"], schema.PARTIAL).fill_null(True)


def _rewrite(trace: Trace, source: Source, chunks: list[Chunk], old: Path, draft: Path) -> None:
    sizes: dict[str, int] = {}
    names = map(layout.segment_name, count())
    for _, together in groupby(chunks, lambda chunk: chunk.file):
        sizes |= _store(draft / next(names), _whole_rollouts(trace, together))
    if (events := old / layout.EVENTS_FILE).exists():
        with _frames_of(events) as file:
            sizes |= _store(draft / events.name, file.batches())
    if not (old / layout.DROPPED_FILE).exists():
        write_dropped(draft, {})

    described = {"engine": asdict(source.engine), "trace": trace.manifest.get("id"), "name": source.name}
    with suppress(FileNotFoundError):  # the writer was killed as it started
        described = manifest.read_json(old / layout.WRITER_FILE)
    manifest.write_json(draft / layout.WRITER_FILE, described | {"finished": True, "files": sizes})


def _whole_rollouts(trace: Trace, chunks: Iterable[Chunk]) -> Iterator[pa.RecordBatch]:
    for chunk in chunks:
        yield trace.read_as_stored(chunk).filter(_is_whole(trace.read(chunk)))


def _frames_of(path: Path) -> FrameReader:
    return FrameReader(pa.OSFile(str(path)), str(path))


def _store(path: Path, batches: Iterable[pa.RecordBatch]) -> dict[str, int]:
    """The file's size by its name; nothing if there were no rows."""
    file = None
    for batch in filter(len, batches):
        file = file or ArrowFile(path, batch.schema)
        file.append([batch])
    if file is None:
        return {}

    file.sync()
    file.close()
    return {path.name: file.size}


def _move_into_place(path: Path) -> None:
    drafts = path / layout.SEALING_FOLDER
    for ready in drafts.glob(f"*{_READY}"):
        if (draft := ready.with_suffix("")).exists():
            old, discarded = path / draft.name, draft.with_suffix(".old")
            if old.exists():
                old.rename(discarded)
            for kept in [entry for entry in discarded.glob("*") if not _is_rewritten(entry)]:
                kept.rename(draft / kept.name)
            draft.rename(old)
    shutil.rmtree(drafts, ignore_errors=True)


def _is_rewritten(entry: Path) -> bool:
    if entry.name == layout.JOURNAL_FILE:
        # Nothing says what type such a column has, so it can only be kept where it is.
        with _frames_of(entry) as journal:
            return not has_unknown_columns(journal)

    named = (layout.WRITER_FILE, layout.EVENTS_FILE, layout.FORMAT_1_JOURNAL_FILE, f".{layout.JOURNAL_FILE}")
    return entry.name in named or entry.name.startswith(layout.DRAFT_PREFIX) or layout.is_segment(entry.name)
