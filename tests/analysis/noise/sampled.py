"""Samples in bfloat16 at several temperatures, inside an engine's environment: python sampled.py MODEL"""

import sys

from vllm import LLM, SamplingParams

# No top-p: the reference applies only the temperature, as a trainer does, so that pair would rightly diverge.
TEMPERATURES = [0.0, 0.7, 1.0, 1.0]
OPENINGS = ["The history of", "Question: what do we know about", "A short story about", "Ten facts on"]
TOPICS = ["glaciers", "compilers", "the Silk Road", "honey bees", "interest rates"]

if __name__ == "__main__":
    options = {"dtype": "bfloat16", "logprobs_mode": "processed_logprobs", "enforce_eager": True, "max_model_len": 64}
    prompts = [f"{opening} {topic}" for opening in OPENINGS for topic in TOPICS]
    sampling = [SamplingParams(temperature=value, max_tokens=20, ignore_eos=True) for value in TEMPERATURES * 5]
    LLM(sys.argv[1], seed=11, **options).generate(prompts, sampling, use_tqdm=False)
