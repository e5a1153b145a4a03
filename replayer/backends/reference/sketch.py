"""A model's next-token distributions, small enough to pass between processes and to rescore many times."""

from dataclasses import dataclass

from rolltape.traces.columns import Array

# The likeliest tokens are kept exactly, and the rest of the vocabulary as a histogram of its logits.
EXACT = 128
BINS = 64
BIN_WIDTH = 0.2


@dataclass(frozen=True)
class Sketch:
    own: Array  # [tokens]; the logit of the token that was generated
    ids: Array  # [tokens, EXACT]
    logits: Array  # [tokens, EXACT + BINS], largest first; a bin holds the mean of its members
    counts: Array  # [tokens, EXACT + BINS]; how many tokens each column stands for
