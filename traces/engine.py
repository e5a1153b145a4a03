"""What a trace says about an engine: its description and the events in its life."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

# In `Engine.config`, of a dump that does not say how it truncated: the likeliest token that it was seen to cut off.
LIKELIEST_CUT_OFF = "import.likeliest_cut_off"


@dataclass(frozen=True)
class Engine:
    """Whatever produced the logprobs: vLLM, the reference, a trainer or a dump. None means unknown."""

    name: str | None = None
    version: str | None = None
    model: str | None = None
    tokenizer: str | None = None
    dtype: str | None = None
    logprobs_mode: str | None = None
    device: str | None = None
    runner: str | None = None
    # Digests that agree across engines when the vocabulary, or the weights at start, are the same.
    tokenizer_digest: str | None = None
    weights_digest: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
    # The engine arguments that the user set.
    arguments: dict[str, Any] = field(default_factory=dict)
    # Everything as resolved, under dotted names such as "cache_config.enable_prefix_caching".
    config: dict[str, Any] = field(default_factory=dict)
    # `weights_digest` is of the embedding. These are of other parts: compare them with `identity.same_parts`.
    part_digests: str | None = None

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return cls(**{known.name: values[known.name] for known in fields(cls) if known.name in values})

    @property
    def title(self) -> str:
        return " ".join(filter(None, [self.name or "unknown engine", self.version]))


@dataclass(frozen=True)
class Event:
    """A weight update, label, cache reset, pause and so on; docs/format.md lists the kinds."""

    time: float
    kind: str
    weight_version: int
    details: dict[str, Any] = field(default_factory=dict)
