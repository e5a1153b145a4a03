"""Samples mixed traffic in bfloat16: python sample.py MODEL PROMPTS"""

import random
import sys

from vllm import LLM, SamplingParams

TOPICS = """glaciers, compilers, the Silk Road, honey bees, interest rates, origami, comets, tennis, vaccines, jazz,
sourdough, prime numbers, lighthouses, the Roman senate, sorting algorithms, coral reefs, steam engines, sleep"""
REQUESTS = [
    "Explain {topic} to a student, with an example.",
    "Write a short story about {topic}.",
    "What do most people get wrong about {topic}, and why?",
    "Write a Python class that stores facts about {topic} and can search them.",
    "A book on {topic} has {a} chapters of {b} pages, and I read {c} pages a day. How long will it take? "
    "Show each step.",
    "Give {c} facts about {topic} as a JSON list.",
    "Écris un paragraphe en français sur ce sujet : {topic}.",
]
# Longer than a page of the prefix cache.
PREAMBLE = " ".join(f"Rule {n}: in part {n} of an answer, give at most {n + 2} reasons." for n in range(1, 11)) + "\n\n"
# No truncation: the reference applies only the temperature, as a trainer does.
TEMPERATURES = [1.0, 1.0, 0.7, 1.0, 0.0, 1.0, 0.8, 1.0, 1.2, 0.6, 1.0]
LENGTHS = [48, 96, 128, 64, 96, 384, 128, 80, 160]
GROUP = 2

if __name__ == "__main__":
    model, count = sys.argv[1], int(sys.argv[2])
    chance = random.Random(model)
    engine = LLM(
        model,
        dtype="bfloat16",
        logprobs_mode="processed_logprobs",
        worker_cls="workers.Worker",
        enforce_eager=True,
        max_model_len=768,
        generation_config="vllm",
    )
    tokenizer = engine.get_tokenizer()

    prompts, sampling = [], []
    for number in range(count):
        figures = {name: chance.randint(3, 40) for name in "abc"}
        topic = chance.choice(TOPICS.split(",")).strip()
        text = PREAMBLE * (number % 4 == 3) + REQUESTS[number % len(REQUESTS)].format(topic=topic, **figures)
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True
            )
        temperature, length = TEMPERATURES[number % len(TEMPERATURES)], LENGTHS[number % len(LENGTHS)]
        prompts.append(text)
        sampling.append(SamplingParams(n=GROUP if temperature else 1, temperature=temperature, max_tokens=length))
    engine.generate(prompts, sampling, use_tqdm=False)
