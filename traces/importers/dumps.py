"""`import`: streams the rollouts of every file into a new trace, and the trainer's into a second one inside it."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.destination import Destination
from rolltape.traces.importers.fields import SAMPLING_NAMES, read_engine, read_sampling
from rolltape.traces.importers.files import find_files
from rolltape.traces.importers.reading import Reading
from rolltape.traces.importers.recognition import all_formats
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
    if unknown := set(sampling or {}) - SAMPLING_NAMES:
        raise RolltapeError(f"{min(unknown)} is not a sampling parameter. Use {', '.join(sorted(SAMPLING_NAMES))}.")
    if logprobs_mode not in (None, *_LOGPROBS_MODES):
        raise RolltapeError(f"{logprobs_mode} is not a logprobs mode. Use {', '.join(_LOGPROBS_MODES)}.")
    supplied = read_sampling(Record(dict(sampling or {}), "the options"))
    engine = read_engine(Record({"model": model, "dtype": dtype, "logprobs_mode": logprobs_mode}, "the options"))
    trainer = read_engine(Record({"name": TRAINER, "dtype": trainer_dtype}, "the options"))
    found = find_files([os.fspath(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)])
    output = Path(output)
    if force and any(file.path.resolve().is_relative_to(output.resolve()) for file in found):
        raise RolltapeError(f"{output} holds a file to import, which --force would delete. Choose another output.")
    with new_trace(output, force) as draft, Background() as background:
        destination = Destination(draft, supplied, engine, trainer, background)
        remarks = Reading(destination, all_formats(supplied), salvage, progress).read(found)
        remarks += destination.close()
    for remark in remarks:
        say(remark)
    return Trace(output)
