"""Draws a sample of bounded size from a comparison, so that diagnosis costs the same however large the traces are."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from rolltape.analysis.compare import Comparison
from rolltape.analysis.listing import Pair
from rolltape.analysis.sql.settings import settings_of
from rolltape.analysis.summary import SideName
from rolltape.diagnosis.case import Case, Scores
from rolltape.traces.columns import Array
from rolltape.traces.engine import HARMLESS
from rolltape.traces.reader import Trace
from rolltape.traces.rollout import Rollout

ROLLOUTS = 96
TOKENS = 100_000
TOP_K = 8
_WORST = 4
_LEAST_IN_STRATUM = 3


def draw(comparison: Comparison) -> Case:
    weights = _choose(comparison.rollouts)
    pairs = [_declared_alike(pair) for pair in comparison.pairs(weights)]
    baseline = _scores("baseline", comparison.baseline, pairs)
    candidate = _scores("candidate", comparison.candidate, pairs)

    lengths = [len(pair.delta) for pair in pairs]
    rows = np.repeat(np.arange(len(pairs)), lengths)
    floor = _joined(pairs, [pair.floor for pair in pairs], float)

    # None of these tokens is a fault.
    closed = _joined(pairs, [pair.edge_flip for pair in pairs], bool)
    closed |= np.isneginf(baseline.logprobs) & np.isneginf(candidate.logprobs)
    for side in baseline, candidate:
        closed |= _joined(pairs, [_unknown(rollout) for rollout in side.rollouts], bool)

    return Case(
        baseline=baseline,
        candidate=candidate,
        is_free=comparison.rules.free,
        settings=_differing_settings(comparison),
        noise=comparison.noise,
        findings=[finding for finding in comparison.summary.findings if finding.diverges],
        weights=np.array(list(weights.values())),
        fork_severities=np.array([pair.fork_severity for pair in pairs]),
        rows=rows,
        positions=np.arange(len(rows)) - np.searchsorted(rows, rows),
        token_ids=_joined(pairs, [rollout.token_ids for rollout in baseline.rollouts], int),
        floor=floor,
        marked=_joined(pairs, [pair.divergent for pair in pairs], bool),
        expected=floor / comparison.noise.tail,
        open=~closed,
    )


def _choose(table: pa.Table) -> dict[int, float]:
    """Rows, with how many each stands for: the worst, then some of every stratum, however small it is."""
    chunks = _column(table, "baseline_chunk"), _column(table, "candidate_chunk")
    paired = np.flatnonzero((chunks[0] >= 0) & (chunks[1] >= 0))
    mean_length = _column(table, "tokens", 0)[paired].sum() / max(1, len(paired))
    budget = int(np.clip(TOKENS / max(1, mean_length), 12, ROLLOUTS))
    if len(paired) <= budget:
        return dict.fromkeys(paired.tolist(), 1.0)

    severity = _column(table, "severity", 0)
    worst = paired[np.argpartition(-severity[paired], _WORST)[:_WORST]]
    chosen = dict.fromkeys(worst.tolist(), 1.0)

    others = paired[~np.isin(paired, worst)]
    strata = _strata(table, paired, mean_length)[others]
    sizes = np.bincount(strata)
    present = int(np.count_nonzero(sizes))
    count = max(_LEAST_IN_STRATUM, budget // present)

    # The rarest first: they dictate which chunks are read, and the rest can mostly be found in those.
    for stratum in np.argsort(sizes, kind="stable")[-present:]:
        picked = _nearest(others[strata == stratum], count, chunks, list(chosen))
        chosen |= dict.fromkeys(picked.tolist(), sizes[stratum] / len(picked))
    return dict(sorted(chosen.items()))


def _strata(table: pa.Table, paired: Array, mean_length: float) -> Array:
    """A number for each rollout, with one bit for each trait that a fault may go by."""
    versions = _column(table, "weight_version")
    oldest, newest = versions[paired].min(), versions[paired].max()
    traits = [
        _column(table, "severity", 0) >= 1,
        np.maximum(_column(table, "cached_tokens"), _column(table, "candidate_cached_tokens")) > 0,
        versions > oldest,
        versions > (oldest + newest) / 2,
        _column(table, "last_weight_version") > versions,
        _column(table, "tokens", 0) > 2 * mean_length,
        _column(table, "prompt_differs", False),
        (_column(table, "token_mismatch") >= 0)
        | (_column(table, "baseline_tokens") != _column(table, "candidate_tokens")),
        _column(table, "non_finite", 0) > 0,
    ]

    strata = np.zeros(len(table), np.int16)
    for bit, trait in enumerate(traits):
        strata |= trait.astype(np.int16) << bit
    return strata


def _nearest(members: Array, count: int, chunks: tuple[Array, Array], chosen: list[int]) -> Array:
    """Random members, from chunks that the chosen need anyway or else from few others: reading is the main cost."""
    unread = sum(~np.isin(side[members], side[chosen]) for side in chunks)

    # Of the unread chunks, the one with the most members is cheapest; its number breaks a tie.
    numbers = chunks[0][members]
    elsewhere = len(members) - np.bincount(numbers)[numbers]
    costs = unread * (1 + elsewhere + numbers / (numbers.max() + 1))

    least = min(_LEAST_IN_STRATUM, len(members)) - 1
    cheapest = members[costs <= np.partition(costs, least)[least]]
    return np.random.default_rng(0).choice(cheapest, min(count, len(cheapest)), replace=False)


def _column(table: pa.Table, name: str, missing: int = -1) -> Array:
    return np.asarray(table[name].fill_null(missing))


def _scores(name: SideName, trace: Trace, pairs: list[Pair]) -> Scores:
    rollouts: list[Rollout] = [getattr(pair, name) for pair in pairs]
    lengths = [len(pair.delta) for pair in pairs]
    top_k = min(TOP_K, max((rollout.top_k for rollout in rollouts), default=0))

    top_ids = np.full((sum(lengths), top_k), -1)
    top_logprobs = np.full(top_ids.shape, -np.inf)
    versions = np.full(sum(lengths), -1)
    for rollout, end, length in zip(rollouts, np.cumsum(lengths), lengths, strict=True):
        tokens = slice(end - length, end)
        if rollout.top_ids is not None and rollout.top_logprobs is not None:
            top_ids[tokens, : rollout.top_k] = rollout.top_ids[:length, :top_k]
            top_logprobs[tokens, : rollout.top_k] = rollout.top_logprobs[:length, :top_k]
        if (known := rollout.token_versions()) is not None and len(known):
            versions[tokens] = known[:length]

    logprobs = _joined(pairs, [rollout.logprobs for rollout in rollouts], float)
    events = [event for source in trace.sources for event in source.events]
    return Scores(name, trace.engine, events, rollouts, logprobs, top_ids, top_logprobs, versions)


def _joined(pairs: list[Pair], arrays: list[Array], dtype: type) -> Array:
    """One array for each pair, cut to the tokens that were compared."""
    parts = [array[: len(pair.delta)] for pair, array in zip(pairs, arrays, strict=True)]
    return np.concatenate([np.empty(0), *parts]).astype(dtype)


def _unknown(rollout: Rollout) -> Array:
    return np.zeros(len(rollout.token_ids), bool) if rollout.unknown is None else rollout.unknown


def _declared_alike(pair: Pair) -> Pair:
    """The baseline's sampling parameters are the declared ones; the candidate's fill in what it lacks."""
    assert pair.baseline and pair.candidate
    sampling = pair.candidate.sampling | pair.baseline.sampling
    return replace(pair, baseline=replace(pair.baseline, sampling=sampling))


def _differing_settings(comparison: Comparison) -> dict[str, tuple[Any, Any]]:
    return {
        row["name"]: (row["baseline"], row["candidate"])
        for row in settings_of(comparison).to_pylist()
        if row["differs"] and not re.search(HARMLESS, row["name"])
    }
