"""What digests and events prove. An optimizer step moves logprobs far less than rounding does, so deltas cannot."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

import pyarrow as pa
import pyarrow.compute as pc

from rolltape.analysis.noise.groupings import ObservedSpans
from rolltape.analysis.pairing.alignment import NO_VERSION
from rolltape.analysis.summary import SIDES, Finding
from rolltape.traces.engine import Event
from rolltape.traces.identity import same_parts
from rolltape.traces.reader import Source, Trace
from rolltape.traces.storage.layout import TRAINER
from rolltape.traces.text import counted

# Why a replay skipped a rollout, as its manifest says it.
CRASHED = "they crash the engine"
# One update that changes nothing is usual: before validation, or at a learning rate of 0.
_FROZEN_UPDATES = 2
# vLLM caches whole pages, whose size is a multiple of this.
_PAGE = 16
# These compute every rollout from nothing.
_WITHOUT_CACHE = (TRAINER, "transformers")


def evidence(traces: tuple[Trace, Trace], spans: ObservedSpans, rollouts: pa.Table) -> list[Finding]:
    weights = _other_weights(traces, spans) or _frozen_weights(traces, spans)
    return [finding for finding in (weights, *_stale_cache(traces, rollouts), *_crashes(traces)) if finding]


@dataclass(frozen=True)
class _Digests:
    embedding: str | None = None
    parts: str | None = None


def _digests(source: Source, version: int) -> _Digests:
    # A reference merges an adapter into the weights, where an engine keeps it apart.
    if "adapter" in source.event_counts:
        return _Digests()

    if update := source.updates.get(version):
        found = (update.details.get(name) for name in ("weights_digest", "part_digests"))
        return _Digests(*(digest if isinstance(digest, str) else None for digest in found))
    if version == 0 or (version == NO_VERSION and not source.updates):
        return _Digests(source.engine.weights_digest, source.engine.part_digests)
    return _Digests()


def _differing_parts(one: _Digests, other: _Digests) -> list[str]:
    differing = [name.partition(":")[0] for name, same in same_parts(one.parts, other.parts).items() if not same]
    return ["embedding"] * bool(one.embedding and other.embedding and one.embedding != other.embedding) + differing


def _other_weights(traces: tuple[Trace, Trace], spans: ObservedSpans) -> Finding | None:
    # Digests are of values rounded to bfloat16, which float16 has rounded otherwise before.
    if len({trace.engine.dtype == "float16" for trace in traces}) > 1:
        return None
    keys = ["baseline_source", "baseline_version", "candidate_source", "candidate_version"]
    table = pa.table({name: getattr(spans, name) for name in [*keys, "tokens"]})
    combinations = table.group_by(keys, use_threads=False).aggregate([("tokens", "sum"), ("tokens", "count")])

    digests, differing_parts, differing = cache(_digests), cache(_differing_parts), []
    for row in combinations.to_pylist():
        one = digests(traces[0].sources[row["baseline_source"]], row["baseline_version"])
        other = digests(traces[1].sources[row["candidate_source"]], row["candidate_version"])
        if parts := differing_parts(one, other):
            differing.append(row | {"parts": parts})
    if not differing:
        return None

    first = min(differing, key=lambda row: row["baseline_version"])
    rollouts, tokens = (int(sum(row[name] for row in differing)) for name in ("tokens_count", "tokens_sum"))
    message = (
        f"Digests show that the sides held different weights for {counted(tokens, 'token')}, first under weight "
        f"version {max(first['baseline_version'], 0)}: they differ in {', '.join(first['parts'])}."
    )
    return Finding("weights-differ", True, rollouts, tokens, message)


def _frozen_weights(traces: tuple[Trace, Trace], spans: ObservedSpans) -> Finding | None:
    """A trainer logs no digests, but it does not send the same weights step after step."""
    sides = [(spans.baseline_source, spans.baseline_version), (spans.candidate_source, spans.candidate_version)]
    for side, trace, other, (sources, versions) in zip(SIDES, traces, traces[::-1], sides, strict=True):
        if other.engine.name != TRAINER or trace.replay:
            continue
        for number, source in enumerate(trace.sources):
            latest_first = (source.updates[version] for version in sorted(source.updates, reverse=True))
            frozen = list(takewhile(lambda update: update.details.get("changed") is False, latest_first))
            if len(frozen) < _FROZEN_UPDATES:
                continue

            since = frozen[-1].weight_version
            if (affected := (sources == number) & (versions >= since)).any():
                message = (
                    f"The trainer sent {len(frozen):,} updates in a row that changed no weights in the {side}'s "
                    f"engine {source.name}, from weight version {since} on."
                )
                tokens = int(spans.tokens[affected].sum(dtype=float))
                return Finding("weights-differ", True, int(affected.sum()), tokens, message, side=side)
    return None


def _stale_cache(traces: tuple[Trace, Trace], rollouts: pa.Table) -> Iterator[Finding]:
    """Where one side is proved to have read KV of older weights, and the other not to."""
    for side, trace, other in zip(SIDES, traces, traces[::-1], strict=True):
        stale = [name for source in trace.sources for name in _stale_rollouts(trace, source)]
        if not stale:
            continue

        found = rollouts.filter(pc.and_(pc.is_in(rollouts["id"], pa.array(stale)), pc.greater(rollouts["tokens"], 0)))
        if other.engine.name not in _WITHOUT_CACHE:
            found = found.filter(pc.is_in(found["id"], pa.array(_fresh_rollouts(other), pa.string())))
        if len(found):
            count = counted(len(found), "rollout")
            message = f"Only the {side} read a prefix that was cached under older weights, in {count}."
            tokens, example = pc.sum(found["tokens"]).as_py(), found["id"][0].as_py()
            yield Finding("stale-cache", True, len(found), tokens, message, example, side=side)


@dataclass(frozen=True)
class _Start:
    """How a rollout began."""

    id: str
    version: int
    time: float
    cached_tokens: int | None
    lora: str | None
    first_page: tuple[object, ...]  # all that keys it in the cache


def _starts(trace: Trace, source: Source) -> Iterator[_Start]:
    for batch in (trace.read(chunk) for chunk in trace.chunks if chunk.source is source):
        heads = batch.select(["id", "time", "cached_tokens", "lora", "cache_salt"])
        heads = heads.append_column("versions", pc.list_slice(batch["versions"], 0, 1))
        heads = heads.append_column("page", pc.list_slice(batch["prompt_token_ids"], 0, _PAGE))

        for row in heads.to_pylist():
            version, page = (row["versions"] or [0])[0], (row["cache_salt"], row["lora"], *row["page"])
            yield _Start(row["id"], version, row["time"] or 0, row["cached_tokens"], row["lora"], page)


def _stale_rollouts(trace: Trace, source: Source) -> list[str]:
    """The first page tells: vLLM evicts it last, so once it is computed again, no older one follows it."""
    if not source.kept_stale_cache:
        return []

    starts = defaultdict[tuple[object, ...], list[_Start]](list)
    for start in _starts(trace, source):
        starts[start.first_page].append(start)

    update_of, stale = cache(source.updates.get), []
    for sharing in starts.values():
        held_since, is_stale = None, False
        # Of those that may have come together, the one that computed the page is taken to be first.
        for start in sorted(sharing, key=lambda start: (start.version, start.time, bool(start.cached_tokens))):
            if not start.cached_tokens:
                is_stale = False
            elif held_since is not None and start.version > held_since:
                passed = [update_of(version) for version in range(held_since + 1, start.version + 1)]
                is_kept = all(event and event.details.get("prefix_cache_kept") for event in passed)
                is_stale = is_kept and (is_stale or any(event and _changes(event, start) for event in passed))
            held_since = start.version
            stale += [start.id] * is_stale
    return stale


def _changes(update: Event, start: _Start) -> bool:
    """An adapter's update leaves the rollouts without one alone."""
    return bool(update.details.get("changed") and (start.lora or not update.details.get("lora")))


def _fresh_rollouts(trace: Trace) -> list[str]:
    fresh = []
    for source in trace.sources:
        cleared = {v for v, event in source.updates.items() if event.details.get("prefix_cache_kept") is False}
        fresh += [start.id for start in _starts(trace, source) if start.cached_tokens == 0 or start.version in cleared]
    return fresh


def _crashes(traces: tuple[Trace, Trace]) -> Iterator[Finding]:
    for side, trace in zip(SIDES, traces, strict=True):
        if count := trace.replay.get("skipped", {}).get(CRASHED):
            message = f"The {side}'s engine crashed on {counted(count, 'rollout')}."
            yield Finding("crash", True, count, 0, message, side=side)
