"""A request's resolved sampling parameters, under today's names."""

import json
from operator import itemgetter
from typing import Any

from msgspec.structs import astuple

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
        apart, fields = {"max_tokens", *_NOT_SAMPLING}, params_type.__struct_fields__
        self._names = [name for name in fields if name[0] != "_" and name not in apart]
        # By position, which is several times as quick as by name.
        self._pick = itemgetter(*map(fields.index, self._names))
        self._last: tuple[Any, ...] = ()
        self._encoded = self._before_limit = ""

    def encode(self, params: Any) -> str:
        values = self._pick(astuple(params))
        try:
            changed = values != self._last
        except (ValueError, RuntimeError):  # arrays and tensors, in extra_args, compare to no single answer
            changed = True
        if changed:
            self._last, self._encoded = values, json.dumps(_modern(dict(zip(self._names, values, strict=True))))
            self._before_limit = self._encoded[:-1] + ', "max_tokens": '
        limit = params.max_tokens
        return self._encoded if limit is None else f"{self._before_limit}{int(limit)}}}"


def _modern(values: dict[str, Any]) -> dict[str, Any]:
    values["top_k"] = values["top_k"] or -1
    extra = values.pop("extra_args", None) or {}
    grammar = values.pop("guided_decoding", None) or values.pop("structured_outputs", None) or extra.get(GRAMMAR_KEY)
    if grammar:
        values["structured_outputs"] = {
            name: rule for name, rule in plain(grammar).items() if rule and name != "backend"
        }
    if extra := {name: value for name, value in extra.items() if name not in _TRANSPORT_KEYS}:
        values["extra_args"] = scrub(plain(extra))
    values["skip_reading_prefix_cache"] = values.get("skip_reading_prefix_cache") or None
    return {name: value for name, value in plain(values).items() if value is not None and value != []}
