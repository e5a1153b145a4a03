"""`import`: recognises each file's format, and streams its rollouts into a new trace."""

from collections.abc import Sequence
from pathlib import Path

from rolltape.traces.errors import RolltapeError
from rolltape.traces.importers.files import find_files, json_records
from rolltape.traces.importers.parquet import parquet_records
from rolltape.traces.importers.plain import Plain
from rolltape.traces.importers.sink import Sink
from rolltape.traces.manifest import new_trace
from rolltape.traces.reader import Trace


def import_dumps(files: Sequence[str], output: Path, *, force: bool = False) -> Trace:
    ids: dict[str, str] = {}
    with new_trace(output, force) as draft:
        sink, plain = Sink(draft), Plain()
        for path in find_files(files):
            with path.open("rb", buffering=2**18) as file:
                for record in (parquet_records if path.suffix == ".parquet" else json_records)(path, file):
                    for found in plain.read(record):
                        found.rollout.id = found.rollout.id or str(len(ids) + 1)
                        if found.rollout.id in ids:
                            record.fail("id", f"repeats {found.rollout.id!r} of {ids[found.rollout.id]}")
                        ids[found.rollout.id] = record.place
                        if found.notes:
                            sink.describe(found.notes)
                        sink.add(found.rollout, found.engine, found.writer)
        if not ids:
            raise RolltapeError("these files hold no rollouts.")
        sink.close()
    return Trace(output)
