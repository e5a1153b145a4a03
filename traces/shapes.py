"""What the JSON in a trace must look like. A checksum shows only that the bytes are as they were written."""

import json
from dataclasses import fields
from typing import Any

from rolltape.traces.engine import Engine
from rolltape.traces.format import schema

# A shape is a type, a tuple of types, or an object's shapes by name. Absent names pass; `str` stands for every name.
_COUNTS = {str: int}
_ENGINE = {known.name: (str, type(None)) if known.default is None else dict for known in fields(Engine)}
_REPLAY = {"mode": str, "source": str, "complete": bool, "skipped": _COUNTS, "not_reproduced": _COUNTS}
FILES = {
    schema.MANIFEST_FILE: {"replay": _REPLAY, "writers": int},
    schema.WRITER_FILE: {"engine": _ENGINE, "finished": bool, "files": _COUNTS},
    schema.DROPPED_FILE: {"rollouts": _COUNTS},
}


def fits(value: Any, shape: Any) -> bool:
    if not isinstance(shape, dict):
        return isinstance(value, shape)
    other = shape.get(str, object)
    return isinstance(value, dict) and all(fits(item, shape.get(name, other)) for name, item in value.items())


def is_object(text: str | None) -> bool:
    try:
        return isinstance(json.loads(text or ""), dict)
    except (ValueError, RecursionError):
        return False
