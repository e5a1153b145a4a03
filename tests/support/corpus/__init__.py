"""Real engines' logprobs on five models, and pairs of traces made from them. benchmarks/noise/collect.py wrote it.

Each model has a Parquet file with a row for each rollout that vLLM sampled in bfloat16. A column for each run holds
its logprobs for the same tokens, or null if it left the rollout out. The prompts are kept as numbers and lengths.
"""

import json
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np
import pyarrow.parquet as pq

from rolltape.analysis.noise.model import measure
from rolltape.traces.engine import Engine
from rolltape.traces.rollout import Rollout
from rolltape.traces.storage.manifest import update_manifest
from rolltape.traces.writer import TraceWriter

FOLDER = Path(__file__).parent
MOE, DENSE, LARGE_LOGITS = "granite-3.1-1b-a400m-instruct", "SmolLM2-135M-Instruct", "pythia-160m"
MEASURED_TOKENS = 1500


def models():
    return sorted(file.stem for file in FOLDER.glob("*.parquet"))


@cache
def _read(model):
    table = pq.read_table(FOLDER / f"{model}.parquet")
    engines = {run: Engine(**engine) for run, engine in json.loads(table.schema.metadata[b"engines"]).items()}
    return table.to_pylist(), engines


def engine_of(model, run):
    return _read(model)[1][run]


@cache
def paired(model, baseline, candidate):
    """For each prompt that both runs have, its rollouts as (baseline, candidate)."""
    rows = [row for row in _read(model)[0] if row[baseline] and row[candidate]]
    prompts = groupby(sorted(rows, key=lambda row: row["prompt"]), lambda row: row["prompt"])
    return [[(_rollout(row, baseline), _rollout(row, candidate)) for row in siblings] for _, siblings in prompts]


def _rollout(row, run):
    rollout = Rollout(
        id="",
        prompt_token_ids=np.zeros(row["prompt_tokens"], np.int32),
        token_ids=np.array(row["token_ids"], np.int32),
        logprobs=np.array(row[run], np.float32),
        entropies=np.array(row["entropies"], np.float32) if run == "float32" else None,
        sampling={"temperature": row["temperature"], "top_p": 1.0},
        cached_tokens=row["cached_tokens"] if run == "engine" else None,
    )
    if row.get(f"{run}_top_ids"):
        rollout.top_ids = np.reshape(row[f"{run}_top_ids"], (len(rollout.logprobs), -1))
        rollout.top_logprobs = np.reshape(row[f"{run}_top_logprobs"], rollout.top_ids.shape)
    return rollout


def size_of(prompts):
    return sum(len(pair[0].logprobs) for siblings in prompts for pair in siblings)


def drawn(prompts, tokens, random):
    """Whole prompts with about so many tokens. Past the corpus's size they repeat, as new prompts."""
    pairs, held, size = [], 0, size_of(prompts)
    while held < tokens:
        for index in random.permutation(len(prompts)):
            prompt = prompts[index][0][0].prompt_token_ids + random.integers(40_000, size=1, dtype=np.int32)
            prompt[0] = len(pairs) % 40_000
            for pair in prompts[index]:
                pairs.append([replace(side, id=f"r{len(pairs)}", prompt_token_ids=prompt) for side in pair])
                # One prompt's cache hit must not pass for a thousand.
                if tokens > size:
                    pairs[-1][0].cached_tokens, pairs[-1][1].cached_tokens = 16 * int(random.integers(2)), None
                held += len(pair[0].logprobs)
            if held >= tokens:
                break
    return pairs


def measurement(model, run, random=None):
    """Of a run against the reference in float32: on all tokens, or on a sample like a replay's."""
    prompts = paired(model, "float32", run)
    if random:
        firsts = [prompts[index][0] for index in random.permutation(len(prompts))[:24]]
        pairs, length = firsts, MEASURED_TOKENS // len(firsts)
    else:
        pairs, length = [pair for siblings in prompts for pair in siblings], None

    exact, rounded = ([pair[side].logprobs[:length] for pair in pairs] for side in (0, 1))
    return measure(exact, rounded, [pair[0].sampling["temperature"] for pair in pairs])


def write_pair(folder, model, runs, pairs, random=None, engines=1):
    """Rollout number i goes to the baseline's engine i % engines. With `random`, the noise is measured and stored."""
    paths = folder / "baseline", folder / "candidate"
    for side, count in enumerate([engines, 1]):
        for number in range(count):
            with TraceWriter(paths[side], engine_of(model, runs[side])) as writer:
                for pair in pairs[number::count]:
                    writer.add(pair[side])

    if random:
        dtypes = {engine_of(model, run).dtype for run in runs} - {"float32"}
        noise = {dtype: msgspec.to_builtins(measurement(model, dtype, random)) for dtype in dtypes}
        update_manifest(paths[1], replay={"noise": noise})
    return paths


# Faults. Each changes the pairs' candidates.


def wrong_temperature(pairs, error):
    """To first order, which the reference's entropies give."""
    for _, candidate in pairs:
        if candidate.sampling["temperature"]:
            candidate.logprobs = np.minimum(candidate.logprobs - error * (candidate.logprobs + candidate.entropies), 0)


def bias(pairs, nats, start=0.0):
    """From a share `start` of each rollout on."""
    for _, candidate in pairs:
        late = np.arange(len(candidate.logprobs)) >= start * len(candidate.logprobs)
        candidate.logprobs = np.minimum(candidate.logprobs + np.float32(nats) * late, 0)


def noisy_cache(pairs, factor, random):
    """Half of the rollouts are called cached, whatever they were."""
    for baseline, candidate in pairs:
        baseline.cached_tokens = 16 * int(random.integers(2))
        if baseline.cached_tokens:
            candidate.logprobs = np.minimum(baseline.logprobs + factor * (candidate.logprobs - baseline.logprobs), 0)
