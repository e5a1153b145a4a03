"""Which tokens a rollout's grammar and bad words allow at each position, by the engine's own rules."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rolltape.traces.columns import Array

# From the tokens generated so far to a boolean for each token of the vocabulary. It is asked for positions in order.
Rule = Callable[[list[int]], Array]


def masks_of(rules: list[Rule], token_ids: Array, on_forbidden: Callable[[], None]) -> Iterator[Array]:
    """Packed bits for each position. A grammar has no state past a token that it forbids, so all is allowed there."""
    past: list[int] = []
    for token in token_ids.tolist():
        if rules:
            allowed = np.logical_and.reduce([rule(past) for rule in rules])
        yield np.packbits(allowed)
        past.append(token)
        if not allowed[token]:
            rules, allowed = [], np.ones_like(allowed)
            on_forbidden()


def v0_rules(group: Any, size: int) -> list[Rule]:
    """V0 turns both into logits processors."""
    import torch

    def rule_of(processor: Callable[..., Any]) -> Rule:
        return lambda past: processor(past, torch.zeros(size)).isfinite().numpy()

    return list(map(rule_of, group.sampling_params.logits_processors or []))


def v1_rules(request: Any, manager: Any, size: int) -> list[Rule]:
    # On 0.10, a request without a grammar has a structured_output_request too.
    rules = [_grammar_rule(request, manager, size)] if request.use_structured_output else []
    words = request.sampling_params.bad_words_token_ids

    def without_bad_words(past: list[int]) -> Array:
        allowed = np.ones(size, bool)
        allowed[[last for *begun, last in words if not begun or past[-len(begun) :] == begun]] = False
        return allowed

    return [*rules, without_bad_words] if words else rules


def _grammar_rule(request: Any, manager: Any, size: int) -> Rule:
    while (grammar := request.structured_output_request.grammar) is None:
        time.sleep(0.001)  # another thread compiles it
    if isinstance(grammar, Exception):
        raise grammar
    bitmask = manager.backend.allocate_token_bitmask(1)

    def rule(past: list[int]) -> Array:
        if past and not grammar.is_terminated():
            grammar.accept_tokens(request.request_id, past[-1:])
        if grammar.is_terminated():
            return np.ones(size, bool)
        grammar.fill_bitmask(bitmask, 0)
        return np.unpackbits(bitmask.numpy().view(np.uint8), count=size, bitorder="little").view(bool)

    return rule
