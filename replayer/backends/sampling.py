"""What a rollout's sampling parameters mean. Needs no torch."""

from typing import Any

from rolltape.analysis.pairing.sampling import divisor

# The value at which each sampling parameter leaves the distribution alone.
NEUTRAL = {"top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def temperature_of(sampling: dict[str, Any]) -> float:
    """What vLLM divides the logits by; 1 where the temperature is unknown."""
    return float(divisor(sampling.get("temperature") or 1.0, "processed_logprobs"))
