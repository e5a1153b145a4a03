"""Two data-parallel engines that start from dummy weights, sleep, and are updated by vLLM's own weight transfer."""

import asyncio
from dataclasses import dataclass

import torch
from common import checkpoint, options, save
from pipeline import generate
from vllm import AsyncEngineArgs
from vllm.config import WeightTransferConfig
from vllm.distributed.weight_transfer import WeightTransferEngineFactory, base
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.v1.engine.async_llm import AsyncLLM


@dataclass
class Bucket(base.WeightTransferUpdateInfo):
    path: str
    half: int


class FromFiles(NCCLWeightTransferEngine):
    """NCCL needs GPUs, so a file stands in for the wire. The layerwise reload around it is vLLM's."""

    update_info_cls = Bucket

    def receive_weights(self, bucket):
        self.model.load_weights(list(checkpoint(bucket.path).items())[bucket.half :: 2])


WeightTransferEngineFactory.register_engine("files", FromFiles)
torch.accelerator.synchronize = lambda: None  # it raises where there is none


async def transfer(engine, path, label):
    await engine.start_weight_update()
    for half in range(2):
        await engine.update_weights(base.WeightTransferUpdateRequest(update_info={"path": path, "half": half}))
    await engine.finish_weight_update(label)


async def on_each_engine(engine, name, **values):
    requests = (generate(engine, f"{name}{n}", [5 + n] * 9, rank=n, seed=n, **values) for n in range(2))
    return await asyncio.gather(*requests)


async def main(folder, arguments):
    updated = arguments.pop("updated")
    engine = AsyncLLM.from_engine_args(
        AsyncEngineArgs(
            **arguments,
            enforce_eager=True,
            max_model_len=1024,
            load_format="dummy",
            data_parallel_size=2,
            weight_transfer_config=WeightTransferConfig(backend="files"),
        )
    )
    await transfer(engine, arguments["model"], "first")
    results = await on_each_engine(engine, "before", max_tokens=8)
    await engine.sleep(level=1)
    await engine.wake_up()
    await transfer(engine, updated, "second")
    results += await on_each_engine(engine, "after", max_tokens=200, stop=["e"])
    save(folder, "received", results)
    engine.shutdown()


if __name__ == "__main__":
    asyncio.run(main(*options()))
