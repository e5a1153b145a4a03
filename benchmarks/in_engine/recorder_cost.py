"""Measures the recorder's CPU time per token, beside dumping the same outputs; then its cost on real decoding."""

import json
import os
import pickle
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
sys.path.append(os.environ["BENCHMARK_PACKAGES"])  # for orjson, which vLLM does not bring
sys.path.append(str(Path(__file__).parents[2] / "tests" / "support" / "programs"))

import orjson
from kills import kill_at_random
from scheduler import BATCH, PROMPT, DrivenEngine, paced
from throughput import real_throughput
from vllm import LLM, SamplingParams
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import RequestStatus

import rolltape
from rolltape.recorder.hooks import around

WARM_UP_STEPS, STEPS = 300, 12_000
DUMPS = {"json": lambda row: json.dumps(row).encode() + b"\n", "orjson": orjson.dumps, "pickle": pickle.dumps}
QUESTIONS = [
    "A tank fills in 6 hours and drains in 10. How long does it take to fill with the drain open? Think step by step.",
    "Write a Python function that finds the longest palindrome in a string, and explain it.",
    "Explain how vaccines work.",
    "Prove that there are infinitely many primes.",
    "Write a short story about a lighthouse.",
    "Compare quicksort with mergesort.",
]


class Clock:
    """CPU time inside some methods. One goes under the recorder's hooks, one over them, one over that."""

    def __init__(self, owner, *names):
        self.seconds = 0.0
        for name in names:
            around(owner, name, self._timed)

    def _timed(self, original, *args, **kwargs):
        began = time.thread_time()
        result = original(*args, **kwargs)
        self.seconds += time.thread_time() - began
        return result


def clocks_around(install_hooks, owner, *names):
    inner = Clock(owner, *names)
    install_hooks()
    return inner, Clock(owner, *names), Clock(owner, *names)


def cpu_seconds(threads):
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads if thread.exists()) / 1e9


def hook_cost(llm, clocks, folder, top_k):
    def spent():
        # Less what a clock itself costs.
        hooks = sum(2 * outer.seconds - inner.seconds - outermost.seconds for inner, outer, outermost in clocks)
        return hooks, time.process_time() - time.thread_time(), cpu_seconds(vllms_own), cpu_seconds(writers)

    rolltape.stop_recording(llm)
    # They poll, with or without a recording.
    vllms_own = [thread for thread in Path("/proc/self/task").iterdir() if int(thread.name) != os.getpid()]
    engine = DrivenEngine(llm, top_k)
    rolltape.start_recording(folder / f"top-{top_k}", llm, top_k=top_k)
    sum(map(len, paced(engine, WARM_UP_STEPS)))
    writers = list(Path(f"/proc/{engine.core.rolltape_recorder.recording.queue.writer.pid}/task").iterdir())
    before = spent()
    tokens = sum(map(len, paced(engine, STEPS)))
    rolltape.stop_recording(llm)
    hooks, threads, polling, writing = (1e6 * (end - at) / tokens for at, end in zip(before, spent(), strict=True))
    engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    return {
        "rolltape, in the engine's process": hooks + threads - polling,
        "of which on the engine's thread": hooks,
        "rolltape, with its writing process": hooks + threads - polling + writing,
    }


def dump_costs(llm, folder, top_k):
    """Collects each rollout from the steps' outputs, as any dump must, and writes it when it ends."""
    engine, rows = DrivenEngine(llm, top_k), defaultdict(lambda: {"token_ids": [], "logprobs": [], "top_logprobs": []})
    prompt, collecting, encoding, tokens = list(range(1000, 1000 + PROMPT)), 0.0, defaultdict(float), 0
    with (folder / "dump").open("wb") as file:
        for outputs in paced(engine, STEPS // 6):
            began, ended = time.thread_time(), []
            for output in outputs:
                row, (ids, logprobs) = rows[output.request_id], output.new_logprobs[:2]
                values = logprobs[0].tolist()
                row["token_ids"] += output.new_token_ids
                row["logprobs"].append(values[0])
                if top_k:
                    row["top_logprobs"].append(list(zip(ids[0, 1:].tolist(), values[1:], strict=True)))
                if output.finished:
                    ended.append(rows.pop(output.request_id) | {"prompt_token_ids": prompt})
            collecting += time.thread_time() - began
            tokens += len(outputs)
            for name, dump in DUMPS.items():
                began = time.thread_time()
                file.writelines(map(dump, ended))
                encoding[name] += time.thread_time() - began
    engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    written = tokens - sum(len(row["token_ids"]) for row in rows.values())
    alone = {name: 1e6 * seconds / written for name, seconds in encoding.items()}
    with_collecting = {name: cost + 1e6 * collecting / tokens for name, cost in alone.items()}
    return with_collecting | {f"{name}, encoding only": cost for name, cost in alone.items()}


def real_rollouts(llm, folder):
    rolltape.start_recording(folder / "real", llm)
    chat = [[{"role": "user", "content": question}] for question in QUESTIONS]
    llm.chat(chat, SamplingParams(n=8, max_tokens=512, logprobs=0, seed=0), use_tqdm=False)
    rolltape.stop_recording(llm)


def costs(llm, folder, attaching):
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    start = partial(rolltape.start_recording, folder / "warm-up", llm)
    hooked = clocks_around(start, scheduler, "add_request", "schedule", "update_from_output")
    ours = {top_k: hook_cost(llm, [attaching, hooked], folder, top_k) for top_k in (0, 5)}
    return {top_k: found | dump_costs(llm, folder, top_k) for top_k, found in ours.items()}


def kills(llm, folder):
    rolltape.stop_recording(llm)
    for number in range(40):
        # Every eighth lives long enough to move rollouts to a segment.
        kill_at_random(llm, DrivenEngine(llm), [folder / "killed" / str(number)], 3 if number % 8 else 60)


if __name__ == "__main__":
    folder, part, model = Path(sys.argv[1]), *sys.argv[2:]
    attaching = clocks_around(partial(rolltape.start_recording, folder / "warm-up"), EngineCore, "add_request")
    llm = LLM(model, dtype="float32", max_model_len=2048, max_num_seqs=BATCH, enforce_eager=True)
    parts = {"cpu": partial(costs, attaching=attaching), "throughput": real_throughput, "size": real_rollouts}
    (folder / "results.json").write_text(json.dumps((parts | {"kills": kills})[part](llm, folder)))
