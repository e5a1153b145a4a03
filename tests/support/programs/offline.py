"""An ordinary offline program that uses many sampling features, and saves what it received."""

from common import MODEL, grammar, options, received, save
from vllm import LLM, SamplingParams

STORY = "The lighthouse keeper wrote in his log every night, and tonight he wrote about the storm. " * 8
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.5}
REQUESTS = {
    "group": ("Name three rivers.", {"n": 3, "logprobs": 0}),
    "no logprobs": ("The capital of France is", {}),
    "top-1": ("Once upon a time", {"logprobs": 1}),
    "top-6": ("def add(a, b):", {"logprobs": 6}),
    "greedy": ("Two plus two is", {"temperature": 0, "logprobs": 0}),
    "stop string": ("1, 2, 3, 4,", {"temperature": 0, "stop": ["7"], "logprobs": 0}),
    "truncated": ("My favourite food is", {"top_p": 0.8, "top_k": 20, "min_p": 0.02, "logprobs": 0}),
    "penalties": ("la la la la", {**PENALTIES, "bad_words": ["the", "la la"], "logprobs": 0}),
    "bias": ("Hello", {"logit_bias": {2: 30.0}, "min_tokens": 4, "logprobs": 0}),
    "grammar": ("The year was ", {**grammar(json={"type": "array", "items": {"type": "integer"}}), "logprobs": 0}),
    "allowed": ("Pick one:", {"allowed_token_ids": [100, 200, 300], "logprobs": 0}),
    "long": (STORY, {"logprobs": 0}),
}

if __name__ == "__main__":
    folder, arguments = options()
    defaults = {"model": MODEL, "dtype": "float32", "max_model_len": 512, "enforce_eager": True}
    for name in arguments.pop("without", []):
        del REQUESTS[name]
    llm = LLM(**defaults | arguments)
    prompts = [prompt for prompt, _ in REQUESTS.values()]
    common = {"temperature": 0.7, "max_tokens": 12, "seed": 7}
    outputs = llm.generate(prompts, [SamplingParams(**common | values) for _, values in REQUESTS.values()])
    named = zip(REQUESTS, outputs, strict=True)
    save(folder, "received", [received(o.prompt_token_ids, c) | {"name": name} for name, o in named for c in o.outputs])
