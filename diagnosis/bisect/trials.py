"""The replays of a bisection. Each is kept under a name made of its inputs, so none is ever run twice."""

import hashlib
import json
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rolltape.analysis.compare import Comparison, compare
from rolltape.diagnosis.bisect.sample import write_excerpt
from rolltape.diagnosis.bisect.search import Outcome
from rolltape.replayer.driver import replay
from rolltape.replayer.environments import cache
from rolltape.replayer.environments.spec import Existing, Package, parse
from rolltape.replayer.options import format_setting
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.secrets import scrub
from rolltape.traces.storage.access import access_for_new
from rolltape.traces.storage.manifest import is_trace

_RUNS = "runs"


@dataclass(frozen=True)
class Trial:
    engine: str
    settings: dict[str, Any]
    verdict: str  # or "failed"
    mean_abs_diff: float | None


@dataclass
class Trials:
    folder: Path
    # The user's options, for every replay.
    settings: dict[str, Any]
    model: str | None
    weights: Sequence[str]

    say: Callable[[str], None]
    done: list[Trial] = field(default_factory=list)
    _judged: dict[Path, Comparison | None] = field(default_factory=dict)

    def open(self, force: bool) -> None:
        runs = self.folder / _RUNS
        if self.folder.exists() and not (runs / ".bisect").exists() and any(self.folder.iterdir()):
            raise RolltapeError(f"{self.folder} holds other files. Choose a new or empty directory with -o.")

        if force:
            shutil.rmtree(runs, ignore_errors=True)
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        access_for_new(self.folder).grant_folder(self.folder.resolve())
        runs.mkdir(exist_ok=True)
        (runs / ".bisect").touch()

    def excerpt(self, trace: Trace, ids: list[str], arguments: dict[str, Any], tokens: int | None = None) -> Trace:
        path = self._path("sample", trace.manifest.get("id"), sorted(ids), tokens, arguments)
        return Trace(path) if is_trace(path) else write_excerpt(trace, path, ids, arguments, tokens)

    def replay(self, sample: Trace, engine: str, settings: dict[str, Any], keep_engine: bool = True) -> Trace:
        path = self._replay_path(sample, engine, settings)
        if is_trace(path) and Trace(path).finished:
            return Trace(path)

        self.say(f"Replaying on {_title(engine, settings)}")
        spec = parse(engine)
        borrowed = spec if not keep_engine and isinstance(spec, Package) and not cache.find(spec) else None
        try:
            return replay(
                sample,
                path,
                engine=engine,
                settings=self.settings | settings,
                model=self.model,
                weights=self.weights,
                # As a subset, so that a rollout which one engine cannot replay does not count as a divergence.
                limit=sample.rollout_count,
                noise="noise" not in sample.replay,
                say=self.say,
            )
        finally:
            if borrowed and (built := cache.find(borrowed)):
                cache.remove(built.name)

    def judge(
        self, good: Trace, sample: Trace, engine: str, settings: dict[str, Any], keep_engine: bool = True
    ) -> Comparison | None:
        """Compares a replay of `sample` with `good`. None if the engine cannot run so."""
        path = self._replay_path(sample, engine, settings)
        if path in self._judged:
            return self._judged[path]

        try:
            replayed = self.replay(sample, engine, settings, keep_engine)
        except RolltapeError as error:
            comparison, verdict, mean = None, "failed", None
            self.say(f"{_title(engine, settings)}: failed: {error}")
        else:
            comparison = compare(good, replayed)
            verdict, mean = comparison.verdict, comparison.metrics.get("mean_abs_diff")
            self.say(f"{_title(engine, settings)}: {verdict}, mean |delta| {mean or 0:.2g}")

        self._judged[path] = comparison
        self.done.append(Trial(scrub(engine), scrub(settings), verdict, mean))
        return comparison

    def command(self, trace: str, output: str, engine: str, settings: dict[str, Any]) -> str:
        """Such a replay, as a user would type it."""
        words = ["rolltape", "replay", trace, "-o", output, "--engine", engine]
        if self.model:
            words += ["--model", self.model]
        for location in self.weights:
            words += ["--weights", location]

        words = scrub(words)
        for name, value in scrub(self.settings | settings).items():
            words += ["--set", format_setting(name, value)]
        return shlex.join(words)

    def _replay_path(self, sample: Trace, engine: str, settings: dict[str, Any]) -> Path:
        options = self.settings, self.model, self.weights
        return self._path("replay", sample.manifest["id"], _identity(engine), settings, options)

    def _path(self, kind: str, *inputs: object) -> Path:
        key = hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()[:16]
        return self.folder / _RUNS / f"{kind}-{key}"


def outcome_of(comparison: Comparison | None) -> Outcome:
    """An engine that left most of the sample out has shown as little as one that could not start."""
    if comparison is None or comparison.verdict == "inconclusive":
        return None
    return comparison.verdict != "diverged"


def _identity(engine: str) -> object:
    """Changes when an existing environment has a package installed, or a wheel is rebuilt."""
    spec = parse(engine)
    if isinstance(spec, Existing):
        folders = sorted(spec.python.parent.parent.glob("lib/python*/site-packages"))
        return [str(spec), [folder.stat().st_mtime_ns for folder in folders]]
    return spec.key if isinstance(spec, Package) else str(spec)


def _title(engine: str, settings: dict[str, Any]) -> str:
    listed = ", ".join(format_setting(*setting) for setting in scrub(settings).items())
    return str(scrub(engine)) + (f" with {listed}" if listed else "")
