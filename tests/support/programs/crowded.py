"""Token prompts on an engine with little room, so that prefills are chunked and rollouts are preempted."""

from common import checkpoint, keep_weights_loadable, options, received, save
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    folder, arguments = options()
    tokens, updated = arguments.pop("tokens", 24), arguments.pop("updated", None)
    if updated:
        keep_weights_loadable()
    defaults = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 96, "enable_chunked_prefill": True}
    llm = LLM(**defaults | arguments, enforce_eager=True)
    # Repetitive, so that n-gram speculation has something to propose; each ends just short of a cache block.
    prompts = [{"prompt_token_ids": [10 + number, 20, 30] * 41} for number in range(3)]
    common = {"max_tokens": tokens, "ignore_eos": True, "detokenize": False}
    params = [
        SamplingParams(temperature=0.7, logprobs=2, repetition_penalty=1.2, **common),
        SamplingParams(temperature=0, logprobs=0, allowed_token_ids=[20, 30], **common),
        SamplingParams(temperature=1.1, **common),
    ]
    for number, (prompt, asked) in enumerate(zip(prompts, params, strict=True)):
        llm.llm_engine.add_request(str(number), prompt, asked)
    latest, gains = {}, []

    def step():
        for output in llm.llm_engine.step():
            before = len(latest.get(output.request_id, {}).get("token_ids", []))
            latest[output.request_id] = received(output.prompt_token_ids, output.outputs[0])
            gains.append(len(output.outputs[0].token_ids) - before)

    while llm.llm_engine.has_unfinished_requests():
        step()
    if updated:
        # One rollout keeps its KV across the update, and the next reads the prefix that it cached.
        prompt = {"prompt_token_ids": [40, 50] * 66}
        llm.llm_engine.add_request("spanning", prompt, params[2])
        for _ in range(4):
            step()
        llm.collective_rpc(lambda worker: worker.model_runner.model.load_weights(checkpoint(updated).items()))
        llm.llm_engine.add_request("cached", prompt, params[2])
        while llm.llm_engine.has_unfinished_requests():
            step()
    save(folder, "received", list(latest.values()))
    save(folder, "steps", {"most_tokens": max(gains)})
