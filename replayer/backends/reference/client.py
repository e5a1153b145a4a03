"""Asks the reference for sketches from a process that has no torch."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np

from rolltape.replayer.backends.reference import ModelSettings
from rolltape.replayer.backends.reference.batching import TokenSpan
from rolltape.replayer.backends.reference.sketch import Sketch
from rolltape.replayer.environments import download_notice, prepare
from rolltape.traces.errors import RolltapeError
from rolltape.traces.text import printable


class Reference(ExitStack):
    """A context manager. It starts its process at the first question, and computes nothing twice."""

    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self._say = say
        self._process: subprocess.Popen[str] | None = None
        self._facts: dict[str, dict[str, Any]] = {}
        self._sketches: dict[tuple[str, bytes, int], Sketch] = {}

    def facts(self, settings: ModelSettings) -> dict[str, Any]:
        """The model's `config` and `generation_config`."""
        if repr(settings) not in self._facts:
            self._facts[repr(settings)] = self._ask(settings, [])
        return self._facts[repr(settings)]

    def sketches(self, settings: ModelSettings, spans: Sequence[TokenSpan]) -> list[Sketch]:
        """For each span of token ids, the distributions behind those from the given index on."""
        keys = [(repr(settings), ids.astype(np.int32).tobytes(), first) for ids, first in spans]
        if new := {key: span for key, span in zip(keys, spans, strict=True) if key not in self._sketches}:
            self._ask(settings, [(ids.tolist(), first) for ids, first in new.values()])
            ends = np.cumsum([len(ids) - first for ids, first in new.values()])[:-1]
            with np.load(self._scratch / "sketch.npz") as stored:
                columns = [np.split(stored[field.name], ends) for field in fields(Sketch)]
            self._sketches.update(zip(new, map(Sketch, *columns), strict=True))
        return [self._sketches[key] for key in keys]

    def _ask(self, settings: ModelSettings, spans: list[tuple[list[int], int]]) -> dict[str, Any]:
        process = self._process = self._process or self._start(settings)
        assert process.stdin and process.stdout
        request = {"settings": asdict(settings), "spans": spans, "output": str(self._scratch / "sketch.npz")}
        if process.poll() is None:
            print(json.dumps(request), file=process.stdin, flush=True)

        if not (line := process.stdout.readline()):
            last = (self._scratch / "log").read_text(errors="replace").strip().rpartition("\n")[2]
            raise RolltapeError(f"the reference stopped with exit code {process.wait()}. {last}")
        answer: dict[str, Any] = json.loads(line)
        if "error" in answer:
            raise RolltapeError(answer["error"])
        return answer

    def _start(self, settings: ModelSettings) -> subprocess.Popen[str]:
        if notice := download_notice("transformers"):
            self._say(f"First use of {notice}. To go without, pass --no-model.")
        environment = prepare("transformers", say=self._say)
        self._say(f"Loading {printable(settings.model)} in transformers, as the reference.")

        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rolltape-")))
        process = subprocess.Popen(
            [environment.python, "-P", "-m", "rolltape.replayer.backends.reference.service"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.enter_context((self._scratch / "log").open("w")),
            env=environment.variables(),
            text=True,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process
