"""Finds by experiment what separates a good engine from a bad one: a few settings, or else a release."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rolltape.analysis.compare import Comparison
from rolltape.analysis.listing import TraceLike, opened
from rolltape.diagnosis.bisect_sample import telling_ids, write_excerpt
from rolltape.diagnosis.bisect_search import Outcome, first_bad, smallest_fix
from rolltape.diagnosis.bisect_trials import Trial, Trials
from rolltape.replayer.driver.arguments import resolved_settings
from rolltape.replayer.driver.selection import select
from rolltape.replayer.environments.installer import releases_between
from rolltape.replayer.environments.spec import Package, Server, parse
from rolltape.replayer.options import Options, format_setting
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.secrets import scrub
from rolltape.traces.storage.manifest import is_trace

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
    shared = {"settings": settings or {}, "model": model, "weights": weights}
    trials = Trials(Path(folder or f"{name}-bisect"), shared, say)
    trials.open(force)
    return _Search(trace, ids, good, bad, trials).run()


def suspects_of(good: Engine, bad: Engine) -> dict[str, Any]:
    """The good engine's value of each setting that differs, likeliest first."""
    wanted, found = resolved_settings(good), resolved_settings(bad)
    if good.name == "transformers":
        wanted["logprobs_mode"] = "processed_logprobs"
    suspects = {name: value for name, value in wanted.items() if value != found.get(name)}
    if "head_dtype" in found and "head_dtype" not in wanted and good.dtype != "float32":
        suspects["head_dtype"] = "model"
    if {good.runner, bad.runner} == {"MR1", "MR2"}:
        suspects["VLLM_USE_V2_MODEL_RUNNER"] = int(good.runner == "MR2")
    # A forced replay draws no random numbers.
    suspects.pop("seed", None)
    return dict(sorted(suspects.items(), key=lambda item: item[0] != "logprobs_mode"))


class _Search:
    def __init__(self, trace: Trace, ids: list[str], good: str, bad: str, trials: Trials) -> None:
        self._trace, self._good, self._bad, self._trials = trace, good, bad, trials
        self._ids = ids
        self._sample = self._excerpt(trace, ids)
        self._baseline = trials.replay(self._sample, good, {})

    def run(self) -> Bisection:
        # Outside `against`, for which an engine that fails is only an outcome.
        candidate = self._trials.replay(self._sample, self._bad, {})
        if _passes(self._trials.against(self._baseline, self._sample, self._bad, {})):
            raise RolltapeError(
                f"{self._bad} agrees with {self._good} on the {len(self._ids)} sampled rollouts. "
                "Pass a replay that diverged with --candidate, or sample more with --rollouts."
            )
        suspects = suspects_of(self._baseline.engine, candidate.engine)
        suspects = {name: value for name, value in suspects.items() if name not in self._trials.shared["settings"]}

        def with_settings(names: list[str]) -> Outcome:
            chosen = {name: value for name, value in suspects.items() if name in names}
            return _passes(self._trials.against(self._baseline, self._sample, self._bad, chosen))

        if needed := smallest_fix(list(suspects), with_settings):
            settings = {name: suspects[name] for name in needed}
            fix = self._command(self._trace.location, "fixed", self._bad, settings)
            return self._result(settings, [], fix, self._bad, {})
        # Each release gets the good engine's settings as far as it has them, so that a changed default is not blamed.
        pinned = suspects if suspects and with_settings(list(suspects)) is False else {}
        releases = self._releases(pinned)
        return self._result(None, releases, None, releases[-1] if releases else self._bad, pinned)

    def _releases(self, pinned: dict[str, Any]) -> list[str]:
        good, bad = parse(self._good), parse(self._bad)
        if not (isinstance(good, Package) and isinstance(bad, Package) and good.version and bad.version):
            return []
        if good.name != bad.name or good.wheel or bad.wheel:
            return []
        between = [f"{good.name}=={version}" for version in releases_between(good.name, good.version, bad.version)]
        self._trials.say(f"No setting restores parity. Searching the {len(between)} releases in between.")
        sample = self._excerpt(self._trace, self._ids, arguments=pinned)

        def on_release(release: str) -> Outcome:
            return _passes(self._trials.against(self._baseline, sample, release, {}, keep_engine=False))

        return first_bad([self._good, *between, self._bad], on_release)

    def _result(
        self, settings: dict[str, Any] | None, releases: list[str], fix: str | None, bad: str, pinned: dict[str, Any]
    ) -> Bisection:
        minimal = self._trials.folder / "minimal"
        smallest = self._smallest_failing(bad, pinned)
        write_excerpt(smallest, minimal, [rollout.id for rollout in smallest.rollouts()])
        reproduce = (
            f"{self._command(minimal, 'bad', bad, {})} && {shlex.join(['rolltape', 'diff', str(minimal), 'bad'])}"
        )
        return Bisection(settings, releases, fix, str(minimal), reproduce, self._trials.done)

    def _smallest_failing(self, bad: str, pinned: dict[str, Any]) -> Trace:
        """One rollout up to its first divergence, if that is enough to diverge; else the whole sample."""
        if bad == self._bad:
            failing = self._trials.against(self._baseline, self._sample, bad, pinned)
        else:
            failing = self._trials.against(self._baseline, self._excerpt(self._trace, self._ids, None, pinned), bad, {})
        if worst := failing and failing.summary.worst:
            tokens = None if worst["position"] is None else worst["position"] + 1 + _TRAILING_TOKENS
            one = self._excerpt(self._baseline, [worst["rollout"]], tokens, pinned)
            self._trials.say("Checking that one rollout is enough to show it.")
            if _passes(self._trials.against(one, one, bad, {}, keep_engine=False)) is False:
                return one
        return self._excerpt(self._baseline, self._ids, arguments=pinned)

    def _excerpt(
        self, trace: Trace, ids: list[str], tokens: int | None = None, arguments: dict[str, Any] | None = None
    ) -> Trace:
        path = self._trials.place("sample", trace.manifest.get("id"), sorted(ids), tokens, arguments or {})
        return Trace(path) if is_trace(path) else write_excerpt(trace, path, ids, tokens, arguments)

    def _command(self, trace: object, output: str, engine: str, settings: dict[str, Any]) -> str:
        shared = self._trials.shared
        words = ["rolltape", "replay", str(trace), "-o", output, "--engine", engine]
        words += ["--model", shared["model"]] if shared["model"] else []
        words += [word for location in shared["weights"] for word in ("--weights", location)]
        given = scrub(shared["settings"] | settings)
        return shlex.join(scrub(words) + [word for item in given.items() for word in ("--set", format_setting(*item))])


def _passes(comparison: Comparison | None) -> Outcome:
    return None if comparison is None else comparison.verdict != "diverged"


def describe(found: Bisection) -> str:
    if found.settings:
        listed = " ".join(format_setting(*setting) for setting in found.settings.items())
        lines = [f"Parity is restored by: {listed}", "", "Check it on the whole trace:", f"  {found.fix}"]
    elif found.releases:
        good, *untested, bad = found.releases
        lines = [f"No setting restores parity. The first bad release is {bad}; {good} is good."]
        lines += [f"It may also be one of these, which could not be run: {', '.join(untested)}"] * bool(untested)
    else:
        lines = ["No setting restores parity. To search the releases, name two of one package, as vllm==VERSION."]
    lines += ["", f"For a bug report, {found.minimal} shows the divergence. It holds prompts from your trace."]
    return "\n".join([*lines, f"  {found.reproduce}"])
