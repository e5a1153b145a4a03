"""Measures the recorder's CPU time per token, beside dumping the same outputs; then its cost on real decoding."""

import json
import os
import pickle
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
sys.path.append(os.environ["BENCHMARK_PACKAGES"])  # for orjson, which vLLM does not bring

import orjson
from scheduler import BATCH, DrivenEngine
from vllm import LLM, SamplingParams
from vllm.v1.request import RequestStatus

import rolltape
from rolltape.recorder.hooks import around

STEP_SECONDS, STEPS = 0.01, 3000
HOOKED = ("add_request", "schedule", "update_from_output")
DUMPS = {"json": lambda row: json.dumps(row).encode() + b"\n", "orjson": orjson.dumps, "pickle": pickle.dumps}


class Clock:
    """CPU time inside some methods. One goes under the recorder's hooks, one over them, one over that."""

    def __init__(self, scheduler):
        self.seconds = 0.0
        for name in HOOKED:
            around(scheduler, name, self._timed)

    def _timed(self, original, *args, **kwargs):
        began = time.thread_time()
        result = original(*args, **kwargs)
        self.seconds += time.thread_time() - began
        return result


def hook_cost(llm, clocks, folder, top_k):
    engine = DrivenEngine(llm, top_k)
    rolltape.start_recording(folder / f"top-{top_k}", llm, top_k=top_k)
    for _ in range(300):
        engine.refill()
        engine.step()
    time.sleep(2)

    def spent():
        inner, outer, outermost = (clock.seconds for clock in clocks)
        # Less what a clock itself costs.
        return (outer - inner) - (outermost - outer), time.process_time() - time.thread_time()

    before, outputs = spent(), []
    for _ in range(STEPS):
        due = time.monotonic() + STEP_SECONDS
        engine.refill()
        outputs += engine.step()
        time.sleep(max(0, due - time.monotonic()))
    rolltape.stop_recording(llm)
    hooks, threads = (after - earlier for earlier, after in zip(before, spent(), strict=True))
    engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    costs = {"rolltape": hooks + threads, "rolltape, on the engine's thread": hooks} | dump_costs(
        outputs, folder, top_k
    )
    return {name: 1e6 * seconds / len(outputs) for name, seconds in costs.items()}


def dump_costs(outputs, folder, top_k):
    """Collects each rollout from the steps' outputs, as any dump must, and writes it when it ends."""
    began, rows = time.thread_time(), defaultdict(lambda: {"token_ids": [], "logprobs": [], "top_logprobs": []})
    for output in outputs:
        row, (ids, logprobs) = rows[output.request_id], output.new_logprobs[:2]
        values = logprobs[0].tolist()
        row["token_ids"] += output.new_token_ids
        row["logprobs"].append(values[0])
        if top_k:
            row["top_logprobs"].append(list(zip(ids[0, 1:].tolist(), values[1:], strict=True)))
    collecting, costs = time.thread_time() - began, {}
    for name, dump in DUMPS.items():
        began = time.thread_time()
        with (folder / name).open("wb") as file:
            file.writelines(dump(row | {"prompt_token_ids": list(range(1000, 1512))}) for row in rows.values())
        costs[f"{name}, encoding only"] = time.thread_time() - began
        costs[name] = collecting + costs[f"{name}, encoding only"]
    return costs


def real_throughput(llm, folder):
    """Alternates between recording and not, on the same seeds. The recording is also the sample for size."""
    topics = ["tides", "vaccines", "prime numbers", "the printing press", "volcanoes", "sorting algorithms"]
    seconds = defaultdict(list)
    for number, topic in enumerate(["warming up", *topics]):
        chat = [
            [{"role": "user", "content": f"Explain {topic} in detail, for {who}."}] for who in ("a child", "experts")
        ]
        for recorded in (number % 2, 1 - number % 2):
            if recorded:
                rolltape.start_recording(folder / "real", llm)
            llm.reset_prefix_cache()
            began = time.perf_counter()
            llm.chat(chat, SamplingParams(n=8, max_tokens=96, logprobs=0, seed=number), use_tqdm=False)
            seconds[recorded].append(time.perf_counter() - began)
            rolltape.stop_recording(llm)
    ratios = [without / recorded for without, recorded in zip(seconds[0][1:], seconds[1][1:], strict=True)]
    return {"median": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}


if __name__ == "__main__":
    folder, part, model = Path(sys.argv[1]), *sys.argv[2:]
    rolltape.start_recording(folder / "warm-up")
    llm = LLM(model, dtype="float32", max_model_len=2048, max_num_seqs=BATCH, enforce_eager=True)
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    if part == "throughput":
        results = real_throughput(llm, folder)
    else:
        inner = Clock(scheduler)
        rolltape.start_recording(folder / "warm-up", llm)
        clocks = inner, Clock(scheduler), Clock(scheduler)
        results = {top_k: hook_cost(llm, clocks, folder, top_k) for top_k in (0, 5)}
    (folder / "results.json").write_text(json.dumps(results))
