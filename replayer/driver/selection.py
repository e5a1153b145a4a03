"""Picks the rollouts to run, keeping a few numbers about each and none of its tokens.

A rollout may have read KV that others had cached under earlier weights, and comes out as recorded only if those run
before it. A selection, a shard or a resumed replay may lack them, so they run too, as primers, and are then discarded.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rolltape.replayer.job import updates_in
from rolltape.replayer.options import Options
from rolltape.traces.columns import Array, lengths_of
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Source, Trace
from rolltape.traces.rollout import Rollout, from_batch

# vLLM caches whole blocks, whose size is a multiple of this.
_BLOCK = 16


class Selected(NamedTuple):
    source: Source
    group: str
    tokens: int
    versions: tuple[int, ...]
    unreplayable: str | None
    adapter: str | None = None  # its path


def select(trace: Trace, options: Options) -> dict[str, Selected]:
    """By id, in stored order."""
    wanted = None if options.ids is None else set(options.ids)
    if options.where:
        matching = _matching(trace, options.where)
        wanted = matching if wanted is None else wanted & matching
    versions = set(options.weight_versions)

    selected = {}
    for name, rollout in _listed(trace):
        is_wanted = wanted is None or name in wanted
        is_in_versions = not versions or versions.issuperset(rollout.versions or [0])
        if is_wanted and is_in_versions and not (options.limit and rollout.unreplayable):
            selected[name] = rollout
        if len(selected) == options.limit:
            break

    if not selected:
        raise RolltapeError(f"no rollout of {trace.location} is selected. `rolltape info` shows what it holds.")
    return selected


def _listed(trace: Trace) -> Iterator[tuple[str, Selected]]:
    for chunk in trace.chunks:
        batch = trace.read(chunk)
        columns = [batch[name].to_pylist() for name in ("id", "group", "versions", "unreplayable", "lora")]
        adapters = {lora: json.loads(lora).get("path") for lora in set(columns[-1]) if lora}
        counts = [lengths_of(batch[name]).tolist() for name in ("token_ids", "prompt_token_ids")]

        for name, group, versions, why, lora, tokens, prompt in zip(*columns, *counts, strict=True):
            why = why or (not tokens and "they have no generated token") or (not prompt and "they have no prompt")
            yield (
                name,
                Selected(chunk.source, group or name, tokens, tuple(versions or ()), why or None, adapters.get(lora)),
            )


def _matching(trace: Trace, condition: str) -> set[str]:
    import duckdb

    from rolltape.analysis.listing import list_trace
    from rolltape.analysis.sql.views import connect

    try:
        with connect(list_trace(trace)) as connection:
            return {name for (name,) in connection.table("rollouts").filter(condition)["id"].fetchall()}
    except duckdb.PermissionException:
        raise RolltapeError("--where reaches the trace alone, and no other file. Put the values in it.") from None
    except duckdb.Error as error:
        raise RolltapeError(f"--where takes a SQL condition on the view `rollouts`: {error}") from None


class Filler(NamedTuple):
    """A rollout that put blocks into the prefix cache."""

    id: str
    versions: tuple[int, ...]


class _Prefix(NamedTuple):
    time: float
    rollout: Filler
    read: Array  # a hash for each block that came from the cache
    computed: Array


def stale_fillers(trace: Trace, source: Source) -> dict[str, set[Filler]]:
    """For each rollout, those that computed its cached prefix under an earlier weight version."""
    updates = updates_in(source.events).values()
    if not any(details.get("prefix_cache_kept") and details.get("changed") is not False for details in updates):
        return {}

    prefixes = sorted(_prefixes(trace, source), key=lambda prefix: (prefix.time, len(prefix.read)))
    ever_read = {block for prefix in prefixes for block in prefix.read.tolist()}

    latest: dict[int, Filler] = {}
    found = {}
    for _, rollout, read, computed in prefixes:
        fillers = {latest[block] for block in read.tolist() if block in latest}
        if stale := {filler for filler in fillers if filler.versions[0] < rollout.versions[0]}:
            found[rollout.id] = stale
        latest |= dict.fromkeys(ever_read.intersection(computed.tolist()), rollout)
    return found


def primers_of(ids: Iterable[str], fillers: dict[str, set[Filler]]) -> list[Filler]:
    """What has to run beside these rollouts."""
    waiting = list(ids)
    included, primers = set(waiting), []
    while waiting:
        for filler in fillers.get(waiting.pop(), ()):
            if filler.id not in included:
                included.add(filler.id)
                waiting.append(filler.id)
                primers.append(filler)
    return primers


def _prefixes(trace: Trace, source: Source) -> Iterator[_Prefix]:
    for chunk in trace.chunks:
        for rollout in from_batch(trace.read(chunk)) if chunk.source is source else ():
            if len(rollout.token_ids) and not rollout.unreplayable:
                read, computed = np.split(_block_hashes(rollout), [(rollout.cached_tokens or 0) // _BLOCK])
                yield _Prefix(rollout.time or 0, Filler(rollout.id, tuple(rollout.spans())), read, computed)


def _block_hashes(rollout: Rollout) -> Array:
    """Each covers all tokens up to its block's end, and what else keys vLLM's cache."""
    tokens = np.concatenate([rollout.prompt_token_ids, rollout.token_ids]).astype(np.uint64)
    factors = np.cumprod(np.full(len(tokens), 0x9E3779B97F4A7C15, np.uint64))
    key = zlib.crc32(repr((rollout.cache_salt, rollout.lora and rollout.lora.get("name"))).encode())
    hashes: Array = np.cumsum((tokens + 1) * factors)[_BLOCK - 1 :: _BLOCK] + np.uint64(key)
    return hashes
