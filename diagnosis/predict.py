"""The logprobs that a sampler would report from the reference's logits, under any settings."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rolltape.replayer.backends.reference.sketch import EXACT
from rolltape.replayer.backends.sampling import NEUTRAL
from rolltape.traces.columns import Array


@dataclass(frozen=True)
class Logits:
    """A sketch of each token's distribution. Column 0 is the generated token, which another column counts as well."""

    values: Array  # [tokens, 1 + columns]
    counts: Array  # [tokens, columns]
    generated: Array  # [tokens, 1 + EXACT]; how often each exact column's token was generated before
    seen: Array  # [tokens, 1 + EXACT]; whether it was generated before or is in the prompt


def predict(logits: Logits, settings: dict[str, Any]) -> Array:
    """Settings are numbers, or arrays by token. A token that truncation drops gets the logprob it would have had."""
    column = {name: np.asarray(settings[name], np.float32).reshape(-1, 1) for name in ["temperature", *NEUTRAL]}
    values, counts = logits.values, logits.counts
    if bits := settings.get("head_bits"):
        values = np.column_stack([_rounded(values[:, : 1 + EXACT], bits), values[:, 1 + EXACT :]])
    is_raw = settings.get("raw", False)
    if not is_raw:
        values, counts = _penalized(values, logits, column)
        values = values / column["temperature"]
    values = values - values[:, 1:2]
    chances = np.exp(np.maximum(values[:, 1:], -60))
    if not is_raw:
        counts = _kept(chances, counts, column)
    logprobs: Array = values[:, 0] - np.log((chances * counts).sum(1, dtype=np.float64))
    return logprobs


def _penalized(values: Array, logits: Logits, column: dict[str, Array]) -> tuple[Array, Array]:
    """Values and counts, largest first again."""
    repetition, presence, frequency = (column[f"{kind}_penalty"] for kind in ("repetition", "presence", "frequency"))
    if (repetition == 1).all() and not presence.any() and not frequency.any():
        return values, logits.counts
    values, exact = values.copy(), values[:, : 1 + EXACT]
    exact = np.where(logits.seen, np.where(exact > 0, exact / repetition, exact * repetition), exact)
    values[:, : 1 + EXACT] = exact - frequency * logits.generated - presence * (logits.generated > 0)
    order = np.argsort(-values[:, 1:], axis=1)
    values[:, 1:] = np.take_along_axis(values[:, 1:], order, 1)
    return values, np.take_along_axis(logits.counts, order, 1)


def _kept(chances: Array, counts: Array, column: dict[str, Array]) -> Array:
    """How many of each column's tokens survive min-p, top-k and top-p. The first column's chance is 1."""
    if column["min_p"].any():
        counts = counts * (chances >= column["min_p"])
    if (column["top_k"] > 0).any():
        limit = np.where(column["top_k"] > 0, column["top_k"], np.inf)
        counts = np.clip(limit - (counts.cumsum(1) - counts), 0, counts)
    if (column["top_p"] < 1).any():
        masses = chances * counts
        totals = masses.cumsum(1)
        counts = np.clip(np.ceil((column["top_p"] * totals[:, -1:] - (totals - masses)) / chances), 0, counts)
    return counts


def _rounded(values: Array, bits: int) -> Array:
    fractions, exponents = np.frexp(values)
    rounded: Array = np.ldexp(np.round(fractions * 2**bits) / 2**bits, exponents)
    return rounded
