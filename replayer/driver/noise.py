"""Measures a model's rounding noise: the reference scores one small sample in float32 and in 16 bits.

The engine under test takes no part, since a faulty one would excuse itself.
"""

import hashlib
import json
import random
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rolltape.analysis.noise.model import Measurement, dtype_of, measure
from rolltape.replayer.backends.reference import Excerpt, ModelSettings, NoiseJob, model_settings
from rolltape.replayer.backends.sampling import temperature_of
from rolltape.replayer.checkpoints import locate
from rolltape.replayer.driver import cluster
from rolltape.replayer.driver.arguments import carry_over
from rolltape.replayer.driver.plan import Task
from rolltape.replayer.driver.process import last_words, supervised
from rolltape.replayer.environments import download_notice, prepare
from rolltape.replayer.job import save
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace
from rolltape.traces.rollout import Rollout, from_batch
from rolltape.traces.secrets import scrub
from rolltape.traces.storage.cache import cache_root
from rolltape.traces.text import printable

# The sample's generated tokens.
_FEWEST_TOKENS, _MOST_TOKENS = 1500, 8000
# With its prompts, the sample holds 1 in this many of the replay's generated tokens. It is computed twice.
_SHARE = 32
# Noise varies by prompt, so each gives only this many generated tokens while there are others.
_PER_PROMPT = 62
# For each generated token, the sample has room for this many in all.
_LEAST_ROOM, _MOST_ROOM = 4, 16
# A prompt that is cut keeps its start, on which attention rests.
_PROMPT_START = 16
# The rollouts are drawn from random chunks, up to this many tokens.
_READ_TOKENS = 2_000_000
# However short the replay was, the measurement may take this long.
_LEAST_SECONDS = 600

# By dtype, the logprobs of each excerpt.
_Logprobs = dict[str, list[list[float]]]


@dataclass(frozen=True)
class Placement:
    """Where the sample is scored, and for how long at most."""

    engine: str | None = "transformers"  # a SPEC; every vLLM environment has transformers too
    on_cpu: bool = False
    on_cluster: bool = False
    seconds: float | None = None


_IN_THE_REFERENCE = Placement()


class _ScoredSample(msgspec.Struct):
    """The cache holds this and not the measurement, which a later rolltape may fit otherwise."""

    budget: int  # the tokens that the sample had room for
    exact: list[list[float]]
    rounded: list[list[float]]
    temperatures: list[float]

    def measurement(self) -> Measurement:
        return measure(list(map(np.array, self.exact)), list(map(np.array, self.rounded)), self.temperatures)


def noise_of_replay(
    source: Trace, replayed: Trace, tasks: list[Task], on_cluster: bool, seconds: float, say: Callable[[str], None]
) -> dict[str, Any]:
    """For the manifest of a replay that took `seconds`. Empty where there is nothing to measure, or no way to."""
    engines = [*(task.job.recorded for task in tasks), *(chunk.source.engine for chunk in replayed.chunks)]
    dtypes = sorted(set(map(dtype_of, engines)) - {"float32"})
    if not dtypes:
        return {}

    try:
        task = max(tasks, key=lambda task: len(task.job.ids))
        job, limit = task.job, max(_LEAST_SECONDS, seconds / 10)
        if job.server:
            # A GPU here may be the server's, which can need what memory is left.
            placement = Placement(_engine_at_hand(job.model), on_cpu=True, seconds=limit)
        else:
            placement = Placement(task.engine, on_cluster=on_cluster, seconds=limit)
        measured = measure_noise(source, dtypes, _model_of(task), replayed.token_count, placement, job.recorded, say)
    except Exception as error:
        why = str(error).rstrip(".") if isinstance(error, RolltapeError) else repr(error)
        remedy = "`rolltape diff` will assume a typical noise, unless you give it a healthy replay with --control."
        say(printable(scrub(f"warning: this model's rounding noise was not measured: {why}. {remedy}")))
        return {}
    return {name: msgspec.to_builtins(measurement) for name, measurement in measured.items()}


def _model_of(task: Task) -> ModelSettings:
    """As recorded, with the first checkpoint that the task needs. The user's other settings are what is under test."""
    job = task.job
    given = {name: value for name, value in job.settings.items() if name in ("revision", "trust_remote_code")}
    checkpoint = job.checkpoint_at(min(task.versions))
    model = model_settings(locate(job.model) or job.model, job.carried, given)
    return model if checkpoint == job.model else replace(model, checkpoint=checkpoint)


def measure_noise(
    trace: Trace,
    dtypes: Sequence[str] = ("bfloat16",),
    model: ModelSettings | None = None,
    replayed_tokens: int | None = None,
    placement: Placement = _IN_THE_REFERENCE,
    recorded: Engine | None = None,
    say: Callable[[str], None] = lambda text: None,
) -> dict[str, Measurement]:
    """By dtype. The defaults are the trace's own model, and as large a sample as a replay of all of it would take.

    Of a trace with several models, the rollouts of the `recorded` engine's model are sampled.
    """
    recorded = recorded or trace.engine
    model = model or model_settings(str(recorded.model), carry_over(recorded)[0], {})
    budget = (replayed_tokens or trace.token_count) // _SHARE
    budget = min(max(budget, _LEAST_ROOM * _FEWEST_TOKENS), _MOST_ROOM * _MOST_TOKENS)

    files = {name: _cache_file(trace, model, name) for name in dtypes}
    measured = {name: found.measurement() for name, file in files.items() if (found := _recall(file, budget))}
    missing = [name for name in dtypes if name not in measured]
    if not missing:
        return measured

    say(f"Measuring this model's rounding noise in {' and '.join(missing)}. --no-noise skips that.")
    job = NoiseJob(model, ["float32", *missing], draw_sample(trace, budget, recorded.model))
    if placement.on_cluster:
        with cluster.connected({}, None) as nodes:
            logprobs = nodes.call(_score, job, placement, seconds=placement.seconds)
    else:
        logprobs = _score(job, placement)

    for name in missing:
        sample = _scored_sample(job.excerpts, logprobs, name, budget)
        measured[name] = sample.measurement()
        _remember(files[name], sample)
    return measured


def draw_sample(trace: Trace, budget: int, recorded_model: str | None) -> list[Excerpt]:
    """The starts of rollouts with as many distinct prompts as can be, in about `budget` tokens, prompts included."""
    wanted = min(budget // _LEAST_ROOM, _MOST_TOKENS)
    rollouts = _spread_over_prompts(trace, recorded_model)
    count = max(1, min(len(rollouts), wanted // _PER_PROMPT))
    # A few rollouts give more each.
    generated = wanted // count
    prompt_room = max(budget // count - generated, _PER_PROMPT)

    excerpts = []
    for rollout in rollouts:
        prompt, tokens = rollout.prompt_token_ids.tolist(), rollout.token_ids[:generated].tolist()
        if len(prompt) > prompt_room:
            prompt = prompt[:_PROMPT_START] + prompt[_PROMPT_START - prompt_room :]
        excerpts.append(Excerpt((*prompt, *tokens), len(prompt), temperature_of(rollout.sampling)))

        wanted -= len(tokens)
        budget -= len(prompt) + len(tokens)
        if len(excerpts) >= count and (wanted < generated / 2 or budget <= 0):
            break
    return excerpts


def _spread_over_prompts(trace: Trace, recorded_model: str | None) -> list[Rollout]:
    """In a random but repeatable order, in which no prompt comes again before each has come once."""
    shuffler = random.Random(0)
    chunks = [chunk for chunk in trace.chunks if chunk.source.engine.model == recorded_model]
    shuffler.shuffle(chunks)

    by_prompt, tokens = defaultdict[bytes, list[Rollout]](list), 0
    for chunk in chunks:
        for rollout in from_batch(trace.read(chunk)):
            if len(rollout.prompt_token_ids) and len(rollout.token_ids) and not rollout.unreplayable:
                by_prompt[rollout.prompt_token_ids.tobytes()].append(rollout)
            tokens += len(rollout.prompt_token_ids) + len(rollout.token_ids)
        # Long rollouts fill that with few prompts.
        has_prompts = len(by_prompt) >= _MOST_TOKENS // _PER_PROMPT
        if tokens >= _READ_TOKENS * (1 if has_prompts else 8):
            break

    groups = list(by_prompt.values())
    shuffler.shuffle(groups)
    return list(filter(None, chain.from_iterable(zip_longest(*groups))))


def _scored_sample(excerpts: list[Excerpt], logprobs: _Logprobs, dtype: str, budget: int) -> _ScoredSample:
    scored = [number for number, values in enumerate(logprobs["float32"]) if values]
    if not scored:
        raise RolltapeError("the reference can score none of the sampled rollouts.")

    exact, rounded = ([logprobs[name][number] for number in scored] for name in ("float32", dtype))
    if not np.isfinite(np.concatenate(exact + rounded)).all():
        raise RolltapeError(f"the reference's logprobs are not all finite in float32 and {dtype}.")
    return _ScoredSample(budget, exact, rounded, [excerpts[number].temperature for number in scored])


def _engine_at_hand(model: str) -> str | None:
    """For a replay on a server, which has no environment. Nothing is downloaded for the sake of a measurement."""
    from huggingface_hub import try_to_load_from_cache

    is_here = Path(model).expanduser().is_dir()
    with suppress(ValueError):
        is_here = is_here or isinstance(try_to_load_from_cache(model, "config.json"), str)
    if not is_here:
        raise RolltapeError(f"{model} is not on this machine.")

    if not download_notice("transformers"):
        return "transformers"
    if not find_spec("vllm"):
        raise RolltapeError("there is no reference here yet. `rolltape engines --build transformers` installs it.")
    return None


def _score(job: NoiseJob, placement: Placement) -> _Logprobs:
    environment = prepare(placement.engine)
    variables = environment.variables() | {"HF_HUB_OFFLINE": "1"}
    variables.pop("ROLLTAPE_RECORD", None)
    if placement.on_cpu or environment.is_cpu_build:
        variables["CUDA_VISIBLE_DEVICES"] = "-1"

    with tempfile.TemporaryDirectory(prefix="rolltape-") as folder:
        job_file, result, log, lock = (Path(folder, name) for name in ("job.json", "result.json", "log", "lock"))
        save(job, job_file)
        command = [environment.python, "-P", "-m", "rolltape.replayer.backends.reference.noise", job_file, result]
        try:
            with supervised(list(map(str, command)), variables, log, lock) as process:
                code = process.wait(placement.seconds)
        except subprocess.TimeoutExpired:
            raise RolltapeError(f"it was stopped after {placement.seconds:.0f} seconds.") from None

        if code:
            raise RolltapeError(last_words(log, code).removeprefix("RolltapeError: "))
        logprobs: _Logprobs = json.loads(result.read_text())
        return logprobs


def _cache_file(trace: Trace, model: ModelSettings, dtype: str) -> Path:
    key = [trace.digest, model.model, model.checkpoint, model.revision, model.hf_overrides, dtype]
    return cache_root() / "noise" / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.json"


def _recall(file: Path, budget: int) -> _ScoredSample | None:
    """One from a far smaller sample does not serve."""
    try:
        cached = msgspec.json.decode(file.read_bytes(), type=_ScoredSample)
    except (OSError, msgspec.DecodeError):
        return None
    return cached if 2 * cached.budget > budget else None


def _remember(file: Path, cached: _ScoredSample) -> None:
    # A file that is missing or cut short only costs time.
    with suppress(OSError):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_bytes(msgspec.json.encode(cached))
