"""How each family of engines spells a fix. Causes say what to change, and take the flags from here."""

from dataclasses import dataclass

from rolltape.diagnosis.case import Scores


@dataclass(frozen=True)
class Fixes:
    """`{side}` stands for "baseline" or "candidate"."""

    processed_logprobs: str
    without_logprobs_mode: str
    not_logits: str
    explicit_sampling: str
    pass_ids: str
    float32_head: str
    without_tf32: str
    override_config: str
    prefix_cache: str
    running_kv: str


_VLLM = Fixes(
    processed_logprobs=(
        "Set logprobs_mode=processed_logprobs on the {side} "
        "(vllm serve --logprobs-mode processed_logprobs; rolltape replay --set logprobs_mode=processed_logprobs)."
    ),
    without_logprobs_mode="can only report raw logprobs on V1: set VLLM_USE_V1=0, or upgrade.",
    not_logits="set logprobs_mode=processed_logprobs, or apply log_softmax",
    explicit_sampling=(
        "A server fills unset parameters from the model's generation_config.json: "
        "pass them in each request, or start it with --generation-config vllm."
    ),
    pass_ids="Pass token ids between the trainer and the engine (prompt_token_ids, return_token_ids), never text.",
    float32_head=(
        'hf_overrides={"head_dtype": "float32"} where vLLM has it (0.32 does, 0.18.1 does not), '
        "or rolltape replay --set head_dtype=float32 on any engine"
    ),
    without_tf32="TRITON_F32_DEFAULT=ieee",
    override_config="hf_overrides",
    prefix_cache=(
        "Set enable_prefix_caching=false (--no-enable-prefix-caching), or call reset_prefix_cache() after each update "
        "and check that it returns True, or put the weight version in cache_salt."
    ),
    running_kv=(
        'Treat running requests alike on both sides. To keep their KV, as V0 does: pause_generation(mode="keep", '
        "clear_cache=False), load, resume. To recompute it, as a trainer does: clear_cache=True."
    ),
)

# A trainer, the reference, or an engine that has no entry yet.
_OTHER = Fixes(
    processed_logprobs="Divide the {side}'s logits by the sampling temperature before the log-softmax.",
    without_logprobs_mode="can only report raw logprobs.",
    not_logits="apply log_softmax",
    explicit_sampling="Unset parameters may come from the model's generation_config.json: pass each one.",
    pass_ids="Pass token ids between the trainer and the engine, never text.",
    float32_head="cast its weights and its input, or use rolltape replay --set head_dtype=float32",
    without_tf32="IEEE matmuls",
    override_config="hf_overrides",
    prefix_cache="Turn prefix caching off, or flush the cache after each update and check that this succeeds.",
    running_kv="Treat running requests alike on both sides: keep their KV across an update, or recompute it.",
)

# By `Engine.name`. A trace that names no engine is most likely vLLM's.
_FAMILIES = {"vllm": _VLLM, None: _VLLM}


def fixes_for(*sides: Scores) -> Fixes:
    """Those of the first side whose family is known."""
    known = [_FAMILIES[side.engine.name] for side in sides if side.engine.name in _FAMILIES]
    return known[0] if known else _OTHER


def processed_fix(side: Scores) -> str:
    fixes = fixes_for(side)
    if side.engine.has_fixed_logprobs_mode and fixes is not _OTHER:
        return f"{side.engine.title} {fixes.without_logprobs_mode}"
    return fixes.processed_logprobs.format(side=side.name)
