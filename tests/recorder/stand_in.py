"""Feeds a tape as an engine would. It stands in for vLLM where a test needs many runs or a GPU's rate."""

import itertools
import sys
import time
from array import array
from pathlib import Path

import numpy as np

from rolltape.recorder.backlog import End, Start, Step
from rolltape.recorder.settings import Settings
from rolltape.recorder.tape import Tape
from rolltape.traces import live


def length_of(key):
    return 5 + key * 37 % 200


def token_of(key, position):
    return (key * 1000 + position) % 50_000


def start(key, top_k=0):
    return Start(key, None, str(key), None, 0.0, "{}", None, None, None, 0, None, None, top_k, array("i", [key] * 3))


def feed(tape, batch=32):
    """Yields the number of tokens so far after each step."""
    numbers, positions = itertools.count(), {}
    for step in itertools.count(1):
        while len(positions) < batch:
            tape.put(start(key := next(numbers)))
            positions[key] = 0
        keys = np.array(list(positions))
        tokens = token_of(keys, np.array(list(positions.values())))[:, None].astype(np.int32)
        tape.put(Step(keys, step // 100, tokens, -tokens.astype(np.float32), None), 16 * batch)
        for key in keys.tolist():
            positions[key] += 1
            if positions[key] == length_of(key):
                tape.put(End(key, positions.pop(key), "length", None))
        yield step * batch


def assert_true_to_the_feed(trace):
    rollouts = list(trace.rollouts())
    assert sorted(int(rollout.request_id) for rollout in rollouts) == list(range(len(rollouts)))
    for rollout in rollouts:
        key, length = int(rollout.request_id), len(rollout.token_ids)
        assert rollout.token_ids.tolist() == token_of(key, np.arange(length)).tolist() == (-rollout.logprobs).tolist()
        assert rollout.finish_reason == "partial" or length == length_of(key)
    return rollouts


def open_tape(path, **settings):
    return Tape(Settings(Path(path), **settings))


if __name__ == "__main__":
    live.BATCH_TOKENS = 500  # so that kills also land while rollouts move from the journal to a segment
    for tokens in feed(open_tape(sys.argv[1])):
        print(time.time(), tokens, flush=True)
        time.sleep(0.002)
