"""Takes the files of an import one after another, each through its format."""

from collections.abc import Callable, Iterable
from pathlib import Path

from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.destination import Destination
from rolltape.traces.importers.files import File
from rolltape.traces.importers.format import Dropped, Format, Found, Remark
from rolltape.traces.importers.formats.http_log import BatchOutput
from rolltape.traces.importers.jsonl import CutOffError, Lines
from rolltape.traces.importers.recognition import NoRolloutsError, contents, recognise
from rolltape.traces.importers.record import Record


class Reading:
    def __init__(
        self, destination: Destination, formats: list[Format], salvage: bool, progress: Callable[[int, int], None]
    ) -> None:
        self._destination, self._salvage, self._progress = destination, salvage, progress
        self._formats = formats
        self._done = self._total = 0
        self._seen: set[str] = set()
        self._passed_over: list[str] = []

    def read(self, files: list[File]) -> list[str]:
        self._total = sum(file.path.stat().st_size for file in files)
        postponed = [file for file in files if not self._read(file, may_postpone=file.path.is_file())]
        for file in postponed:
            self._read(file, may_postpone=False)
        for source in self._formats:
            self._take(source.finish(), Record({}, source.name), source)
        if not self._destination.places:
            reasons = [*self._destination.sink.dropped, *(f"only {name}" for name in self._seen), *self._passed_over]
            raise RolltapeError(f"found no rollouts to import: {[*reasons, 'all is blank'][0].rstrip('.')}.")
        if not self._passed_over:
            return []
        more = f" and {len(self._passed_over) - 1:,} more" if self._passed_over[1:] else ""
        return [
            f"Passed over a file{more} with no rollouts: {self._passed_over[0].partition('. ')[0].rstrip('.')}. "
            "If a file should hold some, import it by itself to see why it does not."
        ]

    def _read(self, file: File, may_postpone: bool) -> bool:
        try:
            if not self._read_records(file.path, may_postpone):
                return False
        except NoRolloutsError as error:
            if file.named:
                raise
            self._passed_over.append(str(error))
        except CutOffError as error:
            if not self._salvage:
                raise RolltapeError(f"{error}. Pass --salvage to import what comes before.") from error
            self._destination.sink.dropped["a file was cut off"] += 1
        self._done += file.path.stat().st_size
        return True

    def _read_records(self, path: Path, may_postpone: bool) -> bool:
        with path.open("rb", buffering=2**20) as file:
            source: Format | None = None
            for part in contents(path, file):
                if source and isinstance(part, Lines) and (found := source.read_together(part.texts)):
                    self._destination.add_batch(found, part.places(), source)
                else:
                    for record in part.records() if isinstance(part, Lines) else [part]:
                        source = source or recognise(record, self._formats)
                        if may_postpone and isinstance(source, BatchOutput):
                            return False
                        self._seen.add(source.name)
                        self._take(source.read(record, path), record, source)
                if not file.closed and file.seekable():
                    self._progress(self._done + file.tell(), self._total)
        if source is None:
            self._passed_over.append(f"{path} is empty.")
        return True

    def _take(self, all_found: Iterable[Found], record: Record, source: Format) -> None:
        for found in all_found:
            if isinstance(found, Dropped):
                self._destination.sink.dropped[found.reason] += 1
            elif isinstance(found, Remark):
                self._destination.remarks[found.text] += 1
            else:
                self._destination.add(found, record, source)
