"""Changes an in-process engine's weights under rollouts in flight, in each way that trainers do."""

import os

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import numpy as np
from common import checkpoint, keep_weights_loadable, options, received, save
from vllm import LLM, SamplingParams

import rolltape

# Longer than a CPU cache block, so that a later request can reuse its KV.
SHARED = "The lighthouse keeper wrote in his log every night, and tonight he wrote about the storm. " * 8


class Extension:
    def receive_weight_update(self, name, version):
        for tensor in checkpoint(name).items():
            self.model_runner.model.load_weights([tensor])


if __name__ == "__main__":
    folder, arguments = options()
    keep_weights_loadable()
    updated = arguments.pop("updated")
    defaults = {"dtype": "float32", "max_model_len": 512, "enforce_eager": True}
    llm = LLM(**defaults | arguments, worker_extension_cls="updates.Extension")
    engine, latest, lengths = llm.llm_engine, {}, [0]
    worker = llm.collective_rpc(lambda worker: worker)[0]
    model = worker.model_runner.model
    original = {name: parameter.data.clone() for name, parameter in model.named_parameters()}

    def add(name, prompt, tokens):
        params = SamplingParams(temperature=0.8, seed=1, max_tokens=tokens, ignore_eos=True, logprobs=0)
        engine.add_request(name, prompt, params)

    def step(count):
        for _ in range(count):
            latest.update({o.request_id: received(o.prompt_token_ids, o.outputs[0]) for o in engine.step()})

    def note_update():
        lengths.append(len(latest["spanning"]["token_ids"]))

    add("spanning", "Once upon a time", 16)
    add("early", SHARED, 2)
    step(4)
    if hasattr(engine, "engine_core"):
        llm.collective_rpc("receive_weight_update", args=(updated,), kwargs={"version": 40})
    else:
        engine.model_executor.driver_worker.execute_method("receive_weight_update", updated, version=np.int64(40))
    note_update()
    add("cached", SHARED, 3)
    step(4)
    llm.collective_rpc(lambda worker: None)  # harmless
    step(1)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(original[name])
    note_update()
    llm.reset_prefix_cache()  # refused: blocks are held
    step(3)
    model.load_weights(checkpoint(updated).items())
    note_update()
    rolltape.label_weights("final", llm)
    while engine.has_unfinished_requests():
        step(1)
    llm.reset_prefix_cache()

    add("after the reset", SHARED, 2)
    add("aborted", "Count to ten:", 50)
    step(3)
    engine.abort_request(["aborted"])
    step(1)
    rolltape.stop_recording(llm)
    llm.generate("Not recorded", SamplingParams(max_tokens=2, seed=0))
    rolltape.start_recording(folder / "second", llm)
    llm.generate("Recorded elsewhere", SamplingParams(max_tokens=2, seed=0))
    latest["spanning"]["lengths_at_updates"] = lengths
    save(folder, "received", [reply for name, reply in latest.items() if name != "aborted"])
