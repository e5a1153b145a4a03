"""Opens a trace, on disk or in object storage, as a snapshot: what a live writer adds later is not seen."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem

from rolltape.traces.columns import Array, token_count
from rolltape.traces.engine import Engine, Event
from rolltape.traces.errors import DamagedTraceError, RolltapeError
from rolltape.traces.format.frames import Frame, FrameReader
from rolltape.traces.format.journal import read_journal
from rolltape.traces.format.schema import EVENTS, ROLLOUTS
from rolltape.traces.rollout import Rollout, from_batch, inconsistency, is_json_object
from rolltape.traces.storage import layout, manifest
from rolltape.traces.storage.access import closed_to_us
from rolltape.traces.storage.mounts import again_if_stale
from rolltape.traces.text import printable

Shape = TypeVar("Shape")

# A manifest may claim any number of writers.
_MOST_MISSING_NAMED = 16


def merged(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    if len(batches) == 1:
        return batches[0]
    return next(iter(pa.Table.from_batches(batches).combine_chunks().to_batches()), batches[0])


@dataclass(frozen=True, eq=False)
class Source:
    """One writer's part of a trace."""

    name: str
    engine: Engine
    finished: bool
    dropped: dict[str, int]  # rollouts, by reason
    events: list[Event] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Chunk:
    """A batch of whole rollouts that can be read on its own, from any thread."""

    source: Source
    file: str
    rollouts: int
    tokens: int
    frame: Frame | None = None  # where it is in a segment
    batch: pa.RecordBatch = None  # or else itself, assembled from a journal

    @property
    def nbytes(self) -> int:
        """In memory."""
        return self.frame.unpacked if self.frame else int(self.batch.nbytes)


class _Description(msgspec.Struct):
    """writer.json. Earlier releases noted neither `trace` nor `name`."""

    engine: Engine = msgspec.field(default_factory=Engine)
    finished: bool = False
    files: dict[str, int] = {}  # the sizes of those that are closed
    trace: Any = msgspec.UNSET
    name: Any = msgspec.UNSET


class _Dropped(msgspec.Struct):
    """dropped.json"""

    rollouts: dict[str, int] = {}


class Trace:
    """With `salvage`, damaged parts are left out and listed in `damage` instead of raising."""

    def __init__(self, location: str | os.PathLike[str], salvage: bool = False) -> None:
        self.location = os.fspath(location)
        self.salvage = salvage
        try:
            again_if_stale(self._open)
        except (OSError, pa.ArrowInvalid) as error:
            is_local = "://" not in self.location
            if isinstance(error, PermissionError) and is_local and (closed := _first_closed(Path(self.location))):
                raise closed_to_us(closed) from error
            raise RolltapeError(f"cannot read the trace {self.location}: {error}") from error

    @property
    def rollout_count(self) -> int:
        return sum(chunk.rollouts for chunk in self.chunks)

    @property
    def token_count(self) -> int:
        return sum(chunk.tokens for chunk in self.chunks)

    @property
    def engine(self) -> Engine:
        """The engine that wrote the first rollouts; `sources` has them all."""
        sources = [chunk.source for chunk in self.chunks[:1]] or self.sources
        return sources[0].engine if sources else Engine()

    @property
    def replay(self) -> dict[str, Any]:
        """How this trace was replayed from another; empty if it was not."""
        return dict(self.manifest.get("replay", {}))

    @property
    def finished(self) -> bool:
        return all(source.finished for source in self.sources) and self.replay.get("complete", True)

    @property
    def may_grow(self) -> bool:
        """Also before there is a writer: a recording has none until its engine is up."""
        return not (self.sources and self.finished)

    @property
    def dropped(self) -> dict[str, int]:
        return dict(sum((Counter(source.dropped) for source in self.sources), Counter[str]()))

    @property
    def digest(self) -> str:
        """Differs whenever the trace does, without reading its rollouts."""
        files = sorted((name, info.size, info.mtime_ns) for name, info in self._files.items())
        state = [self.manifest, self.salvage, files, self.rollout_count, self.token_count]
        return hashlib.sha256(json.dumps(state).encode()).hexdigest()[:32]

    def chunk_numbers_in(self, earlier: "Trace | None") -> list[int | None]:
        """For each chunk, its number in an earlier snapshot of this trace, or None if it is new since then.

        A frame of a segment never changes, but its number does when another writer adds one. A journal is always new.
        """
        if earlier is None or earlier.manifest.get("id") != self.manifest.get("id"):
            return [None] * len(self.chunks)
        numbers = {(chunk.file, chunk.frame): number for number, chunk in enumerate(earlier.chunks) if chunk.frame}
        return [numbers.get((chunk.file, chunk.frame)) if chunk.frame else None for chunk in self.chunks]

    def warnings(self) -> list[str]:
        """What a user must be told about this trace beside any result, and what to do about it. One line each."""
        found = [] if self.finished else [self._why_unfinished()]
        redo = "log them again" if self.replay.get("mode") == layout.TRAINER else "record or import them again"
        for why, count in self.dropped.items():
            found.append(f"lacks {count:,} rollouts that were dropped: {why}. If you need them, fix that and {redo}")
        for why, count in self.replay.get("skipped", {}).items():
            found.append(f"lacks {count:,} rollouts that were not replayed: {why}. Take no verdict as covering them")
        for what, count in self.replay.get("not_reproduced", {}).items():
            found.append(f"has {count:,} rollouts replayed without {what}. If they diverge, rule that out first")

        if self.damage:
            first, *others = sorted(self.damage)
            more = f" ({len(others):,} more in `rolltape info --salvage --json`)" if others else ""
            found.append(f"was salvaged: {first}{more}. To use all of it, copy it again from an intact original")
        return [printable(f"{self.location} {warning}.") for warning in found]

    def _why_unfinished(self) -> str:
        if not self.replay.get("complete", True):
            return "is an unfinished replay, so only a part is used. If it has stopped, repeat its command to resume it"
        return (
            "is unfinished: its job is still running or was killed, or this copy is incomplete. "
            "What is stored so far is used; for the rest, wait for the job or finish the copy"
        )

    def read(self, chunk: Chunk) -> pa.RecordBatch:
        return self.read_together([chunk])[0]

    def read_as_stored(self, chunk: Chunk) -> pa.RecordBatch:
        """With the columns that its writer gave it, which may be more than this release knows."""
        return self._decoded(chunk, None)

    def read_together(self, chunks: Sequence[Chunk], rows: Sequence[Array] = ()) -> tuple[pa.RecordBatch, list[int]]:
        """Chunks, or these `rows` of each, as one batch, which is quicker to check; and how many rows each gave."""
        decoded = (self._decoded(chunk, ROLLOUTS) for chunk in chunks)
        batches = list(map(pa.RecordBatch.take, decoded, rows) if rows else decoded)

        whole = merged(batches)
        if inconsistency(whole):
            batches = list(map(self._consistent, chunks, batches))
            whole = merged(batches)
        return whole, [len(batch) for batch in batches]

    def batches(self) -> Iterator[pa.RecordBatch]:
        return map(self.read, self.chunks)

    def rollouts(self) -> Iterator[Rollout]:
        for batch in self.batches():
            yield from from_batch(batch)

    def table(self) -> pa.Table:
        """Every rollout, in memory."""
        return pa.Table.from_batches(self.batches(), ROLLOUTS)

    def _decoded(self, chunk: Chunk, schema: pa.Schema | None) -> pa.RecordBatch:
        if not chunk.frame:
            return chunk.batch
        with self._salvaging(), self._folder.open(chunk.file) as segment:
            return segment.batch(chunk.frame, schema)
        return pa.RecordBatch.from_pylist([], ROLLOUTS)

    def _consistent(self, chunk: Chunk, batch: pa.RecordBatch) -> pa.RecordBatch:
        if problem := inconsistency(batch):
            self._damaged(chunk.file, f"is inconsistent: {problem}")
            return batch[:0]
        return batch

    def _open(self) -> None:
        self.manifest: dict[str, Any] = {}
        self.sources: list[Source] = []
        self.chunks: list[Chunk] = []
        self.damage: set[str] = set()
        self._files: dict[str, FileInfo] = {}
        self._folder = _Folder(self.location)

        self._folder.check_is_trace()
        with self._salvaging():
            self.manifest, _ = self._folder.json(layout.MANIFEST_FILE, manifest.ManifestShape)

        listed = set(filter(layout.is_writer, self._folder.list()))
        expected = map(layout.writer_name, range(max(len(listed), manifest.writers_in(self.manifest))))
        unlisted = set(islice((name for name in expected if name not in listed), _MOST_MISSING_NAMED))

        for name in sorted(listed | unlisted, key=lambda name: (len(name), name)):
            # A network file system's listing can be older than the manifest.
            if name in listed or self._folder.type_of(name) == FileType.Directory:
                with self._salvaging():
                    self._open_source(name)
            else:
                self._damaged(name, "is missing")

    def _open_source(self, name: str) -> None:
        # The journal is opened first: it then holds all that a live writer moves to a segment meanwhile.
        journal = self._folder.open_journal(name)
        source, closed = self._describe(name)
        self.sources.append(source)

        files = {file: info for file, info in self._folder.list(name).items() if not file.startswith(".")}
        self._files |= {f"{name}/{file}": info for file, info in files.items()}
        for file, size in closed.items():
            if file not in files:
                self._damaged(f"{name}/{file}", "is missing")
            elif files[file].size != size:
                self._damaged(f"{name}/{file}", f"has {files[file].size:,} bytes of {size:,}")

        chunks: list[Chunk] = []
        for file in sorted(filter(layout.is_segment, files)):
            if source.finished and closed and file not in closed:
                self._damaged(f"{name}/{file}", "is not one of the files that this writer wrote")
            else:
                chunks += self._chunks_of(source, f"{name}/{file}")
        if journal and not source.finished:
            with self._salvaging():
                chunks = self._with_journal(source, chunks, *journal)
        self.chunks += chunks

        if layout.EVENTS_FILE in files:
            source.events.extend(self._events_in(f"{name}/{layout.EVENTS_FILE}"))

    def _describe(self, name: str) -> tuple[Source, dict[str, int]]:
        """A source, and the sizes of the files that its writer has closed."""
        described, dropped = _Description(), _Dropped()
        # A writer that is still starting, or was killed then, has described nothing and stored nothing.
        if any(map(_shows_a_start, self._folder.list(name))):
            with self._salvaging():
                _, described = self._folder.json(f"{name}/{layout.WRITER_FILE}", _Description)
                _, dropped = self._folder.json(f"{name}/{layout.DROPPED_FILE}", _Dropped)

        # Without a manifest there is no id to hold a writer to.
        if "id" in self.manifest and described.trace not in (msgspec.UNSET, self.manifest["id"]):
            raise self._folder.error(name, "belongs to another trace")
        if described.name not in (msgspec.UNSET, name):
            raise self._folder.error(name, f"was written as {described.name}")
        return Source(name, described.engine, described.finished, dropped.rollouts), described.files

    def _chunks_of(self, source: Source, file: str) -> Iterator[Chunk]:
        with self._salvaging(), self._folder.open(file) as segment:
            for frame in segment.batch_frames():
                yield Chunk(source, file, frame.rows, frame.tokens, frame)

    def _with_journal(self, source: Source, chunks: list[Chunk], file: str, journal: FrameReader) -> list[Chunk]:
        """The chunks that were stored when the journal began, and then the journal, which holds all the others."""
        with journal:
            recent, expected = read_journal(journal)

        counted, kept = 0, []
        for chunk in chunks:
            if counted < expected:
                counted += chunk.rollouts
                kept.append(chunk)
        if counted < expected:
            self._damaged(source.name, f"has {counted:,} rollouts of {expected:,}")

        if len(recent):
            kept.append(Chunk(source, file, len(recent), token_count(recent), batch=recent))
        return kept

    def _events_in(self, file: str) -> Iterator[Event]:
        with self._salvaging(), self._folder.open(file) as events:
            for batch in events.batches(EVENTS):
                rows = batch.to_pylist()
                if any(None in row.values() or not is_json_object(row["details"]) for row in rows):
                    raise self._folder.error(file, "holds an invalid event")
                yield from (Event(**row | {"details": json.loads(row["details"])}) for row in rows)

    def _damaged(self, name: str, problem: str) -> None:
        """Raises, unless the trace is being salvaged."""
        with self._salvaging():
            raise self._folder.error(name, problem)

    @contextmanager
    def _salvaging(self) -> Iterator[None]:
        try:
            yield
        except DamagedTraceError as error:
            if not self.salvage:
                raise
            self.damage.add(f"{error.file} {error.problem}")


class _Folder:
    """A trace's files, on disk or in object storage, by their names within it."""

    def __init__(self, location: str) -> None:
        self._location = location
        if "://" in location:
            self._filesystem, self._root = FileSystem.from_uri(location.rstrip("/"))
        else:
            self._filesystem, self._root = LocalFileSystem(), str(Path(location).resolve())

    def check_is_trace(self) -> None:
        location, root = self._location, self.type_of()
        if root == FileType.NotFound:
            raise RolltapeError(f"there is no trace at {location}. Check the path.")
        if root == FileType.File:
            raise RolltapeError(
                f"{location} is a file, and a trace is a directory. "
                f"Convert a dump first: rolltape import {location} -o TRACE"
            )

        has_manifest = self.type_of(layout.MANIFEST_FILE) == FileType.File
        if has_manifest or self.type_of(layout.writer_name(0)) != FileType.NotFound:
            return
        if self.type_of(layout.DRAFT_FOLDER) == FileType.Directory:
            raise RolltapeError(
                f"{location} is not a trace yet: an import into it is running, or was killed. "
                "Wait for it, or run it again."
            )
        raise RolltapeError(
            f"{location} is not a trace: it has no {layout.MANIFEST_FILE}. "
            "Give the directory that record, replay or import wrote."
        )

    def type_of(self, name: str = "") -> FileType:
        return self._filesystem.get_file_info(self._path(name)).type

    def list(self, name: str = "") -> dict[str, FileInfo]:
        return {info.base_name: info for info in self._filesystem.get_file_info(FileSelector(self._path(name)))}

    def open(self, name: str) -> FrameReader:
        try:
            return FrameReader(self._filesystem.open_input_file(self._path(name)), self._shown(name))
        except FileNotFoundError:
            raise self.error(name, "is missing") from None

    def open_journal(self, writer: str) -> tuple[str, FrameReader] | None:
        for name in (f"{writer}/{file}" for file in layout.JOURNAL_FILES):
            with suppress(DamagedTraceError):
                return name, self.open(name)
        return None

    def json(self, name: str, shape: type[Shape]) -> tuple[dict[str, Any], Shape]:
        """All that the file holds, and what this release knows of that."""
        with self.open(name) as opened:
            content = manifest.decode(opened.file.read(), opened.name)
        try:
            return content, msgspec.convert(content, shape)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise self.error(name, f"holds a value of the wrong type: {error}") from error

    def error(self, name: str, problem: str) -> DamagedTraceError:
        return DamagedTraceError(self._shown(name), problem)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _shown(self, name: str) -> str:
        return f"{self._location.rstrip('/')}/{name}"


def _shows_a_start(file: str) -> bool:
    return layout.is_segment(file) or file in (layout.WRITER_FILE, layout.EVENTS_FILE, *layout.JOURNAL_FILES)


def _first_closed(trace: Path) -> Path | None:
    """The first part of a trace on disk that this user may not read."""
    parts = chain([trace, trace / layout.MANIFEST_FILE], *map(trace.glob, ["writer-*", "writer-*/*"]))
    return next((part for part in parts if not os.access(part, os.R_OK, effective_ids=True)), None)
