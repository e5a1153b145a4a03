"""Shared by the programs that tests run inside engine environments."""

import json
import sys
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def options():
    """(the folder for results, more engine arguments)"""
    return Path(sys.argv[1]), json.loads(sys.argv[2]) if len(sys.argv) > 2 else {}


def received(prompt_ids, completion):
    """What a client got for one rollout."""
    logprobs = completion.logprobs and [{str(t): e.logprob for t, e in step.items()} for step in completion.logprobs]
    return {
        "prompt_token_ids": list(prompt_ids),
        "token_ids": list(completion.token_ids),
        "logprobs": logprobs,
        "finish_reason": completion.finish_reason,
    }


def save(folder, name, results):
    (folder / f"{name}.json").write_text(json.dumps(results))


def grammar(**rules):
    from vllm import sampling_params

    if hasattr(sampling_params, "StructuredOutputsParams"):
        return {"structured_outputs": sampling_params.StructuredOutputsParams(**rules)}
    return {"guided_decoding": sampling_params.GuidedDecodingParams(**rules)}


def keep_weights_loadable():
    """The CPU back end packs linear weights away, which a GPU does not."""
    import torch
    from vllm.model_executor.layers import utils

    utils.dispatch_cpu_unquantized_gemm = lambda layer, *_, **__: setattr(
        layer, "cpu_linear", torch.nn.functional.linear
    )


def checkpoint(folder):
    from safetensors.torch import load_file

    return load_file(Path(folder, "model.safetensors"))
