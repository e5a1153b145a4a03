"""One LoRA adapter's name, given new weights in each way that trainers do."""

import shutil

from common import options, received, save
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest


def load_from_memory(worker, adapter):
    """As verl does it: under one id and a path that does not exist, where only the worker sees it."""
    worker.remove_lora(123)
    worker.add_lora(LoRARequest("in memory", 123, adapter))


if __name__ == "__main__":
    folder, arguments = options()
    adapters, live = arguments.pop("adapters"), folder / "live"
    llm = LLM(**arguments, enable_lora=True, enforce_eager=True, max_model_len=256, enable_prefix_caching=False)
    results = []

    def generate(lora):
        params = SamplingParams(seed=0, max_tokens=8, logprobs=0, ignore_eos=True)
        (output,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, params, lora_request=lora)
        results.append(received(output.prompt_token_ids, output.outputs[0]))

    # Overwritten and reloaded under the same name and id, as prime-rl does it.
    for adapter in adapters[:2]:
        shutil.copytree(adapter, live, dirs_exist_ok=True, copy_function=shutil.copy)
        generate(LoRARequest("policy", 1, live, load_inplace=True))
    generate(LoRARequest("policy", 2, adapters[2]))
    for adapter in (adapters[0], adapters[1], adapters[1]):
        llm.collective_rpc(load_from_memory, args=(adapter,))
        generate(LoRARequest("in memory", 123, "made_up_path"))
    save(folder, "received", results)
