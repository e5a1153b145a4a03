"""`vllm run-batch`: its output file, and its input file, which has the sampling parameters."""

from collections.abc import Iterator
from pathlib import Path

from rolltape.traces.importers.format import Format, Found
from rolltape.traces.importers.http_log import HttpLog
from rolltape.traces.importers.record import Record


class BatchInput(Format):
    name = "vllm run-batch input"

    def __init__(self) -> None:
        self.requests: dict[str, Record] = {}

    def recognises(self, record: Record) -> bool:
        return record.has("custom_id", "body")

    def read(self, record: Record, path: Path) -> Iterator[Found]:
        name = record.require("custom_id", "body").label("custom_id") or ""
        if name in self.requests:
            record.fail("custom_id", f"repeats that of {self.requests[name].place}. Import one batch at a time")
        self.requests[name] = record.child("body")
        yield from ()


class BatchOutput(Format):
    """Is read after every input."""

    name = "vllm run-batch output"
    ids_are_given = True

    def __init__(self, inputs: BatchInput) -> None:
        self._requests = inputs.requests
        self._http = HttpLog()

    def recognises(self, record: Record) -> bool:
        return record.has("custom_id") and "response" in record.values and not record.has("request")

    def read(self, record: Record, path: Path) -> Iterator[Found]:
        name = record.require("custom_id").label("custom_id") or ""
        if self._requests and name not in self._requests:
            record.fail("custom_id", "is in none of the input files. Give the input that this batch ran on")
        yield from self._http.exchange(name, self._requests.get(name, Record({}, record.place)), record)
