"""Feeds a queue as an engine would. It stands in for vLLM where a test needs many runs or a GPU's rate."""

import itertools
import time
from pathlib import Path

import numpy as np

from rolltape.recorder.options import RecordOptions
from rolltape.recorder.writing.queue import WriteQueue
from rolltape.recorder.writing.writer import OpenRollout, copy_step
from rolltape.traces.format.journal import End
from rolltape.traces.reader import Trace


def length_of(key):
    return 5 + key * 37 % 200


def token_of(key, position):
    return (key * 1000 + position) % 50_000


def start(key, top_k=0):
    return OpenRollout(key, key, str(key), None, 0.0, "{}", None, top_k, np.full(3, key, np.int32).tobytes())


def step_of(keys, version, token_ids, logprobs):
    return copy_step(list(keys), version, token_ids, logprobs, None)


def feed(queue, batch=32):
    """Yields the number of tokens so far after each step."""
    numbers, positions = itertools.count(), {}
    for step in itertools.count(1):
        while len(positions) < batch:
            queue.put(start(key := next(numbers)))
            positions[key] = 0
        keys = np.array(list(positions))
        tokens = token_of(keys, np.array(list(positions.values())))
        queue.put(step_of(positions, step // 100, tokens, -tokens), 16 * batch)
        for key in keys.tolist():
            positions[key] += 1
            if positions[key] == length_of(key):
                queue.put(End(key, positions.pop(key), "length", None))
        yield step * batch


def advance(steps, count):
    return list(itertools.islice(steps, count))[-1]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stored_tokens(path):
    return Trace(path).token_count if (path / "manifest.json").exists() else 0


def assert_true_to_the_feed(trace):
    rollouts = list(trace.rollouts())
    assert sorted(int(rollout.request_id) for rollout in rollouts) == list(range(len(rollouts)))
    for rollout in rollouts:
        key, length = int(rollout.request_id), len(rollout.token_ids)
        assert rollout.token_ids.tolist() == token_of(key, np.arange(length)).tolist() == (-rollout.logprobs).tolist()
        assert rollout.finish_reason == "partial" or length == length_of(key)
    return rollouts


def open_queue(path, **options):
    queue = WriteQueue(RecordOptions(Path(path), **options))
    queue._started.wait()  # an engine gives up waiting, which it may on a busy machine
    return queue
