"""Closes the parts of a trace whose writers have died, so that a job can carry on where it stopped."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from rolltape.traces.reader import Source, Trace
from rolltape.traces.schema import PARTIAL, SEALING_FOLDER
from rolltape.traces.writer import TraceWriter


def seal(path: Path) -> None:
    """Rewrites each unfinished or partial source as a finished one that holds only whole rollouts.

    No writer may be alive. If this is interrupted, calling it again completes it.
    """
    _move_into_place(path)
    trace = Trace(path)
    for source in trace.sources:
        batches = (trace.read(chunk) for chunk in trace.chunks if chunk.source is source)
        if not source.finished or any(len(_whole(batch)) < len(batch) for batch in batches):
            _rewrite(trace, source, path / SEALING_FOLDER)
            _move_into_place(path)


def _whole(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch.filter(pc.not_equal(batch["finish_reason"], PARTIAL).fill_null(True))


def _rewrite(trace: Trace, source: Source, draft: Path) -> None:
    with TraceWriter(draft / "trace", source.engine) as writer:
        writer.add_events(source.events)
        writer.write_dropped(source.dropped)
        for chunk in trace.chunks:
            if chunk.source is source and len(whole := _whole(trace.read(chunk))):
                writer.add_batch(whole)
    # Under its final name, the draft is known to be complete.
    writer.path.rename(draft / source.name)


def _move_into_place(path: Path) -> None:
    draft = path / SEALING_FOLDER
    for ready in draft.glob("writer-*"):
        shutil.rmtree(path / ready.name, ignore_errors=True)
        ready.rename(path / ready.name)
    shutil.rmtree(draft, ignore_errors=True)
