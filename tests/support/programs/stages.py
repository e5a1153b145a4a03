"""Writes to the last pipeline stage alone, as a trainer with frozen lower layers does."""

from common import options, save
from vllm import LLM, SamplingParams


def count_digests(worker):
    from rolltape.recorder.hooks import observe

    worker.digests = []
    observe(worker, "rolltape_probe", after=lambda facts, *_: worker.digests.extend({"corners"} & facts.keys()))


def scale_final_norm(worker):
    for parameter in worker.model_runner.model.model.norm.parameters():
        parameter.data.mul_(2)


if __name__ == "__main__":
    folder, arguments = options()
    llm = LLM(**arguments, pipeline_parallel_size=2, max_model_len=256, enforce_eager=True)
    for call in (count_digests, scale_final_norm, lambda worker: None):
        llm.generate({"prompt_token_ids": [10, 20, 30]}, SamplingParams(temperature=0, max_tokens=2))
        llm.collective_rpc(call)
    llm.generate({"prompt_token_ids": [10, 20, 30]}, SamplingParams(temperature=0, max_tokens=2))
    save(folder, "received", llm.collective_rpc(lambda worker: len(worker.digests)))
