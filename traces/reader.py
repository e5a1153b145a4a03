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
from typing import Any

import pyarrow as pa
import pyarrow.fs

from rolltape.traces import shapes
from rolltape.traces.columns import Array, token_count
from rolltape.traces.engine import Engine, Event
from rolltape.traces.errors import DamagedTraceError, RolltapeError
from rolltape.traces.format import frames, schema
from rolltape.traces.format.journal import JOURNAL_FILES, read_journal
from rolltape.traces.rollout import Rollout, from_batch, inconsistency
from rolltape.traces.storage import manifest
from rolltape.traces.storage.access import closed_to_us
from rolltape.traces.storage.layout import TRAINER
from rolltape.traces.storage.mounts import again_if_stale
from rolltape.traces.text import printable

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
    # Where it is in a segment; or the batch itself, assembled from a journal.
    content: tuple[frames.Frame, pa.Schema] | pa.RecordBatch

    @property
    def frame(self) -> frames.Frame | None:
        return self.content[0] if isinstance(self.content, tuple) else None

    @property
    def nbytes(self) -> int:
        """In memory."""
        return self.content[0].unpacked if isinstance(self.content, tuple) else int(self.content.nbytes)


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
        redo = "log them again" if self.replay.get("mode") == TRAINER else "record or import them again"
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
        if not isinstance(chunk.content, tuple):
            return chunk.content
        frame, stored = chunk.content
        with self._open_file(chunk.file) as file:
            return frames.read_batch(file, self._shown(chunk.file), frame, stored, stored)

    def read_together(self, chunks: Sequence[Chunk], rows: Sequence[Array] = ()) -> tuple[pa.RecordBatch, list[int]]:
        """Chunks, or these `rows` of each, as one batch, which is quicker to check; and how many rows each gave."""
        decoded = map(self._decoded, chunks)
        batches = list(map(pa.RecordBatch.take, decoded, rows) if rows else decoded)
        if inconsistency(whole := merged(batches)):
            batches = [self._consistent(chunk, batch) for chunk, batch in zip(chunks, batches, strict=True)]
            whole = merged(batches)
        return whole, [len(batch) for batch in batches]

    def batches(self) -> Iterator[pa.RecordBatch]:
        return map(self.read, self.chunks)

    def rollouts(self) -> Iterator[Rollout]:
        for batch in self.batches():
            yield from from_batch(batch)

    def table(self) -> pa.Table:
        """Every rollout, in memory."""
        return pa.Table.from_batches(self.batches(), schema.ROLLOUTS)

    def _decoded(self, chunk: Chunk) -> pa.RecordBatch:
        if not isinstance(chunk.content, tuple):
            return chunk.content
        frame, stored = chunk.content
        with self._salvaging(), self._open_file(chunk.file) as file:
            return frames.read_batch(file, self._shown(chunk.file), frame, stored, schema.ROLLOUTS)
        return pa.RecordBatch.from_pylist([], schema.ROLLOUTS)

    def _consistent(self, chunk: Chunk, batch: pa.RecordBatch) -> pa.RecordBatch:
        with self._salvaging():
            if problem := inconsistency(batch):
                raise DamagedTraceError(self._shown(chunk.file), f"is inconsistent: {problem}")
            return batch
        return batch[:0]

    def _open(self) -> None:
        self.manifest: dict[str, Any] = {}
        self.sources: list[Source] = []
        self.chunks: list[Chunk] = []
        self.damage: set[str] = set()
        if "://" in self.location:
            self._filesystem, self._root = pyarrow.fs.FileSystem.from_uri(self.location.rstrip("/"))
        else:
            self._filesystem, self._root = pyarrow.fs.LocalFileSystem(), str(Path(self.location).resolve())
        self._check_is_trace()
        with self._salvaging():
            self.manifest = self._json(schema.MANIFEST_FILE)
        listed = self._filesystem.get_file_info(pyarrow.fs.FileSelector(self._root))
        names = {info.base_name for info in listed if schema.is_writer(info.base_name)}
        expected = map(schema.writer_name, range(max(len(names), manifest.writers_in(self.manifest))))
        unlisted = set(islice((name for name in expected if name not in names), _MOST_MISSING_NAMED))
        self._files: dict[str, pyarrow.fs.FileInfo] = {}
        for name in sorted(names | unlisted, key=lambda name: (len(name), name)):
            with self._salvaging():
                # A network file system's listing can be older than the manifest.
                if name in unlisted and not self._is_folder(name):
                    raise DamagedTraceError(self._shown(name), "is missing")
                self._open_source(name)

    def _check_is_trace(self) -> None:
        root, described = self._filesystem.get_file_info([self._root, f"{self._root}/{schema.MANIFEST_FILE}"])
        if root.type == pyarrow.fs.FileType.NotFound:
            raise RolltapeError(f"there is no trace at {self.location}. Check the path.")
        if root.is_file:
            raise RolltapeError(
                f"{self.location} is a file, and a trace is a directory. "
                f"Convert a dump first: rolltape import {self.location} -o TRACE"
            )
        first_writer = self._filesystem.get_file_info(f"{self._root}/{schema.writer_name(0)}")
        if not described.is_file and first_writer.type == pyarrow.fs.FileType.NotFound:
            if self._is_folder(schema.DRAFT_FOLDER):
                raise RolltapeError(
                    f"{self.location} is not a trace yet: an import into it is running, or was killed. "
                    "Wait for it, or run it again."
                )
            raise RolltapeError(
                f"{self.location} is not a trace: it has no {schema.MANIFEST_FILE}. "
                "Give the directory that record, replay or import wrote."
            )

    def _open_source(self, name: str) -> None:
        # The journal is opened first: it then holds all that a live writer moves to a segment meanwhile.
        journal = self._open_journal(name)
        source, sizes = self._describe(name)
        self.sources.append(source)
        listed = self._filesystem.get_file_info(pyarrow.fs.FileSelector(f"{self._root}/{name}"))
        found = {f"{name}/{info.base_name}": info for info in listed if not info.base_name.startswith(".")}
        self._files |= found
        for file, size in sizes.items():
            with self._salvaging():
                if file not in found:
                    raise DamagedTraceError(self._shown(file), "is missing")
                if found[file].size != size:
                    raise DamagedTraceError(self._shown(file), f"has {found[file].size:,} bytes of {size:,}")

        segments = sorted(file for file, info in found.items() if schema.is_segment(info.base_name))
        for stray in [file for file in segments if source.finished and sizes and file not in sizes]:
            with self._salvaging():
                segments.remove(stray)
                raise DamagedTraceError(self._shown(stray), "is not one of the files that this writer wrote")
        chunks = [Chunk(source, file, f.rows, f.tokens, (f, s)) for file in segments for f, s in self._frames(file)]
        if journal and not source.finished:
            with self._salvaging():
                chunks = self._with_journal(source, chunks, *journal)
        self.chunks += chunks
        if (events := f"{name}/{schema.EVENTS_FILE}") in found:
            with self._salvaging(), self._open_file(events) as file:
                for batch in frames.read_all(file, self._shown(events), schema.EVENTS):
                    nulls = any(column.null_count for column in batch.columns)
                    if nulls or not all(map(shapes.is_object, batch["details"].to_pylist())):
                        raise DamagedTraceError(self._shown(events), "holds an invalid event")
                    source.events.extend(
                        Event(**row | {"details": json.loads(row["details"])}) for row in batch.to_pylist()
                    )

    def _describe(self, name: str) -> tuple[Source, dict[str, int]]:
        """A source, and the sizes of the files that its writer has closed."""
        described: dict[str, Any] = {}
        dropped: dict[str, int] = {}
        listed = self._filesystem.get_file_info(pyarrow.fs.FileSelector(f"{self._root}/{name}"))
        # A writer that is still starting, or was killed then, has described nothing and stored nothing.
        if any(info.base_name == schema.WRITER_FILE or _holds_data(info.base_name) for info in listed):
            with self._salvaging():
                described = self._json(f"{name}/{schema.WRITER_FILE}")
                dropped = self._json(f"{name}/{schema.DROPPED_FILE}").get("rollouts", {})
        # Earlier releases noted neither. Without a manifest there is no id to hold a writer to.
        if "id" in self.manifest and described.get("trace", self.manifest["id"]) != self.manifest["id"]:
            raise DamagedTraceError(self._shown(name), "belongs to another trace")
        if described.get("name", name) != name:
            raise DamagedTraceError(self._shown(name), f"was written as {described['name']}")
        source = Source(name, Engine.from_json(described.get("engine", {})), described.get("finished", False), dropped)
        return source, {f"{name}/{file}": size for file, size in described.get("files", {}).items()}

    def _frames(self, segment: str) -> Iterator[tuple[frames.Frame, pa.Schema]]:
        with self._salvaging(), self._open_file(segment) as file:
            yield from frames.batch_frames(file, self._shown(segment))

    def _open_journal(self, name: str) -> tuple[str, pa.NativeFile] | None:
        for file in (f"{name}/{known}" for known in JOURNAL_FILES):
            with suppress(FileNotFoundError):
                return file, self._filesystem.open_input_file(f"{self._root}/{file}")
        return None

    def _with_journal(self, source: Source, chunks: list[Chunk], file: str, journal: pa.NativeFile) -> list[Chunk]:
        with journal:
            recent, expected = read_journal(journal, self._shown(file))
        counted, kept = 0, []
        for chunk in chunks:
            if counted < expected:
                counted += chunk.rollouts
                kept.append(chunk)
        with self._salvaging():
            if counted < expected:
                raise DamagedTraceError(self._shown(source.name), f"has {counted:,} rollouts of {expected:,}")
        return kept + ([Chunk(source, file, len(recent), token_count(recent), recent)] if len(recent) else [])

    def _json(self, name: str) -> dict[str, Any]:
        with self._open_file(name) as file:
            content = manifest.decode(file.read(), self._shown(name))
        if not shapes.fits(content, shapes.FILES[name.rpartition("/")[2]]):
            raise DamagedTraceError(self._shown(name), "holds a value of the wrong type")
        return content

    def _open_file(self, name: str) -> pa.NativeFile:
        try:
            return self._filesystem.open_input_file(f"{self._root}/{name}")
        except FileNotFoundError:
            raise DamagedTraceError(self._shown(name), "is missing") from None

    def _is_folder(self, name: str) -> bool:
        return bool(self._filesystem.get_file_info(f"{self._root}/{name}").type == pyarrow.fs.FileType.Directory)

    def _shown(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"

    @contextmanager
    def _salvaging(self) -> Iterator[None]:
        try:
            yield
        except DamagedTraceError as error:
            if not self.salvage:
                raise
            self.damage.add(f"{error.file} {error.problem}")


def _holds_data(name: str) -> bool:
    return schema.is_segment(name) or name in (schema.EVENTS_FILE, *JOURNAL_FILES)


def _first_closed(trace: Path) -> Path | None:
    """The first part of a trace on disk that this user may not read."""
    parts = chain([trace, trace / schema.MANIFEST_FILE], *map(trace.glob, ["writer-*", "writer-*/*"]))
    return next((part for part in parts if not os.access(part, os.R_OK, effective_ids=True)), None)
