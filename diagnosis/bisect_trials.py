"""The replays of a bisection. Each is kept under a name made of its inputs, so none is ever run twice."""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rolltape.analysis.compare import Comparison, compare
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
    shared: dict[str, Any]  # options of every replay; its "settings" too
    say: Callable[[str], None]
    done: list[Trial] = field(default_factory=list)
    _outcomes: dict[Path, Comparison | None] = field(default_factory=dict)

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

    def place(self, kind: str, *inputs: object) -> Path:
        key = hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()[:16]
        return self.folder / _RUNS / f"{kind}-{key}"

    def replay(self, sample: Trace, engine: str, settings: dict[str, Any], keep_engine: bool = True) -> Trace:
        path = self._replay_place(sample, engine, settings)
        if is_trace(path) and Trace(path).finished:
            return Trace(path)
        self.say(f"Replaying on {_title(engine, settings)}")
        spec = parse(engine)
        borrowed = not keep_engine and isinstance(spec, Package) and not cache.find(spec)
        options = self.shared | {"settings": self.shared["settings"] | settings}
        try:
            # As a subset, so that a rollout which one engine cannot replay does not count as a divergence.
            return replay(sample, path, engine=engine, limit=sample.rollout_count, say=self.say, **options)
        finally:
            if borrowed and isinstance(spec, Package) and (built := cache.find(spec)):
                cache.remove(built.name)

    def against(
        self, good: Trace, sample: Trace, engine: str, settings: dict[str, Any], keep_engine: bool = True
    ) -> Comparison | None:
        """None if the engine cannot run so."""
        path = self._replay_place(sample, engine, settings)
        if path not in self._outcomes:
            try:
                replayed = self.replay(sample, engine, settings, keep_engine)
            except RolltapeError as error:
                comparison, trial = None, Trial(scrub(engine), scrub(settings), "failed", None)
                self.say(f"{_title(engine, settings)}: failed: {error}")
            else:
                comparison = compare(good, replayed)
                mean = comparison.metrics.get("mean_abs_diff")
                trial = Trial(scrub(engine), scrub(settings), comparison.verdict, mean)
                self.say(f"{_title(engine, settings)}: {trial.verdict}, mean |delta| {trial.mean_abs_diff or 0:.2g}")
            self._outcomes[path] = comparison
            self.done.append(trial)
        return self._outcomes[path]

    def _replay_place(self, sample: Trace, engine: str, settings: dict[str, Any]) -> Path:
        return self.place("replay", sample.manifest["id"], _identity(engine), settings, self.shared)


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
