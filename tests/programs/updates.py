"""Changes an in-process engine's weights under rollouts in flight, in each way that trainers do."""

import os

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

from common import MODEL, OTHER_WEIGHTS, checkpoint, keep_weights_loadable, options, received, save
from vllm import LLM, SamplingParams

import rolltape

# Longer than a CPU cache block, so that a later request can reuse its KV.
SHARED = "The lighthouse keeper wrote in his log every night, and tonight he wrote about the storm. " * 8


class Extension:
    def receive_weight_update(self, name, version):
        for tensor in checkpoint(name).items():
            self.model_runner.model.load_weights([tensor])


def step(engine, results, count):
    for _ in range(count):
        results += [received(o.prompt_token_ids, o.outputs[0]) for o in engine.step() if o.finished]


if __name__ == "__main__":
    folder, arguments = options()
    keep_weights_loadable()
    defaults = {"model": MODEL, "dtype": "float32", "max_model_len": 512, "enforce_eager": True}
    llm = LLM(**defaults | arguments, worker_extension_cls="updates.Extension", enable_prefix_caching=True)
    engine, results = llm.llm_engine, []
    worker = llm.collective_rpc(lambda worker: worker)[0]
    model = worker.model_runner.model
    original = {name: parameter.data.clone() for name, parameter in model.named_parameters()}

    def add(name, prompt, tokens):
        params = SamplingParams(temperature=0.8, seed=1, max_tokens=tokens, ignore_eos=True, logprobs=0)
        engine.add_request(name, prompt, params)

    add("spanning", "Once upon a time", 16)
    add("early", SHARED, 2)
    step(engine, results, 4)
    if hasattr(engine, "engine_core"):
        llm.collective_rpc("receive_weight_update", args=(OTHER_WEIGHTS,), kwargs={"version": 40})
    else:
        engine.model_executor.driver_worker.execute_method("receive_weight_update", OTHER_WEIGHTS, version=40)
    add("cached", SHARED, 3)
    step(engine, results, 4)
    llm.collective_rpc(lambda worker: None)  # harmless
    step(engine, results, 1)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(original[name])
    llm.reset_prefix_cache()  # refused: blocks are held
    step(engine, results, 3)
    model.load_weights(checkpoint(OTHER_WEIGHTS).items())
    rolltape.label_weights("final", llm)
    while engine.has_unfinished_requests():
        step(engine, results, 1)
    llm.reset_prefix_cache()

    add("aborted", "Count to ten:", 50)
    step(engine, results, 3)
    engine.abort_request("aborted" if not hasattr(engine, "engine_core") else ["aborted"])
    step(engine, results, 1)
    rolltape.stop_recording(llm)
    llm.generate("Not recorded", SamplingParams(max_tokens=2, seed=0))
    rolltape.start_recording(folder / "second", llm)
    llm.generate("Recorded elsewhere", SamplingParams(max_tokens=2, seed=0))
    save(folder, "received", results)
