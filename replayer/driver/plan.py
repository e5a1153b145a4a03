"""Turns the selected rollouts into jobs, one for each engine that has to be started, and says what it decided."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from rolltape.replayer.backends.identity import DUMMY_START
from rolltape.replayer.checkpoints import checkpoints_of, is_adapter, locate
from rolltape.replayer.driver.arguments import carry_over, lost_its_arguments, on_one_engine, without_model
from rolltape.replayer.driver.selection import Filler, Selected, primers_of, stale_fillers
from rolltape.replayer.environments.spec import Server, is_reference, parse
from rolltape.replayer.job import Backend, Job, updates_in
from rolltape.replayer.options import Options, list_settings
from rolltape.replayer.reports import Message, Reporter
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Source, Trace

# A replay passes these by itself, as `LLM` does the last.
_SET_ANYWAY = {"model", "skip_tokenizer_init", "disable_log_stats"}


@dataclass(frozen=True)
class Task:
    """A job, with what only the driver knows of it."""

    job: Job
    engine: str | None  # the SPEC
    withheld: list[str]  # recorded arguments that only the user may pass again
    fillers: dict[str, set[Filler]]
    scored_cold: set[str]  # rollouts that read a stale prefix cache, which only decoding repeats
    versions: set[int]  # the weight versions that its rollouts were sampled under

    def only(self, ids: list[str]) -> "Task":
        primers = [primer.id for primer in primers_of(ids, self.fillers)]
        return replace(self, job=replace(self.job, ids=ids, primers=primers))

    def report(self, reporter: Reporter) -> None:
        job = self.job
        reporter.send(Message("start", ids=job.ids))

        if not job.server:
            for location, group in groupby(sorted(self.versions), lambda version: job.weights.get(version, job.model)):
                first, *later = group
                versions = f"versions {first} to {later[-1]}" if later else f"version {first}"
                reporter.condition(f"Weight {versions}: {location}")
        # The reference takes few of vLLM's arguments, and reports for itself those that matter.
        if job.backend == "vllm":
            self._report_arguments(reporter)

        if not job.check_identity:
            reporter.not_reproduced("a check that the weights are the recorded ones (--other-weights)")
        for name in self.withheld:
            reporter.not_reproduced(
                f"the engine argument {name} (it may name code: pass it with --set if you trust it)"
            )
        for name in self.scored_cold.intersection(job.ids):
            reporter.not_reproduced("the prefix that they read from the cache of earlier weights", name)

    def _report_arguments(self, reporter: Reporter) -> None:
        recorded, passed = self.job.recorded.arguments, self.job.arguments
        if lost_its_arguments(self.job.recorded):
            reporter.condition(
                "The recording does not say which arguments were set, so its resolved ones are used, as --pin."
            )
        if changed := {
            name: value for name, value in passed.items() if not name.isupper() and recorded.get(name) != value
        }:
            reporter.condition(f"Arguments that the recording did not pass: {list_settings(changed)}.")
        if left_out := sorted(recorded.keys() - passed.keys() - _SET_ANYWAY | set(self.withheld)):
            reporter.condition(f"Recorded arguments that are left out: {', '.join(left_out)}.")


def plan(trace: Trace, selected: dict[str, Selected], output: Path, options: Options) -> list[Task]:
    by_source = defaultdict[Source, list[str]](list)
    for name, rollout in selected.items():
        if not rollout.unreplayable:
            by_source[rollout.source].append(name)

    tasks: dict[str, Task] = {}
    for source, ids in by_source.items():
        task = _task(trace, source, {name: selected[name] for name in ids}, output, options)
        merged = tasks.setdefault(_engine_key(task.job), task)
        if merged is not task:
            merged.job.ids.extend(ids)
            merged.job.writers.append(source.name)
            merged.versions.update(task.versions)
    return list(tasks.values())


def _engine_key(job: Job) -> str:
    """Equal for writers that one engine can replay together. Weight versions count per writer."""
    timeline = job.writers if job.updates else None
    digests = [job.recorded.weights_digest, job.recorded.part_digests, job.recorded.tokenizer_digest]
    return json.dumps([job.model, job.carried, job.weights, digests, timeline], sort_keys=True)


def _task(trace: Trace, source: Source, selected: dict[str, Selected], output: Path, options: Options) -> Task:
    ids = list(selected)
    spec = parse(options.engine)
    server = spec.url if isinstance(spec, Server) else None
    backend: Backend = "http" if server else "reference" if is_reference(spec) else "vllm"
    if server and (options.pin or options.weights or options.cold):
        raise RolltapeError("a running server keeps its own settings and weights. Leave out --pin, --weights, --cold.")

    settings = dict(options.settings)
    named_model = str(settings.pop("model", None) or options.model or "")
    carried, withheld = carry_over(source.engine, options.pin)
    carried = on_one_engine(carried, source.engine, settings)
    withheld = [name for name in withheld if name.split(".")[0] not in settings]
    if server:
        carried, withheld = {}, []
    if backend == "reference" and options.pin and "dtype" in carried:
        settings.setdefault("dtype", carried["dtype"])

    stale = {} if options.cold else stale_fillers(trace, source)
    fillers = stale if backend == "vllm" and options.mode != "score" else {}
    versions = {version for rollout in selected.values() for version in rollout.versions}
    versions.update(*(primer.versions for primer in primers_of(ids, fillers)))

    weights = _weights(source, versions, options, named_model)
    if not options.other_weights and 0 not in weights:
        _check_first_adapters(source, selected.values())
    model = named_model or source.engine.model or next(iter(weights.values()), None)
    if not model:
        raise RolltapeError(f"{trace.location} does not say which model it is of. Name it with --model.")

    job = Job(
        backend=backend,
        source=trace.location if "://" in trace.location else str(Path(trace.location).absolute()),
        ids=ids,
        output=str(output),
        model=model if server else locate(model) or model,
        mode=options.mode,
        carried=without_model(carried, source.engine.model) if model != source.engine.model else carried,
        settings=settings,
        weights=weights,
        cold=options.cold,
        check_identity=not options.other_weights,
        top_k=options.top_k,
        recorded=source.engine,
        events=source.events,
        writers=[source.name],
        salvage=trace.salvage,
        server=server,
    )
    scored_cold = stale.keys() - fillers.keys()
    return Task(job, options.engine and str(spec), withheld, fillers, scored_cold, versions or {0}).only(ids)


def _weights(source: Source, used: set[int], options: Options, named_model: str | None) -> dict[int, str]:
    """Stops where a rollout would meet other weights than it was sampled under: that would read as a divergence."""
    updates = updates_in(source.events)
    weights = checkpoints_of(options.weights, sorted({0, *used, *updates}), source.events)
    weights = _adapters_in_place(source) | weights

    # Loading the same weights again starts a version too.
    at_start = {0}
    for version in sorted(updates.keys() - weights.keys()):
        if updates[version].get("changed") is False and version - 1 in weights:
            weights[version] = weights[version - 1]
        elif updates[version].get("changed") is False and version - 1 in at_start:
            at_start.add(version)

    if options.other_weights:
        # Each version that is not named keeps the weights of the last one that is.
        for version in sorted(used - weights.keys()):
            if earlier := [given for given in weights if given < version]:
                weights[version] = weights[max(earlier)]
        return weights

    # With a digest, the back end can tell whether real weights had been loaded in time.
    began_with_dummy = source.engine.arguments.get("load_format") == "dummy"
    if began_with_dummy and not source.engine.weights_digest and 0 in (used or {0}):
        raise RolltapeError(DUMMY_START)

    # One version alone is the model's, if the user says so or the trace knows of no other.
    covered = used if len(used) == 1 and not options.weights and (named_model or not updates) else at_start
    if missing := sorted(used - covered - weights.keys()):
        shown = ", ".join(map(str, missing[:8])) + (", ..." if len(missing) > 8 else "")
        raise RolltapeError(
            f"the weights changed during the recording, and there is no checkpoint for weight version {shown}. "
            "Give them with --weights 'checkpoints/{version}', or select one version with --weight-version."
        )
    return weights


def _adapters_in_place(source: Source) -> dict[int, str]:
    """Updates that loaded the last adapter to be saved in a folder. Its digest will show whether it is still that."""
    digested = {(event.weight_version, event.details.get("path")) for event in source.events if event.kind == "adapter"}
    last = {path: version for version, path in sorted(_loaded_adapters(source).items())}
    return {version: path for path, version in last.items() if (version, path) in digested and is_adapter(path)}


def _loaded_adapters(source: Source) -> dict[int, str]:
    paths = {version: (details.get("lora") or {}).get("path") for version, details in updates_in(source.events).items()}
    return {version: path for version, path in paths.items() if isinstance(path, str)}


def _check_first_adapters(source: Source, rollouts: Iterable[Selected]) -> None:
    """Version 0 takes each adapter from where it was recorded, unless the trainer went on to save others there."""
    overwritten = set(_loaded_adapters(source).values())
    for rollout in rollouts:
        if rollout.adapter in overwritten and 0 in rollout.versions:
            raise RolltapeError(
                f"the LoRA adapter at {rollout.adapter} was overwritten after weight version 0, or was never saved. "
                "Name that version's adapter with --weights 0=PATH."
            )
