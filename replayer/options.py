"""What the user asks of a replay."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, get_args

from rolltape.recorder.options import MAX_TOP_K
from rolltape.replayer.job import Mode
from rolltape.traces.errors import RolltapeError
from rolltape.traces.secrets import scrub


@dataclass(frozen=True)
class Options:
    engine: str | None = None  # a SPEC; None is the vLLM in this environment
    # Engine arguments that override the recorded ones. Upper-case names are vLLM's environment variables.
    settings: dict[str, Any] = field(default_factory=dict)
    mode: Mode = "forced"
    model: str | None = None
    pin: bool = False
    top_k: int | None = None
    # Checkpoints or adapters: a template with {version} or {label}, a list, or a mapping from weight version.
    weights: str | Sequence[str] | Mapping[int, str] = ()
    cold: bool = False
    other_weights: bool = False
    # Which rollouts; those that meet all of these.
    ids: Sequence[str] | None = None
    weight_versions: Sequence[int] = ()
    where: str | None = None
    limit: int | None = None
    ray: bool = False
    workers: int | None = None

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise RolltapeError(f"there is no mode {self.mode!r}. Choose from {', '.join(get_args(Mode))}.")
        if self.top_k is not None and not 0 <= self.top_k <= MAX_TOP_K:
            raise RolltapeError(f"--top-k must be between 0 and {MAX_TOP_K}, not {self.top_k}.")
        try:
            json.dumps(self.settings)
        except TypeError as error:
            raise RolltapeError(f"settings must be plain data, such as dtype='float32': {error}.") from None
        for name, count in (("limit", self.limit), ("workers", self.workers)):
            if count is not None and count < 1:
                raise RolltapeError(f"--{name} must be at least 1, not {count}.")

    @property
    def uses_ray(self) -> bool:
        return bool(self.ray or self.workers)

    @property
    def is_subset(self) -> bool:
        return self.ids is not None or bool(self.weight_versions or self.where or self.limit)


def parse_settings(assignments: Sequence[str]) -> dict[str, Any]:
    """Reads KEY=VALUE. A value is JSON, or else text; a key may be spelled as vLLM's flag is."""
    settings = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key.strip("-") and equals and text):
            raise RolltapeError(f"--set takes KEY=VALUE, such as dtype=float32, not {assignment!r}.")
        key = key.lstrip("-").replace("-", "_")
        settings[key] = text if key.endswith("revision") else _value(key, text)
    return settings


def format_setting(key: str, value: Any) -> str:
    return f"{key}={value if isinstance(value, str) else json.dumps(value)}"


def list_settings(settings: dict[str, Any]) -> str:
    """For a message, so without credentials."""
    return ", ".join(format_setting(key, value) for key, value in sorted(scrub(settings).items()))


def _value(key: str, text: str) -> Any:
    with suppress(ValueError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    if text[0] in "[{":
        raise RolltapeError(f"the value of {key} is not valid JSON: {text}. Put all of KEY=VALUE in single quotes.")
    return text
