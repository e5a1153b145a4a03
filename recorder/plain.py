"""Turns vLLM's configuration objects into plain data."""

import dataclasses
import enum
import os
from collections.abc import Mapping
from typing import Any

_MAX_DEPTH = 32


def plain(value: Any, depth: int = 0) -> Any:
    """JSON-like data. Code and unknown objects are named, never printed: their repr may hold anything."""
    if isinstance(value, enum.Enum):
        value = value.value if isinstance(value.value, str | int) else value.name
    if depth < _MAX_DEPTH and getattr(value, "ndim", None) == 0:  # a number of numpy's or torch's
        return plain(value.item(), depth + 1)
    if value is None:
        return None
    for kind in (str, bool, int, float):
        if isinstance(value, kind):
            return kind(value)  # for a subclass, the writing process would import its module
    if isinstance(value, os.PathLike) or type(value).__name__ in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    if depth < _MAX_DEPTH:
        if isinstance(value, list | tuple):
            return [plain(item, depth + 1) for item in value]
        if isinstance(value, set | frozenset):
            return sorted((plain(item, depth + 1) for item in value), key=str)
        if (members := _members(value)) is not None:
            return {str(name): plain(item, depth + 1) for name, item in members.items()}
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"<{named.__module__}.{named.__qualname__}>"


def _members(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if hasattr(value, "to_diff_dict"):  # a transformers configuration
        return dict(value.to_dict())
    if dataclasses.is_dataclass(value) or type(value).__module__.startswith("vllm.config"):
        # These two hold the model's layers and tensors.
        skipped = ("_", "static_forward_context", "traced_files")
        return {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith(skipped)}
    return None


def dotted(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= dotted(value, f"{prefix}{name}.") if isinstance(value, dict) and value else {prefix + name: value}
    return flat
