"""What to record and where. The options travel as environment variables, which every engine process inherits."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rolltape.traces.errors import RolltapeError

MAX_TOP_K = 64
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class RecordOptions:
    trace: Path
    top_k: int = 0  # at least this many alternatives per token; a client that asks for more gets more recorded
    rate: float = 1.0  # the share of prompts whose rollouts are kept
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.top_k <= MAX_TOP_K:
            raise RolltapeError(f"top-k must be between 0 and {MAX_TOP_K}, not {self.top_k}.")
        if not 0 < self.rate <= 1:
            raise RolltapeError(f"the sampling rate must be above 0 and at most 1, not {self.rate}.")

    @classmethod
    def from_environment(cls, variables: Mapping[str, str] = os.environ) -> Self | None:
        if not variables.get("ROLLTAPE_RECORD"):
            return None

        try:
            top_k = int(variables.get("ROLLTAPE_TOP_K") or 0)
            rate = float(variables.get("ROLLTAPE_RATE") or 1)
        except ValueError as error:
            raise RolltapeError(f"ROLLTAPE_TOP_K takes a whole number and ROLLTAPE_RATE a fraction: {error}.") from None

        trace = Path(variables["ROLLTAPE_RECORD"]).expanduser().absolute()
        return cls(trace, top_k, rate, parse_size(variables.get("ROLLTAPE_MAX_SIZE")))

    def environment(self) -> dict[str, str]:
        variables = {
            "ROLLTAPE_RECORD": str(self.trace.absolute()),
            "ROLLTAPE_TOP_K": str(self.top_k),
            "ROLLTAPE_RATE": str(self.rate),
            "ROLLTAPE_MAX_SIZE": str(self.max_bytes or ""),
        }
        # When it is set, even to nothing, vLLM loads only the plugins that it lists.
        if "VLLM_PLUGINS" in os.environ:
            variables["VLLM_PLUGINS"] = ",".join(filter(None, [os.environ["VLLM_PLUGINS"], "rolltape"]))
        return variables


def parse_size(text: str | None) -> int | None:
    if not text:
        return None

    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(i?)b?", text.strip().lower())
    if not match or float(match[1]) < 1e-6:
        raise RolltapeError(f"{text!r} is not a size. Write it like 500MB or 20GiB.")

    number, unit, is_binary = match.groups()
    return max(1, int(float(number) * (1024 if is_binary else 1000) ** _UNITS[unit]))
