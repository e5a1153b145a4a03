"""An AsyncLLM that is updated under rollouts in flight, as PipelineRL does it."""

import asyncio
import json
import time

from common import checkpoint, keep_weights_loadable, options, received, save
from vllm import AsyncEngineArgs, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

keep_weights_loadable()  # workers import this module for the extension


class Extension:
    def crawl_until_updated(self):
        """So that the rollouts are still in flight when the pause arrives."""
        execute = self.model_runner.execute_model

        def crawling(*args, **kwargs):
            time.sleep(0 if self.is_updated else 0.5)
            return execute(*args, **kwargs)

        self.is_updated = False
        self.model_runner.execute_model = crawling

    def receive_weight_update(self, request):
        self.is_updated = True
        for tensor in checkpoint(json.loads(request)["path"]).items():
            self.model_runner.model.load_weights([tensor])


async def generate(engine, name, prompt, started=None, rank=None, **values):
    params = SamplingParams(**{"logprobs": 0, "ignore_eos": True} | values)
    async for output in engine.generate({"prompt_token_ids": prompt}, params, name, data_parallel_rank=rank):
        if started and len(output.outputs[0].token_ids) >= 3:
            started.set()
    return received(prompt, output.outputs[0])


async def main(folder, arguments):
    updated = arguments.pop("updated")
    engine = AsyncLLM.from_engine_args(
        AsyncEngineArgs(**arguments, enforce_eager=True, max_model_len=1024, worker_extension_cls="pipeline.Extension")
    )
    await engine.collective_rpc("crawl_until_updated")
    started = asyncio.Event()
    running = [asyncio.create_task(generate(engine, f"r{n}", [5 + n] * 9, started, max_tokens=200)) for n in range(2)]
    await started.wait()
    await engine.pause_generation(mode="keep", clear_cache=False)
    request = json.dumps({"path": updated, "version": 17})
    await engine.engine_core.collective_rpc_async("receive_weight_update", args=(request,))
    await engine.resume_generation()
    results = await asyncio.gather(*running)
    # The engine core runs ahead of the front end, which alone sees the stop string.
    results.append(await generate(engine, "stopped", [7] * 9, max_tokens=200, stop=["e"], seed=0))
    save(folder, "received", results)
    engine.shutdown()


if __name__ == "__main__":
    asyncio.run(main(*options()))
