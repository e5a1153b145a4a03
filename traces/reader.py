"""Opens a trace, on disk or in object storage, as a snapshot: what a live writer adds later is not seen."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem

from rolltape.traces.columns import Array, token_count
from rolltape.traces.engine import Engine, Event
from rolltape.traces.errors import DamagedTraceError, RolltapeError
from rolltape.traces.format.events import EventLog, Updates, read_events
from rolltape.traces.format.frames import Frame, FrameReader
from rolltape.traces.format.journal import read_journal
from rolltape.traces.format.schema import ROLLOUTS
from rolltape.traces.rollout import Rollout, from_batch, inconsistency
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
    """One writer's part of a trace. Its events are read, and verified, when something is first asked about them."""

    name: str
    engine: Engine
    finished: bool
    dropped: dict[str, int]  # rollouts, by reason
    _read_events: Callable[[], EventLog] = field(default=EventLog, repr=False)

    @cached_property
    def events(self) -> list[Event]:
        """Decodes them all. The members below are much quicker on a long job."""
        return self._log.decoded()

    @cached_property
    def updates(self) -> Mapping[int, Event]:
        """The `weights` event of each weight version, decoded when it is looked up."""
        return Updates(self._log.table)

    @property
    def event_counts(self) -> Mapping[str, int]:
        """By kind, of the kinds that occur."""
        return self._log.counts

    @property
    def event_table(self) -> pa.Table:
        """The events as they are stored, with `details` as JSON text."""
        return self._log.table

    @property
    def kept_stale_cache(self) -> bool:
        """Whether any update that changed the weights kept the prefix cache."""
        return self._log.kept_stale_cache

    def verify_events(self) -> Mapping[str, int]:
        """As `event_counts`, but keeps no event in memory."""
        return self._read_events().counts

    @cached_property
    def _log(self) -> EventLog:
        return self._read_events()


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
        with _explaining(self.location):
            again_if_stale(self._open)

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
        described, dropped = self._describe(name)
        closed = described.files

        files = {file: info for file, info in self._folder.list(name).items() if not file.startswith(".")}
        events = self._events_of(name, files.get(layout.EVENTS_FILE))
        source = Source(name, described.engine, described.finished, dropped.rollouts, events)
        self.sources.append(source)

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

    def _describe(self, name: str) -> tuple[_Description, _Dropped]:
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
        return described, dropped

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

    def _events_of(self, writer: str, listed: FileInfo | None) -> Callable[[], EventLog]:
        """How to get the events that the file holds now, whatever is added to it later."""
        if listed is None:
            return EventLog
        file = f"{writer}/{layout.EVENTS_FILE}"
        if not self.salvage:
            return partial(_sound_events, self._folder, file, listed.size or 0)

        # Read at once, so that `damage` lists the file even if nothing asks for an event.
        log = EventLog()
        with self._salvaging():
            log = read_events(self._folder.head(file, listed.size or 0))
            if log.damage:
                raise log.damage
        return partial(replace, log)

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
        self.location = location
        if "://" in location:
            self._filesystem, self._root = FileSystem.from_uri(location.rstrip("/"))
        else:
            self._filesystem, self._root = LocalFileSystem(), str(Path(location).resolve())

    def check_is_trace(self) -> None:
        location, root = self.location, self.type_of()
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

    def head(self, name: str, size: int) -> FrameReader:
        """The first `size` bytes of a file, in memory."""
        with self.open(name) as opened:
            return FrameReader(pa.BufferReader(opened.file.read_buffer(size)), opened.name)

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
        return f"{self.location.rstrip('/')}/{name}"


def _sound_events(folder: _Folder, file: str, size: int) -> EventLog:
    with _explaining(folder.location):
        log = read_events(again_if_stale(partial(folder.head, file, size)))
    if log.damage:
        raise log.damage
    return log


@contextmanager
def _explaining(location: str) -> Iterator[None]:
    """Turns a failure of the file system into a message."""
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        is_local = "://" not in location
        if isinstance(error, PermissionError) and is_local and (closed := _first_closed(Path(location))):
            raise closed_to_us(closed) from error
        raise RolltapeError(f"cannot read the trace {location}: {error}") from error


def _shows_a_start(file: str) -> bool:
    return layout.is_segment(file) or file in (layout.WRITER_FILE, layout.EVENTS_FILE, *layout.JOURNAL_FILES)


def _first_closed(trace: Path) -> Path | None:
    """The first part of a trace on disk that this user may not read."""
    parts = chain([trace, trace / layout.MANIFEST_FILE], *map(trace.glob, ["writer-*", "writer-*/*"]))
    return next((part for part in parts if not os.access(part, os.R_OK, effective_ids=True)), None)
