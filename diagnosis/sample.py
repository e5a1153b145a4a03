"""Draws a sample of bounded size from a comparison, so that diagnosis costs the same however large the traces are."""

import re
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from rolltape.analysis.compare import Comparison
from rolltape.analysis.listing import Pair
from rolltape.analysis.noise.model import noise_floor
from rolltape.analysis.sql.settings import INCIDENTAL, settings_of
from rolltape.diagnosis.case import Case, Scores
from rolltape.replayer.backends.sampling import temperature_of
from rolltape.traces.columns import Array
from rolltape.traces.reader import Trace
from rolltape.traces.rollout import Rollout

ROLLOUTS = 96
TOKENS = 100_000
TOP_K = 8
_WORST = 4
_LEAST_IN_STRATUM = 3
# Settings that differ between any two runs, or that cannot move a logprob.
_IDLE = re.compile(INCIDENTAL + r"|_dir$|path$|served|_digest|pu_blocks|hash_algo|^recorder\.")


def draw(comparison: Comparison) -> Case:
    table = comparison.rollouts
    weights = _choose(table)
    pairs = [_declared_alike(pair) for pair in comparison.pairs(weights)]
    lengths = [len(pair.delta) for pair in pairs]
    baseline = _scores("baseline", comparison.baseline, pairs)
    candidate = _scores("candidate", comparison.candidate, pairs)
    rows = np.repeat(np.arange(len(pairs)), lengths)
    temperatures = np.array([temperature_of(rollout.sampling) for rollout in baseline.rollouts])[rows]
    known = ~_joined([_unknown(rollout) for rollout in baseline.rollouts], lengths, bool)
    known &= ~_joined([_unknown(rollout) for rollout in candidate.rollouts], lengths, bool)
    both_excluded = np.isneginf(baseline.logprobs) & np.isneginf(candidate.logprobs)
    return Case(
        baseline=baseline,
        candidate=candidate,
        is_free=comparison.rules.free,
        settings=_differing_settings(comparison),
        weights=np.array(list(weights.values())),
        rows=rows,
        positions=_joined([np.arange(length) for length in lengths], lengths, int),
        token_ids=_joined([rollout.token_ids for rollout in baseline.rollouts], lengths, int),
        floor=_joined([pair.floor for pair in pairs], lengths, float),
        yardstick=noise_floor(np.nan_to_num(baseline.logprobs), np.nan_to_num(candidate.logprobs), 1) / temperatures,
        open=known & ~both_excluded & ~_joined([pair.edge_flip for pair in pairs], lengths, bool),
    )


def _choose(table: pa.Table) -> dict[int, float]:
    """Rows, with how many each stands for: the worst, then some of every subgroup, however small it is."""

    def column(name: str, missing: Any = -1) -> Array:
        values: Array = table[name].fill_null(missing).to_numpy()
        return values

    paired = np.flatnonzero((column("baseline_chunk") >= 0) & (column("candidate_chunk") >= 0))
    tokens, severity, first = column("tokens", 0), column("severity", 0), column("weight_version")
    budget = int(np.clip(TOKENS / max(1, tokens[paired].mean()), 12, ROLLOUTS))
    if len(paired) <= budget:
        return dict.fromkeys(paired.tolist(), 1.0)
    worst = paired[np.argpartition(-severity[paired], _WORST)[:_WORST]]
    others = paired[~np.isin(paired, worst)]
    versions = first[paired]
    traits = [
        severity >= 1,
        np.maximum(column("cached_tokens"), column("candidate_cached_tokens")) > 0,
        first > versions.min(),
        first > (versions.min() + versions.max()) / 2,
        column("last_weight_version") > first,
        tokens > 2 * tokens[paired].mean(),
        column("prompt_differs", False),
        (column("token_mismatch") >= 0) | (column("baseline_tokens") != column("candidate_tokens")),
        column("non_finite", 0) > 0,
    ]
    strata = np.zeros(len(table), np.int16)
    for bit, trait in enumerate(traits):
        strata |= trait.astype(np.int16) << bit
    strata = strata[others]
    sizes = np.bincount(strata)
    present = int(np.count_nonzero(sizes))
    count = max(_LEAST_IN_STRATUM, budget // present)
    chunks = column("baseline_chunk"), column("candidate_chunk")
    chosen = dict.fromkeys(worst.tolist(), 1.0)
    # The rarest first: they dictate which chunks are read, and the rest can mostly be found in those.
    for stratum in np.argsort(sizes, kind="stable")[-present:]:
        picked = _nearest(others[strata == stratum], count, chunks, list(chosen))
        chosen |= dict.fromkeys(picked.tolist(), sizes[stratum] / len(picked))
    return dict(sorted(chosen.items()))


def _nearest(members: Array, count: int, chunks: tuple[Array, Array], chosen: list[int]) -> Array:
    """Random members, from chunks that the chosen need anyway or else from few others: reading is the main cost."""
    unread = sum(~np.isin(side[members], side[chosen]) for side in chunks)
    numbers = chunks[0][members]
    costs = unread * (len(members) + 1 - np.bincount(numbers)[numbers] + numbers / (numbers.max() + 1))
    least = min(_LEAST_IN_STRATUM, len(members)) - 1
    cheapest = members[costs <= np.partition(costs, least)[least]]
    return np.random.default_rng(0).choice(cheapest, min(count, len(cheapest)), replace=False)


def _scores(name: Literal["baseline", "candidate"], trace: Trace, pairs: list[Pair]) -> Scores:
    rollouts: list[Rollout] = [getattr(pair, name) for pair in pairs]
    lengths = [len(pair.delta) for pair in pairs]
    top_k = min(TOP_K, max((rollout.top_k for rollout in rollouts), default=0))
    top_ids, top_logprobs = np.full((sum(lengths), top_k), -1), np.full((sum(lengths), top_k), -np.inf)
    versions = np.full(sum(lengths), -1)
    for rollout, end, length in zip(rollouts, np.cumsum(lengths), lengths, strict=True):
        if rollout.top_ids is not None and rollout.top_logprobs is not None:
            top_ids[end - length : end, : rollout.top_k] = rollout.top_ids[:length, :top_k]
            top_logprobs[end - length : end, : rollout.top_k] = rollout.top_logprobs[:length, :top_k]
        if (known := rollout.token_versions()) is not None and len(known):
            versions[end - length : end] = known[:length]
    logprobs = _joined([rollout.logprobs for rollout in rollouts], lengths, float)
    events = [event for source in trace.sources for event in source.events]
    return Scores(name, trace.engine, events, rollouts, logprobs, top_ids, top_logprobs, versions)


def _joined(arrays: list[Array], lengths: list[int], dtype: type) -> Array:
    parts = [array[:length] for array, length in zip(arrays, lengths, strict=True)]
    return np.concatenate([np.empty(0), *parts]).astype(dtype)


def _unknown(rollout: Rollout) -> Array:
    return np.zeros(len(rollout.token_ids), bool) if rollout.unknown is None else rollout.unknown


def _declared_alike(pair: Pair) -> Pair:
    """The baseline's sampling parameters are the declared ones; the candidate's fill in what it lacks."""
    assert pair.baseline and pair.candidate
    return replace(pair, baseline=replace(pair.baseline, sampling=pair.candidate.sampling | pair.baseline.sampling))


def _differing_settings(comparison: Comparison) -> dict[str, tuple[Any, Any]]:
    rows = (row for row in settings_of(comparison).to_pylist() if row["differs"])
    return {row["name"]: (row["baseline"], row["candidate"]) for row in rows if not _IDLE.search(row["name"])}
