"""Samples in bfloat16 under several settings, inside an engine's environment.

python floor_program.py MODEL SEED ROLLOUTS_PER_SETTING TOKENS
"""

import random
import sys

from vllm import LLM, SamplingParams

SETTINGS = [
    {"temperature": 0.0},
    {"temperature": 0.4},
    {"temperature": 0.7},
    {"temperature": 1.0},
    {"temperature": 1.2},
    {"temperature": 0.8, "top_p": 0.9},
]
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
    sampling = [SamplingParams(**setting, max_tokens=tokens, ignore_eos=True) for setting in SETTINGS * count]
    engine.generate([f"{chance.choice(OPENINGS)} {chance.choice(TOPICS)}" for _ in sampling], sampling, use_tqdm=False)
