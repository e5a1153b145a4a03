"""A few rollouts in bfloat16, from a model whose logits are large."""

from vllm import LLM, SamplingParams

PROMPTS = ["Once upon a time", "The recipe begins with", "The river rose because", "A prime number is"]

if __name__ == "__main__":
    llm = LLM("EleutherAI/pythia-160m", dtype="bfloat16", max_model_len=64, enforce_eager=True)
    llm.generate(PROMPTS, SamplingParams(n=2, max_tokens=16, ignore_eos=True, seed=0))
