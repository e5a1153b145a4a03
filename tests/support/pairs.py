"""Large made-up trace pairs that compress and differ as real bfloat16 ones do.

python -m tests.support.pairs DIRECTORY TOKENS [FAULT]
"""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

from rolltape.traces.columns import list_column, offsets_of
from rolltape.traces.engine import Engine
from rolltape.traces.format.schema import ROLLOUTS
from rolltape.traces.writer import BATCH_ROLLOUTS, BATCH_TOKENS, TraceWriter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY, GROUP, TEMPERATURE, VERSIONS = 49_152, 8, 0.8, 20
LOGIT_NOISE = 0.055


def write_pair(directory, tokens, *, mean_length=500, prompt_length=100, fault=None, order="near", top_k=0, seed=0):
    """Writes DIRECTORY/baseline and DIRECTORY/candidate, and returns their paths.

    `fault` is None, "temperature" (every token) or "few" (one rollout in 200, from its middle on). `order` is the
    candidate's: "same", "near" (as a replay finishes them) or "shuffled".
    """
    random = np.random.default_rng(seed)
    count = max(tokens // mean_length, 1)
    weights = random.lognormal(0, 0.7, count)
    lengths = np.maximum(weights / weights.sum() * tokens, 1).round().astype(np.int64)
    numbers = np.arange(count)
    orders = {"same": numbers, "near": np.argsort(numbers + random.uniform(0, 256, count))}
    orders["shuffled"] = random.permutation(count)
    made = _Made(random, lengths, prompt_length, top_k)
    paths = Path(directory) / "baseline", Path(directory) / "candidate"
    for path, version, rows in zip(paths, ["0.18.1", "0.32.0"], [numbers, orders[order]], strict=True):
        engine = Engine("vllm", version, MODEL, dtype="bfloat16", logprobs_mode="processed_logprobs")
        by_size = np.cumsum(lengths[rows] + prompt_length) // BATCH_TOKENS + numbers // BATCH_ROLLOUTS
        with TraceWriter(path, engine) as writer:
            for part in np.split(rows, np.flatnonzero(np.diff(by_size)) + 1):
                writer.add_batch(made.batch(part, path.name == "candidate", fault))
    return paths


class _Made:
    """Each rollout is a window on one long random stream, so that any can be made again in any order."""

    def __init__(self, random, lengths, prompt_length, top_k):
        self.random, self.lengths, self.prompt_length, self.top_k = random, lengths, prompt_length, top_k
        size = min(2 * int(lengths.sum()), 2**24) + int(lengths.max()) + prompt_length
        self.starts = random.integers(0, size - lengths.max() - prompt_length, len(lengths))
        self.ids = (VOCABULARY ** random.random(size, np.float32)).astype(np.int32)
        # The log-odds of the sampled token: many are near certain, and a tail is unlikely.
        self.odds = (random.gumbel(-0.5, 3.0, size)).astype(np.float32)

    def batch(self, rows, candidate, fault):
        lengths, count = self.lengths[rows], len(rows)
        positions = np.arange(lengths.sum()) - np.repeat(offsets_of(lengths)[:-1], lengths)
        places = np.repeat(self.starts[rows], lengths) + positions
        ids, odds = self.ids[places], self.odds[places]
        if candidate:
            noise = self.random.standard_normal(len(odds), np.float32) * (LOGIT_NOISE / TEMPERATURE)
            if fault == "few":
                noise *= np.where(
                    np.repeat(rows % 200 == 7, lengths) & (positions >= np.repeat(lengths // 2, lengths)), 20, 1
                )
            odds = (odds + noise) * (TEMPERATURE if fault == "temperature" else 1)
        logprobs = -np.logaddexp(np.float32(0), -odds)
        prompts = self.ids[self.starts[rows // GROUP * GROUP, None] + np.arange(self.prompt_length)]
        ones = np.ones(count, np.int64)
        columns = {
            "id": [f"0-{row}" for row in rows.tolist()],
            "group": [f"{row // GROUP:016x}" for row in rows.tolist()],
            "sampling": [json.dumps({"temperature": TEMPERATURE, "top_p": 1.0})] * count,
            "cached_tokens": np.where(rows % GROUP, self.prompt_length // 16 * 16, 0).astype(np.int32),
            "reward": (self.starts[rows] % 100 < 30 + 40 * rows / len(self.lengths)).astype(float),
            "top_k": np.full(count, self.top_k, np.int32),
            "prompt_token_ids": list_column(prompts.ravel(), ones * self.prompt_length),
            "token_ids": list_column(ids, lengths),
            "logprobs": list_column(logprobs, lengths),
            "version_starts": list_column(np.zeros(count, np.int32), ones),
            "versions": list_column((rows * VERSIONS // len(self.lengths)).astype(np.int32), ones),
            "finish_reason": ["stop"] * count,
        }
        if self.top_k:
            ranks = np.arange(self.top_k, dtype=np.int32)
            rest = (logprobs - odds)[:, None] - np.float32(0.7) * ranks
            tops = np.where(ranks == 0, logprobs[:, None], rest).astype(np.float32)
            order = np.argsort(-tops, axis=1).astype(np.int32)
            columns["top_ids"] = list_column(((ids[:, None] + 97 * order) % VOCABULARY).ravel(), lengths * self.top_k)
            columns["top_logprobs"] = list_column(np.take_along_axis(tops, order, 1).ravel(), lengths * self.top_k)
        return pa.RecordBatch.from_arrays(
            [columns.get(f.name, pa.nulls(count, f.type)) for f in ROLLOUTS], schema=ROLLOUTS
        )


if __name__ == "__main__":
    print(*write_pair(sys.argv[1], int(float(sys.argv[2])), fault=(sys.argv[3:] or [None])[0]))
