"""Attention over a prefix tree, in which a token sees only its ancestors. Runs inside the reference's environment."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from rolltape.replayer.reference.model import to_device
from rolltape.replayer.reference.tree import Tree
from rolltape.traces.columns import Array


def can_attend_by_window(model: Any) -> bool:
    """Eager attention is each model's own function, which cannot be wrapped."""
    return bool(model.config.get_text_config()._attn_implementation == "sdpa")


class TreeAttention:
    """For one pass over consecutive windows of nodes. `keys` are the nodes in the cache, and then the windows' own."""

    def __init__(self, model: Any, tree: Tree, windows: list[tuple[int, int]], keys: Array) -> None:
        first, ends = windows[0][0], tree.ends[keys]
        query, key, end = (to_device(model, nodes) for nodes in (keys[keys >= first, None], keys, ends))
        self.mask = torch.zeros(1, 1, len(query), len(key), dtype=model.dtype, device=model.device)
        self.mask.masked_fill_((key > query) | (query >= end), torch.finfo(model.dtype).min)
        self._windows = []
        for start, stop in windows if len(windows) > 1 else ():
            rows, seen = slice(start - first, stop - first), np.flatnonzero((keys < stop) & (ends > start))
            is_plain_sequence = len(seen) == stop - start and ends[seen].min() >= stop
            columns = slice(seen[0], seen[-1] + 1) if seen[-1] - seen[0] < len(seen) else to_device(model, seen)
            self._windows.append((rows, columns, None if is_plain_sequence else self.mask[:, :, rows, columns]))

    @contextmanager
    def by_window(self) -> Iterator[None]:
        """Under the whole mask, attention would compute all that the mask then hides."""
        ALL_ATTENTION_FUNCTIONS["sdpa"] = partial(self._attend, ALL_ATTENTION_FUNCTIONS["sdpa"])
        try:
            yield
        finally:
            del ALL_ATTENTION_FUNCTIONS["sdpa"]

    def _attend(
        self,
        attend: Callable[..., Any],
        module: Any,
        query: Any,
        key: Any,
        value: Any,
        attention_mask: Any,
        **rest: Any,
    ) -> Any:
        # A model may have added to the mask, or have more to say about each pair of tokens.
        if not self._windows or attention_mask is not self.mask or rest.get("position_bias") is not None:
            return attend(module, query, key, value, attention_mask, **rest)
        rest.pop("is_causal", None)
        outputs = [
            attend(module, query[:, :, rows], key[:, :, seen], value[:, :, seen], mask, is_causal=mask is None, **rest)
            for rows, seen, mask in self._windows
        ]
        return torch.cat([output for output, _ in outputs], 1), None
