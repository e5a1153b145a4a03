from collections import Counter
from typing import Any

from rolltape.commands.common import Json, Salvage, TracePath, reading, show, show_json
from rolltape.traces.storage.layout import TRAINER
from rolltape.traces.text import printable


def run(trace: TracePath, json: Json = False, salvage: Salvage = False) -> None:
    """Describe a trace and verify its checksums.

    Example: rolltape info baseline
    """
    from rolltape.traces.info import summarize

    with reading(trace, salvage) as opened:
        summary = summarize(opened, list_events=json)
    if json:
        show_json(summary)
        return
    for label, text in _lines(summary):
        if text:
            show(f"{label:<16}{printable(text)}")


def _lines(summary: dict[str, Any]) -> list[tuple[str, str]]:
    engines = Counter(_engine(engine) for engine in summary["engines"])
    versions = summary["weight_versions"]
    replay = summary["replay"] or {}
    return [
        ("state", "finished" if summary["finished"] else "unfinished"),
        ("rollouts", f"{summary['rollouts']:,}"),
        ("tokens", f"{summary['tokens']:,} generated, {summary['prompt_tokens']:,} in prompts"),
        *[("engine", text + (f" ({count} writers)" if count > 1 else "")) for text, count in engines.items()],
        ("model", ", ".join(sorted({engine["model"] for engine in summary["engines"] if engine["model"]}))),
        *[("recording", sentence) for sentence in summary["recording"]],
        _origin(replay),
        *[("replayed with", sentence) for sentence in summary["replayed_with"]],
        ("weight versions", f"{versions[0]} to {versions[-1]}" if len(versions) > 1 else "".join(map(str, versions))),
        ("finish reasons", _counts(summary["finish_reasons"])),
        ("events", _counts(summary["events"])),
        ("unreplayable", _counts(summary["unreplayable"])),
        ("dropped", _counts(summary["dropped"])),
    ]


def _origin(replay: dict[str, Any]) -> tuple[str, str]:
    if replay.get("mode") == TRAINER:
        return "trainer's log", f"of {replay.get('source')}"
    return "replay", f"{replay.get('mode')}, of {replay.get('source')}" if replay else ""


def _engine(engine: dict[str, Any]) -> str:
    parts = [engine[name] for name in ("name", "version", "runner", "device", "dtype", "logprobs_mode")]
    return " ".join(filter(None, parts)) or "unknown"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())
