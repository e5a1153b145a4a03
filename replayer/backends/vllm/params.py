"""A rollout's sampling parameters in the terms of the vLLM at hand, and the tokens that they allow by its rules."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rolltape.traces.columns import Array
from rolltape.traces.rollout import Rollout

# In `extra_args`: the number by which hooks inside the engine find a request's rollout.
TICKET = "rolltape"
# These only say when to stop, which the recorded tokens have already settled.
STOPPING = ("max_tokens", "min_tokens", "ignore_eos", "stop", "repetition_detection")
# Code, and a second way of forcing tokens.
_NEVER_PASSED = ("logits_processors", "trace_decode_token_ids")
NOT_SAMPLING = ("n", "best_of", "logprobs", "prompt_logprobs")

# From the tokens generated so far to a boolean for each token of the vocabulary. It is asked for positions in order.
MaskRule = Callable[[list[int]], Array]


def translate(rollout: Rollout, forced: bool) -> tuple[dict[str, Any], list[str]]:
    """Keyword arguments for SamplingParams, and the names of the parameters that this vLLM cannot apply."""
    from vllm import SamplingParams

    fields = SamplingParams.__struct_fields__
    values = {name: value for name, value in rollout.sampling.items() if value is not None}
    length = len(rollout.token_ids)

    if forced:
        values = {name: value for name, value in values.items() if name not in STOPPING}
        values |= {"ignore_eos": True, "min_tokens": rollout.sampling.get("min_tokens") or 0}
    if forced or "max_tokens" not in values or rollout.finish_reason not in ("stop", "length"):
        values["max_tokens"] = length
    values["min_tokens"] = min(values.get("min_tokens", 0), values["max_tokens"])

    values["top_k"] = values.get("top_k") or -1
    if "logit_bias" in values:
        values["logit_bias"] = {int(token): bias for token, bias in values["logit_bias"].items()}

    lost: list[str] = []
    if grammar := values.pop("structured_outputs", None) or values.pop("guided_decoding", None):
        name = "structured_outputs" if "structured_outputs" in fields else "guided_decoding"
        values[name] = _grammar(name, grammar, lost)

    passed = {name for name in fields if name not in _NEVER_PASSED + NOT_SAMPLING and not name.startswith("_")}
    lost += [name for name, value in values.items() if value and name not in passed and name not in NOT_SAMPLING]
    return {name: value for name, value in values.items() if name in passed}, lost


def sampling_params(values: dict[str, Any], ticket: int) -> Any:
    """The client is told as little as possible: the recorder has the logprobs computed for itself."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    quiet = {
        "detokenize": bool(values.get("stop")),
        "output_kind": RequestOutputKind.FINAL_ONLY,
        "extra_args": (values.get("extra_args") or {}) | {TICKET: ticket},
    }
    return SamplingParams(**values | quiet)


def _grammar(name: str, rules: dict[str, Any], lost: list[str]) -> Any:
    from vllm import sampling_params

    kind = getattr(sampling_params, name.title().replace("_", "") + "Params")
    members = {field.name for field in dataclasses.fields(kind) if field.init}
    lost += [f"structured_outputs.{rule}" for rule in rules if rule not in members]
    return kind(**{rule: value for rule, value in rules.items() if rule in members})


def masks_of(rules: list[MaskRule], token_ids: Array, on_forbidden: Callable[[], None]) -> Iterator[Array]:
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


def v0_rules(group: Any, size: int) -> list[MaskRule]:
    """V0 turns both into logits processors."""
    import torch

    def rule_of(processor: Callable[..., Any]) -> MaskRule:
        return lambda past: processor(past, torch.zeros(size)).isfinite().numpy()

    return list(map(rule_of, group.sampling_params.logits_processors or []))


def v1_rules(request: Any, manager: Any, size: int) -> list[MaskRule]:
    # On 0.10, a request without a grammar has a structured_output_request too.
    rules = [_grammar_rule(request, manager, size)] if request.use_structured_output else []
    words = request.sampling_params.bad_words_token_ids

    def without_bad_words(past: list[int]) -> Array:
        allowed = np.ones(size, bool)
        allowed[[last for *begun, last in words if not begun or past[-len(begun) :] == begun]] = False
        return allowed

    return [*rules, without_bad_words] if words else rules


def _grammar_rule(request: Any, manager: Any, size: int) -> MaskRule:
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
