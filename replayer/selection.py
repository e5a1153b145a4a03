"""Picks the rollouts to replay, keeping a few numbers about each and none of its tokens."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from rolltape.replayer.options import Options
from rolltape.traces.columns import lengths_of
from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Source, Trace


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
    found = (
        (name, rollout)
        for name, rollout in _listed(trace)
        if (wanted is None or name in wanted) and (not versions or versions.issuperset(rollout.versions or [0]))
    )
    if options.limit:
        found = ((name, rollout) for name, rollout in found if not rollout.unreplayable)
    selected = dict(islice(found, options.limit))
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
            facts = group or name, tokens, tuple(versions or ()), why or None, adapters.get(lora)
            yield name, Selected(chunk.source, *facts)


def _matching(trace: Trace, condition: str) -> set[str]:
    import duckdb

    from rolltape.analysis.listing import list_trace
    from rolltape.analysis.views import connect

    try:
        with connect(list_trace(trace)) as connection:
            return {name for (name,) in connection.table("rollouts").filter(condition)["id"].fetchall()}
    except duckdb.PermissionException:
        raise RolltapeError("--where reaches the trace alone, and no other file. Put the values in it.") from None
    except duckdb.Error as error:
        raise RolltapeError(f"--where takes a SQL condition on the view `rollouts`: {error}") from None
