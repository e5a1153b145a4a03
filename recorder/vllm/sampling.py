"""A request's sampling parameters: as the trace keeps them, and as the worker needs them to give logprobs."""

import copy
import json
from operator import attrgetter
from typing import Any

from rolltape.recorder.options import MAX_TOP_K
from rolltape.recorder.vllm.settings import plain
from rolltape.traces.secrets import scrub

# These shape the reply, not the distribution. Any other field is recorded, including ones that vLLM has yet to add.
_NOT_SAMPLING = {
    *("n", "best_of", "seed", "logprobs", "flat_logprobs", "logprob_token_ids", "detokenize", "skip_clone"),
    *("prompt_logprobs", "prompt_logprob_token_ids", "prompt_logprob_start", "routed_experts_prompt_start"),
    *("skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output", "output_kind"),
    *("stream_interval", "output_text_buffer_length", "truncate_prompt_tokens"),
}
# V0's asynchronous engine turns a grammar into code before the recorder sees it; it is passed on under this key.
GRAMMAR_KEY = "rolltape_grammar"
_TRANSPORT_KEYS = {GRAMMAR_KEY, "kv_transfer_params", "ec_transfer_params"}


class SamplingEncoder:
    """Consecutive requests mostly differ in no more than their token limit, so the last encoding is reused."""

    def __init__(self, params_type: Any) -> None:
        apart = {"max_tokens", *_NOT_SAMPLING}
        self._names = [name for name in params_type.__struct_fields__ if name[0] != "_" and name not in apart]
        self._read = attrgetter(*self._names)
        self._last: tuple[Any, ...] = ()
        self._encoded = ""

    def encode(self, params: Any) -> str:
        values = self._read(params)
        try:
            changed = values != self._last
        except (ValueError, RuntimeError):  # arrays and tensors, in extra_args, compare to no single answer
            changed = True
        if changed:
            self._encoded = json.dumps(_under_todays_names(dict(zip(self._names, values, strict=True))))
            self._last = values

        if params.max_tokens is None:
            return self._encoded
        return f'{self._encoded[:-1]}, "max_tokens": {int(params.max_tokens)}}}'


def _under_todays_names(values: dict[str, Any]) -> dict[str, Any]:
    values["top_k"] = values["top_k"] or -1
    extra = values.pop("extra_args", None) or {}

    grammar = values.pop("guided_decoding", None) or values.pop("structured_outputs", None) or extra.get(GRAMMAR_KEY)
    if grammar:
        rules = plain(grammar).items()
        values["structured_outputs"] = {name: rule for name, rule in rules if rule and name != "backend"}

    if extra := {name: value for name, value in extra.items() if name not in _TRANSPORT_KEYS}:
        values["extra_args"] = scrub(plain(extra))
    values["skip_reading_prefix_cache"] = values.get("skip_reading_prefix_cache") or None
    return {name: value for name, value in plain(values).items() if value is not None and value != []}


def seed_of(params: Any) -> int | None:
    """None too for one that does not fit the trace's 64 bits."""
    return int(params.seed) if params.seed is not None and -(2**63) <= params.seed < 2**63 else None


def wants_logprobs(params: Any) -> bool:
    return bool(params and (params.logprobs is not None or getattr(params, "logprob_token_ids", None)))


def asking_for_logprobs(params: Any, top_k: int) -> tuple[int, Any]:
    """The top-k to record, and parameters that yield it if the client's do not. Those are never changed."""
    if getattr(params, "logprob_token_ids", None):
        return 0, None  # its extra columns are chosen tokens, not the likeliest

    asked = MAX_TOP_K if params.logprobs == -1 else params.logprobs
    if asked is not None and asked >= top_k:
        return min(int(asked), MAX_TOP_K), None

    params = copy.copy(params)
    params.logprobs = top_k
    return top_k, params
