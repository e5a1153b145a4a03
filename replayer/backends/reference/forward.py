"""Computes the logits behind generated tokens, a few rows at a time, and scores them as a trainer does."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from rolltape.replayer.backends.logits import read_scores
from rolltape.replayer.backends.reference.batching import TokenSpan, Tree, build_tree
from rolltape.replayer.backends.reference.model import to_device
from rolltape.traces.columns import Array, offsets_of

# Tokens that attend together. Each is scored against all of the window's keys, its own ancestors or not.
WINDOW = {"cpu": 128, "cuda": 4096}
# Tokens in one pass through the body. Matrices with fewer rows multiply more slowly.
PASS = {"cpu": 2048, "cuda": 4096}
# A sequence of such a length that shares little runs by itself, since attention is faster without a mask.
ALONE = range(1024, 16_384)
# Logits that exist at once: 128 MiB in float32, whatever the vocabulary.
HEAD_VALUES = 2**25
_TOKEN_BY_TOKEN = ["self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]


@torch.inference_mode()  # type: ignore[untyped-decorator]
def score(
    model: Any, spans: Sequence[TokenSpan], temperatures: Sequence[float], top_k: int, advance: Callable[[int], None]
) -> list[dict[str, Array]]:
    """For each span, the per-token fields of a `Rollout`. `advance` is told how many more tokens are done."""
    lengths = [len(ids) - first for ids, first in spans]
    targets = np.concatenate([ids[first:] for ids, first in spans])
    divisors = np.repeat(np.array(temperatures, np.float32), lengths)

    fields: dict[str, Array] = {}
    for numbers, logits in logits_of(model, spans):
        logits /= torch.as_tensor(divisors[numbers, None], device=logits.device)
        for name, values in read_scores(logits, targets[numbers], top_k).items():
            if name not in fields:
                fields[name] = np.empty((len(targets), *values.shape[1:]), values.dtype)
            fields[name][numbers] = values
        advance(len(numbers))

    split = [np.split(values, np.cumsum(lengths)[:-1]) for values in fields.values()]
    return [dict(zip(fields, values, strict=True)) for values in zip(*split, strict=True)]


@torch.inference_mode()  # type: ignore[untyped-decorator]
def logits_of(model: Any, spans: Sequence[TokenSpan]) -> Iterator[tuple[Array, Any]]:
    """Yields float32 logits, with the numbers of the tokens that they predict, counted through all spans."""
    starts = offsets_of(np.array([len(ids) - first for ids, first in spans], np.int64))
    alone = np.ones(len(spans), bool)
    if _can_share(model, max(len(ids) for ids, _ in spans)):
        shares = build_tree([ids[:-1] for ids, _ in spans]).shares()
        alone = (shares < 0.02) & [len(ids) in ALONE for ids, _ in spans]

    if together := np.flatnonzero(~alone).tolist():
        tree = build_tree([spans[index][0][:-1] for index in together])
        nodes = np.concatenate([path[spans[index][1] - 1 :] for index, path in zip(together, tree.paths, strict=True)])
        yield from _tree_logits(model, tree, nodes, np.flatnonzero(np.repeat(~alone, np.diff(starts))))

    for index in np.flatnonzero(alone).tolist():
        ids, first = spans[index]
        input_ids, rows = to_device(model, ids[None, :-1]), np.arange(first - 1, len(ids) - 1)
        output = _body(model, rows, input_ids=input_ids, use_cache=False)
        yield from _head(model, input_ids, output, rows, starts[index] + np.arange(len(rows)))


def _can_share(model: Any, longest: int) -> bool:
    """A tree needs plain attention in every layer: no recurrent state, and no rule that depends on the length."""
    config = model.config.get_text_config()
    reach = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    layers = set(getattr(config, "layer_types", None) or [])
    rope = str(getattr(config, "rope_parameters", None))
    return (
        getattr(model, "_supports_attention_backend", False)
        # Flash attention reads no mask between pairs of tokens.
        and config._attn_implementation in ("sdpa", "eager")
        and not getattr(model, "_is_stateful", False)
        and layers <= {"full_attention", "sliding_attention", "chunked_attention"}
        and all(not limit or limit >= longest for limit in reach)
        and not any(kind in rope for kind in ("dynamic", "longrope"))
    )


def _tree_logits(model: Any, tree: Tree, nodes: Array, numbers: Array) -> Iterator[tuple[Array, Any]]:
    """Walks the tree in passes; between them, the cache keeps only the ancestors of what is to come."""
    order = np.argsort(nodes, kind="stable")
    nodes, numbers = nodes[order], numbers[order]
    cache, cached = DynamicCache(), np.empty(0, np.int64)
    # transformers renamed this argument.
    cache_name = "cache" if "cache" in inspect.signature(model.get_decoder().forward).parameters else "past_key_values"
    window, most = WINDOW[model.device.type], PASS[model.device.type]
    # Eager attention is each model's own function, which cannot be wrapped to attend by window.
    if model.config.get_text_config()._attn_implementation != "sdpa":
        window = most = min(4 * window, most)

    for start, end in tree.windows(most, 0, len(tree.ends)):
        keys = np.concatenate([cached, np.arange(start, end)])
        kept = np.flatnonzero(tree.ends[keys] > end)
        attention = TreeAttention(model, tree, list(tree.windows(window, start, end)), keys)
        inputs = {
            "input_ids": to_device(model, tree.token_ids[None, start:end]),
            "position_ids": to_device(model, tree.depths[None, start:end]),
            "attention_mask": attention.mask,
            "use_cache": False,
        }
        if len(cached) or len(kept):
            inputs |= {"use_cache": True, cache_name: cache}

        wanted = slice(*np.searchsorted(nodes, [start, end]))
        with attention.by_window():
            output = _body(model, nodes[wanted] - start, **inputs)
        yield from _head(model, inputs["input_ids"], output, nodes[wanted] - start, numbers[wanted])

        if not len(kept):
            cache = DynamicCache()
        elif len(kept) < len(keys):
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        cached = keys[kept]


def _body(model: Any, rows: Array, **inputs: Any) -> Any:
    """Of its output only `rows` are right: from all others, the last layer needs just the keys and values."""
    decoder, index = model.get_decoder(), to_device(model, np.unique(rows))

    def at_rows(forward: Callable[[Any], Any], hidden: Any) -> Any:
        if hidden.shape[:-1] != inputs["input_ids"].shape:
            return forward(hidden)
        found = forward(hidden[:, index.to(hidden.device)])
        return found.new_zeros(*hidden.shape[:2], found.shape[2]).index_copy_(1, index.to(found.device), found)

    # A recurrent state may mix tokens after any of these, and remote code may run its layers in a loop.
    is_plain = _can_share(model, 0) and type(model).__module__.startswith("transformers.")
    last = dict(decoder.layers[-1].named_modules()) if is_plain and hasattr(decoder, "layers") else {}
    with ExitStack() as stack:
        for name in _TOKEN_BY_TOKEN:
            if type(last.get(name)) is torch.nn.Linear:
                stack.enter_context(patch.object(last[name], "forward", partial(at_rows, last[name].forward)))
        return decoder(**inputs)


def _head(model: Any, input_ids: Any, output: Any, rows: Array, numbers: Array) -> Iterator[tuple[Array, Any]]:
    """Runs the head on `rows` of the body's output, in slices."""
    hidden = output.last_hidden_state
    size = max(1, HEAD_VALUES // model.config.get_text_config().vocab_size)
    for start in range(0, len(rows), size):
        index = rows[start : start + size]
        output.last_hidden_state = hidden[:, index]
        # Through the model's own forward, which may scale or cap the logits, with the body's work already done.
        with patch.object(model.get_decoder(), "forward", return_value=output):
            logits = model(input_ids=input_ids[:, index], use_cache=False).logits
        yield numbers[start : start + size], logits[0].float()


class TreeAttention:
    """A token sees only its ancestors. `keys` are the nodes in the cache, and then those of one pass's windows."""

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
