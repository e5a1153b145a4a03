"""Samples in bfloat16 at several temperatures, inside an engine's environment.

python floor_program.py MODEL SEED ROLLOUTS_PER_TEMPERATURE TOKENS
"""

import random
import sys

from vllm import LLM, SamplingParams

# No top-p: the reference applies only the temperature, as a trainer does, so that pair would rightly diverge.
TEMPERATURES = [0.0, 0.4, 0.7, 0.8, 1.0, 1.2]
OPENINGS = ["The history of", "Question: what do we know about", "def describe(", "A short story about", "Ten facts on"]
TOPICS = ["glaciers", "compilers", "the Silk Road", "honey bees", "interest rates", "origami", "comets", "tennis"]

if __name__ == "__main__":
    model, (seed, count, tokens) = sys.argv[1], map(int, sys.argv[2:])
    chance = random.Random(seed)
    engine = LLM(
        model,
        dtype="bfloat16",
        logprobs_mode="processed_logprobs",
        enforce_eager=True,
        max_model_len=tokens + 32,
        seed=seed,
    )
    sampling = [SamplingParams(temperature=value, max_tokens=tokens, ignore_eos=True) for value in TEMPERATURES * count]
    engine.generate([f"{chance.choice(OPENINGS)} {chance.choice(TOPICS)}" for _ in sampling], sampling, use_tqdm=False)
