"""What `info` reports. Reading every batch also verifies every checksum."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from rolltape.traces.columns import flat_values, lengths_of, token_count
from rolltape.traces.reader import Trace

_COUNTED = {"finish_reasons": "finish_reason", "unreplayable": "unreplayable"}


def summarize(trace: Trace, list_events: bool = True) -> dict[str, Any]:
    """Without `list_events`, `events` has only the count of each kind."""
    totals = Counter(rollouts=0, tokens=0, prompt_tokens=0)
    counts = {name: Counter[str]() for name in _COUNTED}
    versions: set[int] = set()
    for batch in trace.batches():
        totals["rollouts"] += len(batch)
        totals["tokens"] += token_count(batch)
        totals["prompt_tokens"] += int(lengths_of(batch["prompt_token_ids"]).sum())
        versions.update(np.unique(flat_values(batch["versions"])).tolist())
        for name, column in _COUNTED.items():
            counts[name].update(batch[column].drop_null().to_pylist())

    return {
        "format_version": trace.manifest.get("format_version"),
        "finished": trace.finished,
        **totals,
        **{name: dict(counted) for name, counted in counts.items()},
        "weight_versions": sorted(versions),
        "dropped": trace.dropped,
        "damage": sorted(trace.damage),
        "replay": trace.replay or None,
        "recording": _sentences(*(source.engine.config.get("recorder.effects") for source in trace.sources)),
        "replayed_with": _sentences(trace.replay.get("conditions")),
        "engines": [asdict(source.engine) for source in trace.sources],
        "events": _events(trace) if list_events else _event_counts(trace),
    }


def _events(trace: Trace) -> list[dict[str, Any]]:
    events = [{"source": source.name} | vars(event) for source in trace.sources for event in source.events]
    return sorted(events, key=lambda event: event["time"])


def _event_counts(trace: Trace) -> dict[str, int]:
    counts = Counter[str]()
    for source in trace.sources:
        counts.update(source.verify_events())
    return dict(counts)


def _sentences(*lists: object) -> list[str]:
    """Each once. They only describe, so whatever is not text in a list is passed over."""
    found = (item for items in lists if isinstance(items, list) for item in items)
    return list(dict.fromkeys(item for item in found if isinstance(item, str) and item))
