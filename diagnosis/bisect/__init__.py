"""Finds by experiment what separates a good engine from a bad one: a few settings, or else a release."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rolltape.analysis.listing import TraceLike, opened
from rolltape.diagnosis.bisect.sample import telling_ids, write_excerpt
from rolltape.diagnosis.bisect.search import Outcome, first_bad, smallest_fix
from rolltape.diagnosis.bisect.trials import Trial, Trials, outcome_of
from rolltape.replayer.driver.arguments import differing_settings
from rolltape.replayer.driver.selection import select
from rolltape.replayer.environments.installer import releases_between
from rolltape.replayer.environments.spec import Package, Server, parse
from rolltape.replayer.options import Options, format_setting
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace

# Kept after the first divergence, so that the verdict does not hang on one token.
_TRAILING_TOKENS = 8


@dataclass(frozen=True)
class Bisection:
    settings: dict[str, Any] | None  # restore parity on the bad engine; None if none do
    # Where no settings do: the last good release, any between that cannot run here, and the first bad one.
    releases: list[str]
    fix: str | None  # a command that replays the whole trace with `settings`
    minimal: str  # a small trace from the good engine, on which the bad one diverges
    reproduce: str  # the commands that show that
    trials: list[Trial]


def bisect(
    trace: TraceLike,
    good: str,
    bad: str,
    folder: str | os.PathLike[str] | None = None,
    *,
    rollouts: int = 12,
    candidate: TraceLike | None = None,
    where: str | None = None,
    settings: dict[str, Any] | None = None,
    model: str | None = None,
    weights: Sequence[str] = (),
    force: bool = False,
    say: Callable[[str], None] = lambda text: None,
) -> Bisection:
    """`trace` supplies the tokens; parity is judged against the good engine's replay of them."""
    if rollouts < 1:
        raise RolltapeError(f"--rollouts must be at least 1, not {rollouts}.")
    if any(isinstance(parse(spec), Server) for spec in (good, bad)):
        raise RolltapeError("bisect restarts engines with other settings, so it cannot use a running server.")

    trace = opened(trace)
    allowed = set(select(trace, Options(where=where))) if where else None
    ids = telling_ids(trace, rollouts, allowed, None if candidate is None else opened(candidate))
    if not ids:
        raise RolltapeError(f"{trace.location} has no rollout that can be replayed. `rolltape info` says why.")

    name = Path(trace.location.split("?")[0]).resolve().name
    trials = Trials(Path(folder or f"{name}-bisect"), settings or {}, model, weights, say)
    trials.open(force)
    return _Search(trace, ids, good, bad, trials).run()


class _Search:
    def __init__(self, trace: Trace, ids: list[str], good: str, bad: str, trials: Trials) -> None:
        self._trace, self._ids = trace, ids
        self._good, self._bad = good, bad
        self._trials = trials
        self._sample = trials.excerpt(trace, ids, {})
        self._baseline = trials.replay(self._sample, good, {})

    def run(self) -> Bisection:
        # Outside `judge`, for which an engine that fails is only an outcome.
        candidate = self._trials.replay(self._sample, self._bad, {})
        first = self._trials.judge(self._baseline, self._sample, self._bad, {})
        if first and first.verdict == "inconclusive":
            raise RolltapeError(
                f"inconclusive: {self._good} and {self._bad} have too little of the sample in common to tell whether "
                "they agree. Choose rollouts that both can replay with --where."
            )
        if outcome_of(first):
            raise RolltapeError(
                f"{self._bad} agrees with {self._good} on the {len(self._ids)} sampled rollouts. "
                "Pass a replay that diverged with --candidate, or sample more with --rollouts."
            )

        differing = differing_settings(self._baseline.engine, candidate.engine)
        suspects = {name: value for name, value in differing.items() if name not in self._trials.settings}

        def chosen(names: list[str]) -> dict[str, Any]:
            return {name: value for name, value in suspects.items() if name in names}

        if needed := smallest_fix(list(suspects), lambda names: self._with_settings(chosen(names))):
            fix = self._trials.command(self._trace.location, "fixed", self._bad, chosen(needed))
            return Bisection(chosen(needed), [], fix, *self._minimal(self._bad, {}), self._trials.done)

        # Each release gets the good engine's settings as far as it has them, so that a changed default is not blamed.
        pinned = suspects if self._with_settings(suspects) is False else {}
        releases = self._releases(pinned)
        culprit = releases[-1] if releases else self._bad
        return Bisection(None, releases, None, *self._minimal(culprit, pinned), self._trials.done)

    def _with_settings(self, settings: dict[str, Any]) -> Outcome:
        return outcome_of(self._trials.judge(self._baseline, self._sample, self._bad, settings))

    def _releases(self, pinned: dict[str, Any]) -> list[str]:
        good, bad = parse(self._good), parse(self._bad)
        if not (isinstance(good, Package) and isinstance(bad, Package) and good.version and bad.version):
            return []
        if good.name != bad.name or good.wheel or bad.wheel:
            return []

        between = [f"{good.name}=={version}" for version in releases_between(good.name, good.version, bad.version)]
        self._trials.say(f"No setting restores parity. Searching the {len(between)} releases in between.")
        sample = self._trials.excerpt(self._trace, self._ids, pinned)

        def on_release(release: str) -> Outcome:
            return outcome_of(self._trials.judge(self._baseline, sample, release, {}, keep_engine=False))

        return first_bad([self._good, *between, self._bad], on_release)

    def _minimal(self, bad: str, pinned: dict[str, Any]) -> tuple[str, str]:
        """Writes the trace for a bug report. Returns its path, and the commands that show the divergence on it."""
        path = self._trials.folder / "minimal"
        smallest = self._smallest_failing(bad, pinned)
        write_excerpt(smallest, path, [rollout.id for rollout in smallest.rollouts()], {})

        replay = self._trials.command(str(path), "bad", bad, {})
        if "noise" in smallest.replay:
            replay += " --no-noise"
        return str(path), f"{replay} && rolltape diff {shlex.quote(str(path))} bad"

    def _smallest_failing(self, bad: str, pinned: dict[str, Any]) -> Trace:
        """One rollout up to its first divergence, if that is enough to diverge; else the whole sample."""
        trials = self._trials
        if bad == self._bad:
            failing = trials.judge(self._baseline, self._sample, bad, pinned)
        else:
            failing = trials.judge(self._baseline, trials.excerpt(self._trace, self._ids, pinned), bad, {})

        if failing and (worst := failing.summary.worst):
            tokens = None if worst["position"] is None else worst["position"] + 1 + _TRAILING_TOKENS
            one = trials.excerpt(self._baseline, [worst["rollout"]], pinned, tokens)
            trials.say("Checking that one rollout is enough to show it.")
            if outcome_of(trials.judge(one, one, bad, {}, keep_engine=False)) is False:
                return one
        return trials.excerpt(self._baseline, self._ids, pinned)


def describe(found: Bisection) -> str:
    if found.settings:
        listed = " ".join(format_setting(*setting) for setting in found.settings.items())
        lines = [f"Parity is restored by: {listed}", "", "Check it on the whole trace:", f"  {found.fix}"]
    elif found.releases:
        good, *untested, bad = found.releases
        lines = [f"No setting restores parity. The first bad release is {bad}; {good} is good."]
        if untested:
            lines.append(f"It may also be one of these, which could not be tested: {', '.join(untested)}")
    else:
        lines = ["No setting restores parity. To search the releases, name two of one package, as vllm==VERSION."]

    lines += ["", f"For a bug report, {found.minimal} shows the divergence. It holds prompts from your trace."]
    return "\n".join([*lines, f"  {found.reproduce}"])
