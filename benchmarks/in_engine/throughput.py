"""Real decoding with and without the recorder, in short runs by turns, so that the machine's drift cancels."""

import itertools
import statistics
import threading
import time
from contextlib import nullcontext

from vllm import SamplingParams

import rolltape
from rolltape.recorder.hooks import around
from rolltape.recorder.writing import queue

SECONDS, WARM_UP_PAIRS, ROLLOUTS, STEPS = 360, 10, 16, 16


def real_throughput(llm, folder):
    writing = _writing_only_in_recorded_runs()
    rolltape.start_recording(folder / "runs", llm)
    core = llm.llm_engine.engine_core.engine_core
    scheduler, weights = core.scheduler, core.rolltape_recorder.recording.weights
    hooks = {name: hook for name, hook in vars(scheduler).items() if callable(getattr(type(scheduler), name, None))}
    prompts = [{"prompt_token_ids": [10 + number] * 8} for number in range(ROLLOUTS)]
    params = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True, logprobs=0)

    def seconds(recorded):
        for name, hook in hooks.items():
            setattr(scheduler, name, hook if recorded else getattr(type(scheduler), name).__get__(scheduler))
        with nullcontext() if recorded else writing:
            began = time.perf_counter()
            llm.generate(prompts, params, use_tqdm=False)
            with writing if recorded else nullcontext():
                return time.perf_counter() - began

    deadline = time.monotonic() + SECONDS
    orders = itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.cycle([(0, 1), (1, 0)]))
    pairs = [{recorded: seconds(recorded) for recorded in order} for order in orders][WARM_UP_PAIRS:]
    without, recorded = (statistics.fmean(pair[arm] for pair in pairs) for arm in (0, 1))
    margin = 2 * statistics.stdev(pair[0] - pair[1] for pair in pairs) / len(pairs) ** 0.5 / recorded
    ratio = {"mean": without / recorded, "margin": margin, "pairs": len(pairs)}
    return ratio | {"step": 1000 * without / STEPS, "fingerprint": 1000 * _fingerprint_seconds(weights, seconds)}


def _fingerprint_seconds(weights, run):
    """The median of those that follow an idle spell. A run between two of them cools the caches, as real work does."""
    taken = []
    for _ in range(20):
        run(recorded=True)
        began = time.perf_counter()
        weights.before_step(running=0)
        taken.append(time.perf_counter() - began)
    return statistics.median(taken)


def _writing_only_in_recorded_runs():
    """Gives a lock that holds the writing back. Per second of recorded runs, it writes as often as ever."""
    lock = threading.Lock()

    def in_turn(save, *arguments):
        with lock:
            save(*arguments)

    around(queue.WriteQueue, "_save", in_turn)
    queue.FLUSH_SECONDS *= 2
    return lock
