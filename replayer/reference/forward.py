"""Computes the logits behind generated tokens, a few rows at a time. Runs inside the reference's environment."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import DynamicCache

from rolltape.replayer.reference.tree import Tree, build_tree
from rolltape.traces.columns import Array, offsets_of

# Tokens in one pass through the body. A CPU is fastest while activations stay in its cache; a GPU wants more.
WINDOW = {"cpu": 384, "cuda": 4096}
# Logits that exist at once: 128 MiB in float32, whatever the vocabulary.
HEAD_VALUES = 2**25

# Token ids, and the index of the first one to predict.
Span = tuple[Array, int]


@torch.inference_mode()  # type: ignore[untyped-decorator]
def logits_of(model: Any, spans: Sequence[Span]) -> Iterator[tuple[Array, Any]]:
    """Yields float32 logits, with the numbers of the tokens that they predict, counted through all spans."""
    starts = offsets_of(np.array([len(ids) - first for ids, first in spans], np.int64))
    if _can_share(model, max(len(ids) for ids, _ in spans)):
        tree = build_tree([ids[:-1] for ids, _ in spans])
        nodes = np.concatenate([path[first - 1 :] for path, (_, first) in zip(tree.paths, spans, strict=True)])
        yield from _tree_logits(model, tree, nodes)
        return
    for start, (ids, first) in zip(starts, spans, strict=False):
        inputs = {"input_ids": to_device(model, ids[None, :-1]), "use_cache": False}
        rows = np.arange(first - 1, len(ids) - 1)
        yield from _run(model, inputs, rows, start + np.arange(len(rows)))


def to_device(model: Any, indices: Array) -> Any:
    return torch.as_tensor(indices.astype(np.int64), device=model.device)


def _can_share(model: Any, longest: int) -> bool:
    """A tree needs plain attention in every layer: no recurrent state, and no rule that depends on the length."""
    config = model.config.get_text_config()
    reach = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    layers = set(getattr(config, "layer_types", None) or [])
    rope = str(getattr(config, "rope_parameters", None))
    return (
        getattr(model, "_supports_attention_backend", False)
        and not getattr(model, "_is_stateful", False)
        and layers <= {"full_attention", "sliding_attention", "chunked_attention"}
        and all(not limit or limit >= longest for limit in reach)
        and not any(kind in rope for kind in ("dynamic", "longrope"))
    )


def _tree_logits(model: Any, tree: Tree, nodes: Array) -> Iterator[tuple[Array, Any]]:
    """Walks the tree a window at a time; between windows, the cache keeps only the ancestors of what is to come."""
    order = np.argsort(nodes, kind="stable")
    nodes = nodes[order]
    cache, cached = DynamicCache(), np.empty(0, np.int64)
    # transformers renamed this argument.
    cache_name = "cache" if "cache" in inspect.signature(model.get_decoder().forward).parameters else "past_key_values"
    for start, end in tree.windows(WINDOW[model.device.type]):
        window = np.arange(start, end)
        keys = np.concatenate([cached, window])
        inputs = {
            "input_ids": to_device(model, tree.token_ids[None, window]),
            "position_ids": to_device(model, tree.depths[None, window]),
            "attention_mask": _ancestor_mask(model, window, keys, tree.ends[keys]),
            "use_cache": True,
            cache_name: cache,
        }
        wanted = slice(*np.searchsorted(nodes, [start, end]))
        yield from _run(model, inputs, nodes[wanted] - start, order[wanted])
        kept = np.flatnonzero(tree.ends[keys] > end)
        if len(kept) < len(keys):
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        cached = keys[kept]


def _ancestor_mask(model: Any, queries: Array, keys: Array, ends: Array) -> Any:
    query, key, end = (to_device(model, nodes) for nodes in (queries[:, None], keys, ends))
    mask = torch.zeros(len(queries), len(keys), dtype=model.dtype, device=model.device)
    return mask.masked_fill_((key > query) | (query >= end), torch.finfo(model.dtype).min)[None, None]


def _run(model: Any, inputs: dict[str, Any], rows: Array, numbers: Array) -> Iterator[tuple[Array, Any]]:
    """Runs the body once, then the head on `rows` of its output in slices."""
    decoder = model.get_decoder()
    output = decoder(**inputs)
    hidden = output.last_hidden_state
    size = max(1, HEAD_VALUES // model.config.get_text_config().vocab_size)
    for start in range(0, len(rows), size):
        index = rows[start : start + size]
        output.last_hidden_state = hidden[:, index]
        # Through the model's own forward, which may scale or cap the logits, with the body's work already done.
        with patch.object(decoder, "forward", return_value=output):
            logits = model(input_ids=inputs["input_ids"][:, index], use_cache=False).logits
        yield numbers[start : start + size], logits[0].float()
