"""`import`: streams the rollouts of every file into a new trace, and the trainer's into a second one inside it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.destination import Destination
from rolltape.traces.importers.fields import SAMPLING_NAMES, read_engine, read_sampling
from rolltape.traces.importers.files import File, contents, find_files
from rolltape.traces.importers.format import Dropped, Format, Found, ImportedEvents, NoRolloutsError, Remark
from rolltape.traces.importers.formats import all_formats, recognise
from rolltape.traces.importers.jsonl import CutOffError, Lines
from rolltape.traces.importers.record import Record
from rolltape.traces.reader import Trace
from rolltape.traces.storage.background import Background
from rolltape.traces.storage.layout import TRAINER
from rolltape.traces.storage.output import new_trace

_LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits")

PathLike = str | os.PathLike[str]


def import_dumps(
    files: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    model: str | None = None,
    sampling: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    logprobs_mode: str | None = None,
    trainer_dtype: str | None = None,
    salvage: bool = False,
    force: bool = False,
    say: Callable[[str], None] = lambda message: None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Trace:
    """Imports files, folders and globs. If they hold the trainer's logprobs too, those go to `output`/trainer.

    `sampling` fills in what a rollout lacks. `model`, `dtype` and `logprobs_mode` replace what the dump says.
    With `salvage`, a last line that was cut off is left out. `progress` counts bytes.
    """
    options = Record(dict(sampling or {}), "the options")
    if unknown := options.values.keys() - SAMPLING_NAMES:
        raise RolltapeError(f"{min(unknown)} is not a sampling parameter. Use {', '.join(sorted(SAMPLING_NAMES))}.")
    if logprobs_mode not in (None, *_LOGPROBS_MODES):
        raise RolltapeError(f"{logprobs_mode} is not a logprobs mode. Use {', '.join(_LOGPROBS_MODES)}.")

    sampling = read_sampling(options)
    engine = read_engine(options.with_values({"model": model, "dtype": dtype, "logprobs_mode": logprobs_mode}))
    trainer = read_engine(options.with_values({"name": TRAINER, "dtype": trainer_dtype}))

    found = find_files([files] if isinstance(files, str | os.PathLike) else files)
    output = Path(output)
    if force and any(file.path.resolve().is_relative_to(output.resolve()) for file in found):
        raise RolltapeError(f"{output} holds a file to import, which --force would delete. Choose another output.")

    with new_trace(output, force) as draft, Background() as background:
        destination = Destination(draft, sampling, engine, trainer, background)
        warnings = _Importer(destination, all_formats(sampling), salvage, progress).read(found)
        warnings += destination.close()

    for warning in warnings:
        say(warning)
    return Trace(output)


class _Importer:
    """Takes the files one after another, each through its format."""

    def __init__(
        self, destination: Destination, formats: list[Format], salvage: bool, progress: Callable[[int, int], None]
    ) -> None:
        self._destination = destination
        self._formats = formats
        self._salvage = salvage
        self._progress = progress
        self._done_bytes = self._total_bytes = 0
        self._formats_seen: set[str] = set()
        self._passed_over: list[str] = []  # why, for each file

    def read(self, files: list[File]) -> list[str]:
        """Returns a warning if files were passed over."""
        self._total_bytes = sum(file.size for file in files)

        # A pipe cannot be opened twice.
        postponed = [file for file in files if not self._read_file(file, may_postpone=file.path.is_file())]
        for file in postponed:
            self._read_file(file, may_postpone=False)
        for format in self._formats:
            self._take(format.finish(), format.name, format)

        if not self._destination.places:
            only = [f"only {name}" for name in self._formats_seen]
            reason, *_ = [*self._destination.dropped, *only, *self._passed_over, "all is blank"]
            raise RolltapeError(f"found no rollouts to import: {reason.rstrip('.')}.")
        if not self._passed_over:
            return []

        first, *others = self._passed_over
        more = f" and {len(others):,} more" if others else ""
        return [
            f"Passed over a file{more} with no rollouts: {first.partition('. ')[0].rstrip('.')}. "
            "If a file should hold some, import it by itself to see why it does not."
        ]

    def _read_file(self, file: File, may_postpone: bool) -> bool:
        """False if it was postponed."""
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
            self._destination.dropped["a file was cut off"] += 1

        self._done_bytes += file.size
        return True

    def _read_records(self, path: Path, may_postpone: bool) -> bool:
        format: Format | None = None
        with path.open("rb", buffering=2**20) as file:
            for part in contents(path, file):
                if format and isinstance(part, Lines) and (batch := format.read_together(part.texts)):
                    self._destination.add_batch(batch, part.places(), format)
                else:
                    for record in part.records() if isinstance(part, Lines) else [part]:
                        format = format or recognise(record, self._formats)
                        if may_postpone and format.is_read_last:
                            return False
                        self._formats_seen.add(format.name)
                        self._take(format.read(record, path), record.place, format)

                if not file.closed and file.seekable():
                    self._progress(self._done_bytes + file.tell(), self._total_bytes)

        if format is None:
            self._passed_over.append(f"{path} is empty.")
        return True

    def _take(self, all_found: Iterable[Found], place: str, format: Format) -> None:
        for found in all_found:
            if isinstance(found, Dropped):
                self._destination.dropped[found.reason] += 1
            elif isinstance(found, Remark):
                self._destination.remarks[found.text] += 1
            elif isinstance(found, ImportedEvents):
                self._destination.add_events(found)
            else:
                self._destination.add(found, place, format)
