"""Replays a trace on an engine: selects rollouts, plans jobs, runs them, and measures the model's noise.

A replay that was stopped resumes with the rollouts that its output lacks.
"""

import hashlib
import json
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from rolltape.analysis.noise.evidence import CRASHED
from rolltape.replayer.backends.http.server import HttpSettings
from rolltape.replayer.driver import cluster, output
from rolltape.replayer.driver.noise import noise_of_replay
from rolltape.replayer.driver.plan import Task, plan
from rolltape.replayer.driver.process import Crash, run_task
from rolltape.replayer.driver.selection import Selected, select
from rolltape.replayer.environments import prepare
from rolltape.replayer.environments.spec import Server, parse
from rolltape.replayer.options import Options
from rolltape.replayer.reports import Reports
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.secrets import scrub
from rolltape.traces.storage.layout import REPORTS_FOLDER
from rolltape.traces.storage.manifest import update_manifest
from rolltape.traces.text import printable

# These may change between a run and its resumption: they do not bear on the result.
_INCIDENTAL = {"gpu_memory_utilization", "hf_token", "download_dir", *vars(HttpSettings())}
_MAX_CRASHES = 32
_MAX_LOST_WORKERS = 8
_HOPELESS = 4
_RESUME = "What was replayed is kept; the same command resumes."


def replay(
    trace: Trace | str | os.PathLike[str],
    into: str | os.PathLike[str],
    *,
    force: bool = False,
    noise: bool = True,
    say: Callable[[str], None] = lambda text: None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    **options: Any,
) -> Trace:
    """Writes the replay to the trace `into`, and returns that. `options` are the fields of `Options`.

    With `noise`, it ends by measuring the model's rounding noise on a small sample, for `compare` to go by.
    """
    trace = trace if isinstance(trace, Trace) else Trace(trace)
    asked = Options(**options)
    path = _output_path(trace, into)

    on_server = isinstance(parse(asked.engine), Server)
    if on_server and asked.mode == "forced":
        say("A server cannot force tokens, so they are scored.")
        asked = replace(asked, mode="score")

    notes = _notes(trace, asked)
    output.check(path, notes["signature"], force)
    selected = select(trace, asked)
    tasks = plan(trace, selected, path, asked)
    if tasks and not on_server:
        prepare(asked.engine, say)

    with output.opened(path, notes | {"selected": len(selected)}, force):
        run = _Run(path, selected, asked, say, progress)
        try:
            began = time.monotonic()
            run.complete(tasks)
            notes |= run.result()
            if noise:
                on_cluster = asked.uses_ray and cluster.is_already_up()
                if measured := noise_of_replay(trace, Trace(path), tasks, on_cluster, time.monotonic() - began, say):
                    notes["noise"] = measured
        except KeyboardInterrupt:
            say(f"Interrupted. {_RESUME}")
            raise
        update_manifest(path, replay=notes)
        shutil.rmtree(path / REPORTS_FOLDER)
    return Trace(path)


def _output_path(trace: Trace, into: str | os.PathLike[str]) -> Path:
    # As a Path, a URL has lost its second slash.
    if re.match(r"\w+:/", os.fspath(into)):
        raise RolltapeError("a replay is written to a directory. Copy it to object storage once it is finished.")
    path = Path(into).expanduser().resolve()
    if Path(trace.location).resolve().is_relative_to(path):
        raise RolltapeError(f"{into} holds the trace that is being replayed. Choose another path.")
    return path


def _notes(trace: Trace, options: Options) -> dict[str, Any]:
    settings = {name: value for name, value in options.settings.items() if name not in _INCIDENTAL}
    essentials = vars(replace(options, engine=str(parse(options.engine)), settings=settings, ray=False, workers=None))
    signed = json.dumps([trace.manifest.get("id"), essentials], sort_keys=True, default=str)
    return {
        "source": scrub(trace.location),
        "mode": options.mode,
        "engine": scrub(options.engine),
        "settings": scrub(options.settings),
        "cold": options.cold,
        "other_weights": options.other_weights,
        "subset": options.is_subset,
        "signature": hashlib.sha256(signed.encode()).hexdigest()[:32],
        "complete": False,
    }


class _Run:
    """Starts engines until every selected rollout is stored or skipped."""

    def __init__(
        self,
        path: Path,
        selected: dict[str, Selected],
        options: Options,
        say: Callable[[str], None],
        progress: Callable[[int, int], None],
    ) -> None:
        self._path = path
        self._selected = selected
        self._options = options
        self._say = say
        self._progress = progress

        self._reports = Reports(path / REPORTS_FOLDER)
        self._skipped = {name: rollout.unreplayable for name, rollout in selected.items() if rollout.unreplayable}
        self._done = output.settle(path)
        self._crashed_before = any(attempt.crashed for attempt in self._reports.attempts())
        self._crashes: list[Crash] = []
        self._conditions_said = set[str]()

    def complete(self, tasks: list[Task]) -> None:
        if self._done:
            self._say(f"Resuming: {len(self._done):,} of {len(self._selected):,} rollouts are already replayed.")
        tasks = self._unfinished(tasks)

        with ExitStack() as stack:
            run = self._run_here
            if tasks and self._options.uses_ray:
                run = stack.enter_context(cluster.connected(self._selected, self._options.workers)).run
            while tasks:
                done_before, crashes = len(self._done), run(tasks, self._meter())
                self._done = output.settle(self._path)
                # So many engines that store nothing do not fail on one rollout. Resuming looks further.
                is_hopeless = sum(crash.raised for crash in crashes) >= _HOPELESS and len(self._done) == done_before
                if is_hopeless and not self._crashed_before:
                    raise self._error(crashes[0])
                tasks = [task for crash in crashes for task in self._after(crash)]

    def result(self) -> dict[str, Any]:
        reasons = self._reports.skipped() | self._skipped
        lacking = (name for name in self._selected if name not in self._done)
        skipped = Counter(reasons.get(name, "the engine returned nothing for them") for name in lacking)
        if not self._done and self._crashes:
            raise self._error(self._crashes[-1])
        if not self._done:
            raise RolltapeError(f"no rollout could be replayed: {scrub('; '.join(list(skipped)[:3]))}.")

        return {
            "selected": len(self._selected),
            "skipped": {scrub(why): count for why, count in skipped.items()},
            "not_reproduced": self._reports.not_reproduced(self._done),
            "conditions": self._reports.conditions(),
            "complete": True,
        }

    def _run_here(self, tasks: list[Task], tick: Callable[[], None]) -> list[Crash]:
        crashes = []
        for task in tasks:
            if crash := run_task(task, tick):
                if not self._suspects_rollout(crash):
                    raise self._error(crash)
                crashes.append(crash)
        return crashes

    def _suspects_rollout(self, crash: Crash) -> bool:
        """An engine that is killed once may have met a fault of the machine's."""
        return crash.was_ready and (crash.raised or self._crashed_before)

    def _after(self, crash: Crash) -> list[Task]:
        """Halves what is left of a task until the rollout that kills the engine stands alone."""
        self._crashes.append(crash)
        halving = self._suspects_rollout(crash)
        if not crash.was_ready or len(self._crashes) > (_MAX_CRASHES if halving else _MAX_LOST_WORKERS):
            raise self._error(crash)
        self._say(f"warning: {crash.message}\nTrying its rollouts again.")
        left = self._unfinished([crash.task])
        if not left or not halving:
            return left

        ids = left[0].job.ids
        if len(crash.task.job.ids) == 1:
            self._skipped[ids[0]] = CRASHED
            return []
        return [crash.task.only(half) for half in (ids[: len(ids) // 2], ids[len(ids) // 2 :]) if half]

    def _error(self, crash: Crash) -> RolltapeError:
        return RolltapeError(crash.message + (f"\n{_RESUME}" if output.settle(self._path) else ""))

    def _unfinished(self, tasks: list[Task]) -> list[Task]:
        left = (task.only([name for name in task.job.ids if name not in self._done]) for task in tasks)
        return [task for task in left if task.job.ids]

    def _meter(self) -> Callable[[], None]:
        total = sum(rollout.tokens for rollout in self._selected.values() if not rollout.unreplayable)
        done = sum(rollout.tokens for name, rollout in self._selected.items() if name in self._done)
        before = self._reports.tokens()

        def tick() -> None:
            for sentence in self._reports.conditions():
                if sentence not in self._conditions_said:
                    self._conditions_said.add(sentence)
                    self._say(printable(sentence))
            self._progress(min(total, done + self._reports.tokens() - before), total)

        return tick
