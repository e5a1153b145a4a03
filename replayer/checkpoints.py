"""Maps weight versions to checkpoints or LoRA adapters."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rolltape.traces.engine import Event
from rolltape.traces.errors import RolltapeError

_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+")
_LABEL = re.compile(r"\w[\w.+-]*")


def checkpoints_of(
    weights: str | Sequence[str] | Mapping[int, str], versions: Iterable[int], events: Sequence[Event] = ()
) -> dict[int, str]:
    """Each of `weights` is a template with {version} or {label}, VERSION=PATH, or a path for the next version from 0.

    A template is filled in for `versions`, and gives only the checkpoints that exist.
    """
    if isinstance(weights, Mapping):
        weights = [f"{version}={location}" for version, location in weights.items()]
    given = [str(weights)] if isinstance(weights, str | Path) else list(map(str, weights))
    entries = [part.strip() for entry in given for part in ([entry] if Path(entry).exists() else entry.split(","))]

    found: dict[int, str] = {}
    following = 0
    for entry in filter(None, entries):
        if "{" in entry:
            found = _filled(entry, versions, events) | found
            continue
        numbered = re.fullmatch(r"(\d+)=(.+)", entry)
        version, location = (int(numbered[1]), numbered[2]) if numbered else (following, entry)
        if (located := locate(location)) is None:
            raise RolltapeError(f"there is no checkpoint at {location} for weight version {version}. Check the path.")
        found[version], following = located, version + 1
    return found


def is_adapter(checkpoint: str | None) -> bool:
    return checkpoint is not None and (Path(checkpoint) / "adapter_config.json").is_file()


def locate(location: str) -> str | None:
    """An absolute path, or what may be a name on the hub; None for a path that does not exist."""
    path = Path(location).expanduser()
    if path.exists():
        return str(path.absolute())
    name = _HUB_NAME.fullmatch(location)
    return location if name and not Path(name[1]).is_dir() else None


def _filled(template: str, versions: Iterable[int], events: Sequence[Event]) -> dict[int, str]:
    labels = {event.weight_version: str(event.details.get("label")) for event in events if event.kind == "label"}
    found = {}
    for version in versions:
        label = labels.get(version, "")
        # A label comes from the trace, so it may not lead to another folder.
        if "{label" in template and not _LABEL.fullmatch(label):
            continue
        is_number = re.fullmatch(r"0|[1-9]\d*", label)
        try:
            location = template.format(version=version, label=int(label) if is_number else label)
        except (LookupError, ValueError, AttributeError):
            raise RolltapeError(f"cannot fill in {template}. It may hold {{version}} or {{label}}.") from None
        if located := locate(location):
            found[version] = located
    return found
