"""Fixes that several causes share."""

from rolltape.diagnosis.case import Scores

PASS_EXPLICITLY = (
    "A server fills unset parameters from the model's generation_config.json: "
    "pass them in each request, or start it with --generation-config vllm."
)


def processed_fix(side: Scores) -> str:
    engine = side.engine
    if engine.name not in ("vllm", None) and not engine.logprobs_mode:
        return f"Divide the {side.name}'s logits by the sampling temperature before the log-softmax."
    if engine.config and "model_config.logprobs_mode" not in engine.config and engine.runner:
        return f"{engine.title} can only report raw logprobs on V1: set VLLM_USE_V1=0, or upgrade."
    return (
        f"Set logprobs_mode=processed_logprobs on the {side.name} "
        "(vllm serve --logprobs-mode processed_logprobs; rolltape replay --set logprobs_mode=processed_logprobs)."
    )
