"""The small traces that a bisection makes: the sample that it replays, and the one for a bug report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from rolltape.analysis.compare import compare
from rolltape.traces.columns import lengths_of
from rolltape.traces.format.schema import TOKEN_FIELDS, TOP_FIELDS
from rolltape.traces.reader import Source, Trace
from rolltape.traces.rollout import Rollout, from_batch
from rolltape.traces.storage.manifest import update_manifest
from rolltape.traces.storage.output import new_trace
from rolltape.traces.writer import TraceWriter

# A large trace is looked at in this many places, evenly spread.
_CHUNKS = 16


@dataclass(frozen=True)
class _Choice:
    length: int
    ids: list[str]  # the rollout, after the one that filled the prefix cache for it


def telling_ids(trace: Trace, count: int, allowed: set[str] | None, candidate: Trace | None) -> list[str]:
    """The rollouts that diverged most in `candidate`; without one, the longest of each kind, kind by kind."""
    if candidate:
        worst = compare(trace, candidate).rollouts.sort_by([("severity", "descending")])
        ranked: Iterable[str] = (name for name in worst["id"].to_pylist() if allowed is None or name in allowed)
    else:
        kinds = [sorted(kind, key=lambda choice: -choice.length) for kind in _kinds(trace, allowed)]
        in_turn = filter(None, chain(*zip_longest(*kinds)))
        ranked = chain.from_iterable(choice.ids for choice in in_turn)
    return list(islice(dict.fromkeys(ranked), count))


def _kinds(trace: Trace, allowed: set[str] | None) -> Iterable[list[_Choice]]:
    """Faults differ by sampling parameters, adapter, use of the prefix cache, and weight updates in flight."""
    kinds = defaultdict[object, list[_Choice]](list)
    first_of_group: dict[str, str] = {}
    stride = ceil(len(trace.chunks) / _CHUNKS) if allowed is None else 1

    for chunk in trace.chunks[:: stride or 1]:
        batch = trace.read(chunk)
        tokens, spans = lengths_of(batch["token_ids"]), lengths_of(batch["versions"])
        lengths = tokens + lengths_of(batch["prompt_token_ids"])
        rows = batch.select(["id", "group", "sampling", "lora", "cached_tokens", "unreplayable"]).to_pylist()

        for number, row in enumerate(rows):
            name, is_cached = row["id"], bool(row["cached_tokens"])
            if tokens[number] and not row["unreplayable"] and (allowed is None or name in allowed):
                first = first_of_group.setdefault(row["group"] or name, name)
                kind = row["sampling"], row["lora"], is_cached, spans[number] > 1
                kinds[kind].append(_Choice(lengths[number], [first, name] if is_cached else [name]))
    return kinds.values()


def write_excerpt(
    trace: Trace, path: Path, ids: list[str], arguments: dict[str, Any], tokens: int | None = None
) -> Trace:
    """These rollouts, cut to `tokens`, as if their engine had also been given `arguments`."""
    with new_trace(path, force=True) as draft:
        for source in trace.sources:
            if rollouts := list(_rollouts(trace, source, set(ids))):
                engine = replace(source.engine, arguments=source.engine.arguments | arguments)
                with TraceWriter(draft, engine) as writer:
                    writer.add_events(source.events)
                    for rollout in rollouts:
                        writer.add(_cut(rollout, tokens) if tokens else rollout)

        # An excerpt may be too small to measure the noise on again.
        if noise := trace.replay.get("noise"):
            update_manifest(draft, replay={"noise": noise})
    return Trace(path)


def _rollouts(trace: Trace, source: Source, ids: set[str]) -> Iterator[Rollout]:
    for chunk in trace.chunks:
        if chunk.source is source:
            batch = trace.read(chunk)
            yield from from_batch(batch.filter([name in ids for name in batch["id"].to_pylist()]))


def _cut(rollout: Rollout, tokens: int) -> Rollout:
    per_token = ["unknown", *(column.name for column in TOKEN_FIELDS + TOP_FIELDS)]
    cut = {name: values[:tokens] for name in per_token if (values := getattr(rollout, name)) is not None}

    if rollout.versions is not None and rollout.version_starts is not None:
        spans = np.searchsorted(rollout.version_starts, tokens)
        cut |= {"versions": rollout.versions[:spans], "version_starts": rollout.version_starts[:spans]}
    return replace(rollout, **cut, preempted_at=None)
