"""Prompts for the scenarios. Seed 0 has the topics that the tests' thresholds were set on; other seeds have others."""

import random

TUNING = ["glaciers", "chess openings", "sourdough", "the Roman senate", "bicycles", "sleep", "prime numbers", "bees"]
HELD_OUT = [
    "volcanoes",
    "jazz piano",
    "inflation",
    "the Silk Road",
    "vaccines",
    "binary search",
    "lighthouses",
    "coral reefs",
    "tea",
    "long division",
    "the printing press",
    "comets",
    "gardening",
    "football tactics",
    "compilers",
    "deserts",
    "opera",
    "bridges",
]
REQUESTS = [
    "Explain {} to a curious ten-year-old, with one example.",
    "Write the opening of a short story in which {} matter to the plot.",
    "What do most people get wrong about {}, and why?",
    "Here are my notes on {}, which I have to present tomorrow. Suggest how to begin.",
    "List three questions about {} and answer the first.",
]


def prompts(seed: int, count: int) -> list[str]:
    pool = [request.format(topic) for topic in (HELD_OUT if seed else TUNING) for request in REQUESTS]
    return random.Random(seed).sample(pool, count)
