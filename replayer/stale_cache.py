"""Which rollouts read KV that others had cached under earlier weights.

Such a rollout comes out as recorded only if those others run before it. A selection, a shard or a resumed replay may
lack them, so they are run again as primers, and their results are discarded.
"""

import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rolltape.replayer.job import updates_in
from rolltape.traces.columns import Array
from rolltape.traces.reader import Source, Trace
from rolltape.traces.rollout import Rollout, from_batch

# vLLM caches whole blocks, whose size is a multiple of this.
_BLOCK = 16


class Filler(NamedTuple):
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
