"""A made-up language model, so that causes can be planted without torch. The scenario suite uses real ones."""

from dataclasses import replace

import numpy as np

from rolltape.analysis.compare import compare
from rolltape.diagnosis.diagnose import diagnose
from rolltape.traces.rollout import Rollout
from tests.support import write_trace

VOCABULARY, PROMPT, TEMPERATURE = 200, 12, 0.7
FLOAT32 = {"dtype": "float32"}


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


class Toy:
    """One rollout: its logits, and tokens sampled from them. Like a real model, it favours what it has seen."""

    def __init__(self, number, length=64, temperature=TEMPERATURE, seed=0):
        random = np.random.default_rng(number)
        self.number, self.temperature = number, temperature
        self.prompt = random.integers(0, VOCABULARY, PROMPT + number % 7)
        self.logits = random.gumbel(0, 1, (length, VOCABULARY)) * random.uniform(1, 3.5, (length, 1))
        self.seen = np.zeros((length, VOCABULARY), bool)
        self.ids = np.zeros(length, int)
        draws = np.random.default_rng([number, seed, 1]).gumbel(0, 1, self.logits.shape)
        for position, logits in enumerate(self.logits):
            self.seen[position, [*self.prompt, *self.ids[:position]]] = True
            if position % 3 == 2:
                logits[self.ids[position // 3]] += 20
            self.ids[position] = np.argmax(logits / temperature + draws[position])

    def noise(self, size, seed=1):
        return np.random.default_rng([self.number, seed, 2]).normal(0, 1, self.logits.shape) * np.reshape(size, (-1, 1))

    def rollout(self, logits=None, temperature=None, top_k=5, version=None, **fields):
        logprobs = log_softmax((self.logits if logits is None else logits) / (temperature or self.temperature))
        made = {"logprobs": logprobs[np.arange(len(self.ids)), self.ids], "sampling": {"temperature": self.temperature}}
        if top_k:
            top_ids = np.argsort(-logprobs, axis=1)[:, :top_k]
            made |= {"top_ids": top_ids, "top_logprobs": np.take_along_axis(logprobs, top_ids, 1)}
        if version is not None:
            made |= {"version_starts": [0], "versions": [version]}
        return replace(Rollout(f"r{self.number}", self.prompt, self.ids, **made), **fields)


TOYS = [Toy(number) for number in range(16)]


def compared(path, baseline, candidate, toys=TOYS, engines=(FLOAT32, FLOAT32)):
    """`baseline` and `candidate` make a rollout from a toy."""
    sides = zip(("baseline", "candidate"), (baseline, candidate), engines, strict=True)
    return compare(*(write_trace(path / name, map(make, toys), **engine) for name, make, engine in sides))


def causes(path, baseline, candidate, **options):
    return diagnose(compared(path, baseline, candidate, **options), use_model=False).causes


def named(found):
    return [(cause.code, cause.side) for cause in found]
