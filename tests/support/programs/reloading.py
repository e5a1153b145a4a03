"""Groups that share a long prompt, before and after vLLM reloads its weights under a rollout in flight."""

from common import options, received, save
from vllm import LLM, SamplingParams
from vllm.utils.torch_utils import set_default_torch_dtype

from rolltape.replayer.backends.vllm.weights import keep_reloadable


def reload(worker, path):
    with set_default_torch_dtype(worker.model_config.dtype):
        worker.reload_weights(weights_path=path)


if __name__ == "__main__":
    folder, arguments = options()
    updated, tokens = arguments.pop("updated"), arguments.pop("tokens", 12)
    keep_reloadable()
    llm = LLM(**{"max_model_len": 512, "max_num_seqs": 8} | arguments)
    engine, latest = llm.llm_engine, {}
    # Longer than a sliding window and a cache block, and ending just short of the next block.
    prompt = [(7 * position) % 400 + 20 for position in range(250)]
    if not arguments.get("skip_tokenizer_init"):
        story = "Tell a story about a lighthouse keeper, who writes in his log every night about the sea. " * 10
        prompt = llm.get_tokenizer().encode(story)

    def add(name, tokens, prompt=prompt):
        params = SamplingParams(temperature=0.8, max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False)
        engine.add_request(name, {"prompt_token_ids": prompt}, params)

    def step_until_left(count):
        while engine.get_num_unfinished_requests() > count:
            latest.update({o.request_id: received(o.prompt_token_ids, o.outputs[0]) for o in engine.step()})

    add("spanning", 2 * tokens + 8, prompt[:9])
    for number in range(5):
        add(f"before{number}", tokens)
    step_until_left(1)
    llm.collective_rpc(reload, args=(updated,))
    step_until_left(0)
    llm.reset_prefix_cache()
    for number in range(3):
        add(f"after{number}", tokens)
    step_until_left(0)
    save(folder, "received", list(latest.values()))
