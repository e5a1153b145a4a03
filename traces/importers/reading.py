"""Takes the files of an import one after another, each through its format."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path

from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.destination import Destination
from rolltape.traces.importers.files import File
from rolltape.traces.importers.format import Dropped
from rolltape.traces.importers.jsonl import CutOffError
from rolltape.traces.importers.recognition import NoRolloutsError, all_formats, recognise, records
from rolltape.traces.importers.run_batch import BatchOutput

_PROGRESS_RECORDS = 64


class Reading:
    def __init__(self, destination: Destination, salvage: bool, progress: Callable[[int, int], None]) -> None:
        self._destination, self._salvage, self._progress = destination, salvage, progress
        self._formats = all_formats()
        self._done = self._total = 0
        self._seen: set[str] = set()
        self._passed_over: list[str] = []

    def read(self, files: list[File]) -> list[str]:
        self._total = sum(file.path.stat().st_size for file in files)
        postponed = [file for file in files if not self._read(file, may_postpone=file.path.is_file())]
        for file in postponed:
            self._read(file, may_postpone=False)
        if not self._destination.places:
            reasons = [*self._destination.sink.dropped, *(f"only {name}" for name in self._seen), *self._passed_over]
            raise RolltapeError(f"found no rollouts to import: {[*reasons, 'all is blank'][0].rstrip('.')}.")
        more = f" The same goes for {len(self._passed_over) - 1:,} more files." if self._passed_over[1:] else ""
        return [f"passed over: {reason}{more}" for reason in self._passed_over[:1]]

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
        with path.open("rb", buffering=2**18) as file:
            stream = records(path, file)
            if (first := next(stream, None)) is None:
                self._passed_over.append(f"{path} is empty.")
                return True
            source = recognise(first, self._formats)
            if may_postpone and isinstance(source, BatchOutput):
                return False
            self._seen.add(source.name)
            for number, record in enumerate(chain([first], stream)):
                for found in source.read(record, path):
                    if isinstance(found, Dropped):
                        self._destination.sink.dropped[found.reason] += 1
                    else:
                        self._destination.add(found, record, source)
                if number % _PROGRESS_RECORDS == 0 and not file.closed and file.seekable():
                    self._progress(self._done + file.tell(), self._total)
        return True
