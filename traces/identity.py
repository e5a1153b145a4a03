"""Digests by which two engines can tell that they hold the same tokenizer, or the same weights."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np

from rolltape.traces.columns import Array

# Leading rows of the input embedding: every tensor-parallel layout keeps them on rank 0, and no back end repacks them.
WEIGHT_ROWS = 512


def tokenizer_digest(vocabulary: dict[str, int]) -> str:
    return _digest(json.dumps(sorted(vocabulary.items())).encode())


def weights_digest(rows: Array) -> str:
    """Rounds to bfloat16 first, so that a checkpoint has one digest in float32 and bfloat16. Not so in float16."""
    bits = np.ascontiguousarray(rows[:WEIGHT_ROWS], np.float32).view(np.uint32)
    to_nearest_even = 0x7FFF + ((bits >> 16) & 1)
    return _digest(((bits + to_nearest_even) >> 16).astype("<u2").tobytes())


def sums_digest(sums: Sequence[int]) -> str:
    return _digest(json.dumps(list(sums)).encode())


def join_parts(digests: dict[str, str]) -> str | None:
    return " ".join(f"{name}={digest}" for name, digest in sorted(digests.items())) or None


def same_parts(one: str | None, other: str | None) -> dict[str, bool]:
    """Engines differ in which parts they can read. For each that both could, whether it is the same."""
    ours, theirs = (dict(part.partition("=")[::2] for part in (joined or "").split()) for joined in (one, other))
    return {name: digest == theirs[name] for name, digest in ours.items() if name in theirs}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
