"""Translates a rollout's sampling parameters into those of the vLLM at hand."""

import dataclasses
from typing import Any

from rolltape.traces.rollout import Rollout

# In `extra_args`: the number by which hooks inside the engine find a request's rollout.
TICKET = "rolltape"
# These only say when to stop, which the recorded tokens have already settled.
STOPPING = ("max_tokens", "min_tokens", "ignore_eos", "stop", "repetition_detection")
# Code, and a second way of forcing tokens.
_NEVER_PASSED = ("logits_processors", "trace_decode_token_ids")
NOT_SAMPLING = ("n", "best_of", "logprobs", "prompt_logprobs")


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
