"""Does to one engine what production does and a CPU does not, and saves what the recorder made of each."""

import random
import threading
import time
from itertools import accumulate
from types import SimpleNamespace
from unittest.mock import patch

import torch
from common import options, save
from vllm import LLM, SamplingParams
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.offloader import prefetch
from vllm.v1.engine import utils
from vllm.v1.sample import sampler

import rolltape
from rolltape.recorder.hooks import observe
from rolltape.recorder.vllm import effects, weights
from rolltape.recorder.worker import digests

PROMPT = {"prompt_token_ids": [10, 20, 30] * 4}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}


def generate(tokens=4, count=1, **values):
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **values)
    return llm.generate([PROMPT] * count, params, use_tqdm=False)


def into(name):
    rolltape.start_recording(folder / name, llm)


def float32_logits(processor, hidden, head, *_, **__):
    """As prime-rl patches it."""
    return (hidden.float() @ head.weight.float().T)[..., : processor.org_vocab_size]


def peak_bytes():
    """Of a full batch in which every request has drafts."""
    with torch.profiler.profile(profile_memory=True) as profile:
        generate(12, count=16, temperature=0, allowed_token_ids=[20])
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def reserving():
    """The engine's own executor, told that it has a GPU with so many bytes free."""
    results = {}
    for free in (2**30, 2**20):
        with (
            patch.object(config.device_config, "device_type", "cuda"),
            patch.object(config.cache_config, "kv_cache_memory_bytes", None),
            patch.object(worker.worker, "determine_available_memory", lambda free=free: free),
        ):
            (left,) = core.model_executor.determine_available_memory()
            results[free] = {"left": left, "effects": effects.effects_on(core.model_executor, config)}
    del core.model_executor.rolltape_reserved
    return results


def fingerprints_under_jitter():
    probes, pauses = [], random.Random(0)
    with (
        patch.object(weights, "_ROUTINE_SHARE", 1e-9),
        patch.object(weights, "_LONGEST_WAIT", 1e9),
        patch.object(worker, "rolltape_probe", worker.rolltape_probe),
        patch.object(llm.llm_engine, "step", llm.llm_engine.step),
    ):
        observe(worker, "rolltape_probe", before=probes.append)
        observe(llm.llm_engine, "step", before=lambda: time.sleep(pauses.choice([0, 0, 0.02])))
        generate(60)
    return len(probes)


def write_from_another_thread():
    """In the middle of a run, where the recorder does not look."""
    steps = iter(range(100))

    def write():
        if next(steps) == 5:
            (thread := threading.Thread(target=model.model.norm.weight.data.mul_, args=(2,))).start()
            thread.join()

    with patch.object(llm.llm_engine, "step", llm.llm_engine.step):
        observe(llm.llm_engine, "step", before=write)
        generate(40)


def offload_a_layer():
    """vLLM's own holder of an offloaded parameter. Its prefetching needs CUDA, so this swaps the buffer's contents."""
    norm = model.model.layers[1].post_attention_layernorm
    holder = prefetch._CpuParamOffloader(norm, "weight")
    holder.assign_static_buffer(buffer := norm.weight.data.clone())
    layers = SimpleNamespace(module_offloaders=[SimpleNamespace(_param_offloaders={"weight": holder})])
    with patch("vllm.model_executor.offloader.get_offloader", lambda: layers):
        generate()
        buffer.mul_(3)
        generate()
        holder._cpu_storage.mul_(3)
        generate()


def digests_of_experts(seed):
    """Of random experts: whole; as three workers hold them in a kernel's order; and after two kinds of change."""
    torch.manual_seed(seed)
    count = 3 * int(torch.randint(1, 5, ()))
    experts, owners = torch.randn(count, 8, 16), torch.randperm(count).chunk(3)

    def sums(values, held=None):
        layer = torch.nn.Module()
        layer.w2_weight = torch.nn.Parameter(values)
        if held is not None:
            layer.expert_map = torch.full((count,), -1).scatter(0, held, torch.arange(len(held)))
        return digests.shard_sums(torch.nn.ModuleDict({"layers": torch.nn.ModuleList([layer])}))

    shuffled = experts.bfloat16().flatten(1)[:, torch.randperm(128)].view(count, 16, 8)
    trained = experts.clone()
    trained[-1, 3, 5] *= 1.02
    layouts = [
        [sums(experts)],
        [sums(shuffled[held], held) for held in owners],
        [sums(trained)],
        [sums(experts.flip(0))],
    ]
    return list(map(digests.of_shards, layouts))


if __name__ == "__main__":
    folder, arguments = options()
    LogitsProcessor._get_logits = float32_logits
    llm = LLM(**arguments, enforce_eager=True, max_model_len=128, max_num_seqs=16, speculative_config=NGRAM)
    core = llm.llm_engine.engine_core.engine_core
    config, worker = core.vllm_config, core.model_executor.driver_worker
    model = worker.get_model()
    # As NVFP4 experts have one: a million elements over the storage of one.
    model.register_parameter("expanded", torch.nn.Parameter(torch.ones(1).expand(1024, 1024), requires_grad=False))
    generate()
    found = {"copied_to_ray": sorted(utils.get_env_vars_to_copy()), "reserving": reserving()}
    found["experts"] = list(map(digests_of_experts, range(20)))
    found["fingerprints"] = fingerprints_under_jitter()
    generate(1, extra_args={"kv_transfer_params": {"do_remote_decode": True}})

    into("threaded")
    write_from_another_thread()
    llm.collective_rpc(lambda worker: model.model.norm.weight.data.mul_(2))
    generate()
    into("offloaded")
    offload_a_layer()

    into("measured")
    # On a GPU this is compiled, and makes no copy.
    sampler.batched_count_greater_than = lambda scores, values: torch.ones(len(scores), dtype=torch.int64)
    found["peak_recorded"] = peak_bytes()
    rolltape.stop_recording(llm)
    found |= {"peak_plain": peak_bytes(), "reserved": effects.logprob_bytes(config)}
    save(folder, "received", found)
