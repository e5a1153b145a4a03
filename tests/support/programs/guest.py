"""One program for every way to run an engine. It saves all that it and its workers can see, to compare two runs."""

import asyncio
import hashlib
import os
import sys
import time
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from common import options, received, save

# Mostly without logprobs or seeds, so that a recorder which changed the sampler or used up random numbers would show.
REQUESTS = [{"top_p": 0.8}, {"top_k": 20, "temperature": 1.3}, {}, {"temperature": 0, "allowed_token_ids": [20, 30]}]
PROMPTS = [{"prompt_token_ids": [10 + number, 20, 30] * 5} for number in range(len(REQUESTS))]


class Extension:
    def watch(self, stand_in_sampler):
        self.seen, execute = [], self.model_runner.execute_model

        def watching(scheduled, *args, **kwargs):
            self.seen += [new.sampling_params for new in scheduled.scheduled_new_reqs]
            return execute(scheduled, *args, **kwargs)

        self.model_runner.execute_model = watching
        on_cpu = self.model_runner.device.type == "cpu"
        if on_cpu and self.vllm_config.parallel_config.data_parallel_size > 1:
            _stand_in_for_nccl()
        if on_cpu and self.vllm_config.speculative_config:
            _mend_speculation()
        if stand_in_sampler:
            _stand_in_for_flashinfer(self.model_runner.sampler)

    def echo(self, word):
        return [word, self.rank]

    def train(self):
        for name, parameter in self.model_runner.get_model().named_parameters():
            if name.endswith("norm.weight"):
                parameter.data.mul_(1.5)

    def report(self, folder):
        import torch

        weights = hashlib.sha256()
        for parameter in self.model_runner.get_model().parameters():
            weights.update(parameter.data.cpu().ravel().view(torch.uint8).numpy())
        names = ("temperature", "top_p", "top_k", "seed", "max_tokens", "extra_args", "logprobs")
        report = {
            "sampling": [{name: getattr(params, name) for name in names} for params in self.seen],
            "weights": weights.hexdigest(),
            "has_rolltape": bool(find_spec("rolltape")),
        }
        replica = getattr(self.vllm_config.parallel_config, "data_parallel_index", 0)
        save(Path(folder), f"worker-{replica}-{self.rank}", report)


def _stand_in_for_flashinfer(sampler):
    """FlashInfer needs a GPU. Like it, this draws from torch's generator and leaves the logits untruncated."""
    from vllm.v1.worker.gpu.sample import sampler as module

    def sample(logits, top_k, top_p):
        return module.apply_top_k_top_p(logits.clone(), top_k, top_p).softmax(-1).multinomial(1)[:, 0]

    sampler.use_flashinfer, module.flashinfer_sample = True, sample


def _mend_speculation():
    """The CPU build expands temperatures into a copy, and so divides a draft's logits by uninitialised memory."""
    from vllm.v1.sample import rejection_sampler

    def expand(values, ends, count, replace_from=0, replace_to=0):
        drafts = ends.diff(prepend=ends.new_zeros(1))
        return values.masked_fill(values == replace_from, replace_to).repeat_interleave(drafts)

    rejection_sampler.expand_batch_to_tokens = expand


def _stand_in_for_nccl():
    """The CPU build lacks the two collectives by which data-parallel engines send tokens to each other's experts."""
    import torch
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    def from_all(communicator, value):
        values = [None] * communicator.world_size
        torch.distributed.all_gather_object(values, value, group=communicator.cpu_group)
        return values

    def all_gatherv(communicator, tensors, dim=0, sizes=None):
        return [torch.cat(parts) for parts in zip(*from_all(communicator, tensors), strict=True)]

    def reduce_scatterv(communicator, tensor, dim=0, sizes=None):
        return sum(from_all(communicator, tensor)).split(sizes)[communicator.rank_in_group]

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv


def params_of(tokens):
    from vllm import SamplingParams

    return [SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **values) for values in REQUESTS]


@contextmanager
def rolltape_hidden():
    """Workers that are spawned meanwhile are as on another machine."""
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    path, lent = sys.path[:], os.environ.pop("PYTHONPATH")
    sys.path[:] = [entry for entry in path if entry not in lent.split(os.pathsep)]
    yield
    sys.path[:], os.environ["PYTHONPATH"] = path, lent


def offline(folder, arguments):
    from vllm import LLM

    tokens, stand_in_sampler = arguments.pop("tokens", 12), arguments.pop("stand_in_sampler", False)
    if arguments.get("speculative_config") and arguments.get("enforce_eager"):
        # The CPU build cannot speculate under these, with or without rolltape.
        del REQUESTS[1]["top_k"], REQUESTS[3]["allowed_token_ids"]
    if arguments.pop("hide_rolltape", False):
        with rolltape_hidden():
            llm = LLM(**arguments)
    else:
        llm = LLM(**arguments)
    llm.collective_rpc("watch", args=(stand_in_sampler,))

    results, replies = [], []
    # A greedy request keeps a whole batch from the fused sampler, so it is in the second round only.
    for count in (3, 4):
        outputs = llm.generate(PROMPTS[:count], params_of(tokens)[:count])
        results += [received(output.prompt_token_ids, output.outputs[0]) for output in outputs]
        replies += [llm.collective_rpc("echo", args=(count,)), llm.collective_rpc("train")]
    llm.collective_rpc("report", args=(str(folder),))
    return results, replies


async def data_parallel(folder, arguments):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
    await engine.collective_rpc("watch", args=(False,))
    results, replies = [], []
    for count in (3, 4):
        # One at a time and seeded, since the batches of engines in other processes depend on timing.
        for number, (prompt, params) in enumerate(zip(PROMPTS[:count], params_of(3), strict=False)):
            params.seed = number
            outputs = engine.generate(prompt, params, f"{count}-{number}", data_parallel_rank=number % 2)
            results.append(received(prompt["prompt_token_ids"], [output async for output in outputs][-1].outputs[0]))
        replies += [await engine.collective_rpc("echo", args=(count,)), await engine.collective_rpc("train")]
    await engine.collective_rpc("report", args=(str(folder),))
    engine.shutdown()
    return results, replies


def on_ray(address, folder, arguments):
    """As verl does it: the job lists the variables that its workers get, and Ray kills them at its end."""
    import ray

    class Server:
        def run(self):
            from guest import offline

            return offline(folder, arguments)

    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    ray.init(address, runtime_env={"env_vars": variables}, log_to_driver=False)
    server = ray.remote(num_gpus=int(ray.cluster_resources().get("GPU", 0) > 0))(Server).remote()
    found = ray.get(server.run.remote())
    while os.environ.get("ROLLTAPE_RECORD") and not _has_stored(len(found[0])):
        time.sleep(0.1)
    ray.kill(server)
    return found


def _has_stored(count):
    from rolltape import Trace

    return sum(r.finish_reason != "partial" for r in Trace(os.environ["ROLLTAPE_RECORD"]).rollouts()) == count


if __name__ == "__main__":
    folder, arguments = options()
    arguments |= {"max_model_len": 256, "max_num_seqs": 4, "seed": 0, "worker_extension_cls": "guest.Extension"}
    if address := arguments.pop("ray", None):
        results, replies = on_ray(address, folder, arguments)
    elif arguments.get("data_parallel_size"):
        results, replies = asyncio.run(data_parallel(folder, arguments))
    else:
        results, replies = offline(folder, arguments)
    rank = os.environ.get("RANK", "0") if arguments.get("distributed_executor_backend") == "external_launcher" else "0"
    save(folder, f"client-{rank}", {"received": results, "replies": replies})
    if rank == "0":
        save(folder, "received", results)
