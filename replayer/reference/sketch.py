"""A model's next-token distributions, small enough to pass between processes and to rescore many times."""

from dataclasses import dataclass
from typing import Any

from rolltape.analysis.floor import divisor
from rolltape.traces.columns import Array

# The likeliest tokens are kept exactly, and the rest of the vocabulary as a histogram of its logits.
EXACT = 128
BINS = 64
BIN_WIDTH = 0.2

# The value at which each sampling parameter leaves the distribution alone.
NEUTRAL = {"top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def temperature_of(sampling: dict[str, Any]) -> float:
    """What vLLM divides the logits by; 1 where the temperature is unknown."""
    return float(divisor(sampling.get("temperature") or 1.0, "processed_logprobs"))


@dataclass(frozen=True)
class Sketch:
    own: Array  # [tokens]; the logit of the token that was generated
    ids: Array  # [tokens, EXACT]
    logits: Array  # [tokens, EXACT + BINS], largest first; a bin holds the mean of its members
    counts: Array  # [tokens, EXACT + BINS]; how many tokens each column stands for
