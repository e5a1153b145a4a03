"""vLLM forces asynchronous scheduling off on a CPU, so its real scheduler is driven here with made-up samples."""

import os
from collections import defaultdict
from functools import partialmethod
from pathlib import Path

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import numpy as np
import torch
from common import options, save
from kills import kill_at_random
from scheduler import DrivenEngine
from vllm import LLM, SamplingParams
from vllm.v1.request import RequestStatus

import rolltape
from rolltape.recorder.writing import queue
from rolltape.recorder.writing.writer import StepWriter

if __name__ == "__main__":
    folder, arguments = options()
    asynchronous = "vllm.v1.core.sched.async_scheduler.AsyncScheduler"
    llm = LLM(
        **arguments, scheduler_cls=asynchronous, enforce_eager=True, max_model_len=1024, max_num_batched_tokens=1024
    )
    engine, delivered = DrivenEngine(llm, mean_length=20, batch=16, in_flight=2), defaultdict(list)

    def run(steps):
        for _ in range(steps):
            engine.refill()
            for output in engine.step():
                logprobs = output.new_logprobs.logprobs[:, 0].tolist() if output.new_token_ids else []
                delivered[output.request_id] += zip(output.new_token_ids, logprobs, strict=True)

    run(30)
    # Unpaused: the step in flight still used the old weights.
    llm.collective_rpc(lambda worker: worker.model_runner.model.lm_head.weight.data.add_(1))
    run(1)
    before_update = {name: len(tokens) for name, tokens in delivered.items()}
    run(30)
    engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    run(30)
    rolltape.stop_recording(llm)
    save(folder, "received", {"delivered": delivered, "before_update": before_update})

    rolltape.start_recording(folder / "overflowing", llm)
    run(40)
    queue.MAX_UNSAVED_BYTES, bound = -1, queue.MAX_UNSAVED_BYTES
    run(6)
    queue.MAX_UNSAVED_BYTES = bound
    run(40)
    rolltape.start_recording(folder / "sampled", llm, rate=0.5)
    run(200)
    rolltape.start_recording(folder / "faulty", llm)
    run(40)
    engine.core.rolltape_recorder.recording.step = None
    run(40)
    rolltape.stop_recording(llm)
    save(folder, "finally_received", delivered)
    writer = engine.core.rolltape_recorder.recording.queue.writer
    save(folder, "writers_libraries", Path(f"/proc/{writer.pid}/maps").read_text())

    engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    rolltape.start_recording(folder / "arriving", llm)
    prompt = {"prompt_token_ids": [10, 11]}
    engine.front.add_request("never scheduled", prompt, SamplingParams())
    engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    numbers = {"temperature": np.float64(0.7), "top_p": torch.tensor(0.5), "seed": np.int64(3), "logprobs": np.int64(0)}
    for name in ("swept", "swept again"):
        params = SamplingParams(max_tokens=np.int64(2), extra_args={"mask": np.ones(2)}, **numbers)
        engine.front.add_request(name, prompt, params)
    for _ in range(4):
        engine.step()
    rolltape.start_recording(folder / "unadmitted", llm)
    engine.core.rolltape_recorder.recording.admit = None
    run(1)
    rolltape.stop_recording(llm)

    engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    # So that kills also land in a write, and while rollouts move from the journal to a segment.
    queue.FLUSH_SECONDS, StepWriter.__init__ = 0.03, partialmethod(StepWriter.__init__, batch_tokens=2000)
    # The last wave waits for a segment, however slow the machine is.
    for wave, after in enumerate(["journal*"] * 5 + ["rollouts-*"]):
        folders = [folder / "killed" / f"{wave}-{number}" for number in range(4)]
        kill_at_random(llm, engine, folders, within=0.4, logs_tokens=True, after=after)
