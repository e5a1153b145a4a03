"""Times a replay mode and its nearest alternative on the same engine, one workload after another."""

import json
import sys
import time
from pathlib import Path

from rolltape.replayer.backends.vllm.decoding import Decoder
from rolltape.replayer.backends.vllm.engine import start_engine
from rolltape.replayer.backends.vllm.loop import Timeline
from rolltape.replayer.backends.vllm.scoring import Scorer
from rolltape.replayer.job import Job
from rolltape.replayer.reports import Reporter
from rolltape.traces.reader import Trace

RUNS = 2


def alternative(engine, rollouts, mode):
    """Plain generation of as many tokens, with logprobs as a trainer asks; or `prompt_logprobs`."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    quiet = {"detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY, "extra_args": {"rolltape": -1}}
    for rollout in rollouts:
        prompt, values = rollout.prompt_token_ids.tolist(), rollout.sampling | quiet
        if mode == "score":
            prompt, values = prompt + rollout.token_ids.tolist(), values | {"max_tokens": 1, "prompt_logprobs": 0}
        else:
            values |= {"max_tokens": len(rollout.token_ids), "ignore_eos": True, "logprobs": 0}
        engine.front.add_request(rollout.id, {"prompt_token_ids": prompt}, SamplingParams(**values))
    while engine.front.has_unfinished_requests():
        engine.front.step()


def timed(engine, workloads, run):
    """The best of a few runs of each."""
    seconds = dict.fromkeys(workloads, float("inf"))
    for name, rollouts in list(workloads.items()) * RUNS:
        engine.front.reset_prefix_cache()
        began = time.perf_counter()
        run(rollouts)
        seconds[name] = min(seconds[name], time.perf_counter() - began)
    return seconds


if __name__ == "__main__":
    folder, mode, model = Path(sys.argv[1]), *sys.argv[2:]
    workloads = {path.name: list(Trace(path).rollouts()) for path in sorted((folder / "workloads").iterdir())}
    settings = {"dtype": "float32", "max_model_len": 1024, "enforce_eager": True}
    source = str(folder / "workloads" / min(workloads))
    job = Job("vllm", source, [], str(folder / mode), model, mode, settings=settings)
    timeline, reporter = Timeline(job), Reporter(folder / "report")
    engine = start_engine(job, timeline.versions, reporter)
    theirs = timed(engine, workloads, lambda rollouts: alternative(engine, rollouts, mode))
    loop = (Scorer if mode == "score" else Decoder)(job, timeline, engine, reporter)
    ours = timed(engine, workloads, loop.drain)
    (folder / "results.json").write_text(json.dumps({name: [theirs[name], ours[name]] for name in workloads}))
