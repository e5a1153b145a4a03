"""A LoRA adapter that is overwritten and reloaded under the same name and id, as prime-rl does it."""

import shutil

from common import options, received, save
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

if __name__ == "__main__":
    folder, arguments = options()
    adapters, live = arguments.pop("adapters"), folder / "live"
    llm = LLM(**arguments, enable_lora=True, enforce_eager=True, max_model_len=256, enable_prefix_caching=False)
    results = []
    for adapter in adapters:
        shutil.copytree(adapter, live, dirs_exist_ok=True, copy_function=shutil.copy)
        lora = LoRARequest("policy", 1, live, load_inplace=True)
        params = SamplingParams(seed=0, max_tokens=8, logprobs=0, ignore_eos=True)
        (output,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, params, lora_request=lora)
        results.append(received(output.prompt_token_ids, output.outputs[0]))
    save(folder, "received", results)
