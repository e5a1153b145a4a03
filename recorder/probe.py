"""Runs in a worker, which alone knows the weights, the device and the attention back end.

Nothing here may raise: one failed worker leaves the others' replies unread in vLLM's queues.
"""

import zlib
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from rolltape.recorder.digests import embedding_digest, part_digests
from rolltape.recorder.hooks import observe

# Per tensor. A bf16 RL step changes about one weight in a hundred, so a handful would miss it.
_SAMPLED_WEIGHTS = 512
# One for each worker, of all its tensors. They are comparable only within one engine.
Fingerprints = tuple[int, ...]


@dataclass
class Signals:
    """What this process was told about its weights since it began."""

    loads: int = 0
    label: str | None = None


signals = Signals()


@dataclass(frozen=True)
class Facts:
    fingerprints: Fingerprints = ()
    loads: int = 0
    label: str | None = None
    weights_digest: str | None = None
    part_digests: str | None = None
    runner: str | None = None
    device: str | None = None
    attention_backend: str | None = None
    head_dtype: str | None = None
    failure: str | None = None


def probe(worker: Any, known: Fingerprints = ()) -> Facts:
    """Leaves out the costlier facts if the weights are still the known ones."""
    try:
        runner = model_runner(worker)
        model = loaded_model(worker)
        _count_loads(model)
        fingerprint = _fingerprint(model, runner.vllm_config)
        label, signals.label = signals.label, None
        if fingerprint in known:
            return Facts((fingerprint,), model.rolltape_loads, label)
        return Facts(
            (fingerprint,),
            model.rolltape_loads,
            label,
            weights_digest=_embedding_digest(model),
            part_digests=_part_digests(model),
            runner=runner_generation(runner),
            device=_device_name(runner.device),
            attention_backend=_attention_backend(model),
            head_dtype=getattr(model, "rolltape_head_dtype", None),
        )
    except Exception as error:
        return Facts(failure=repr(error))


def of_all_workers(replies: list[Facts]) -> Facts:
    """The first worker describes the engine, but an update may reach only a later pipeline stage or expert."""
    return replace(replies[0], fingerprints=tuple(value for facts in replies for value in facts.fingerprints))


def model_runner(worker: Any) -> Any:
    # V0 wraps the worker for speculative decoding.
    return getattr(worker, "scorer_worker", worker).model_runner


def loaded_model(worker: Any) -> Any:
    return model_runner(worker).get_model()


def runner_generation(runner: Any) -> str:
    if hasattr(runner, "req_states"):
        return "MR2"
    return "MR1" if hasattr(runner, "input_batch") else "V0"


def _count_loads(model: Any) -> None:
    """A load counts as an update even where it changes none of the sampled weights."""
    if hasattr(model, "rolltape_loads"):
        return
    model.rolltape_loads = 0

    def count(*_: Any, **__: Any) -> None:
        model.rolltape_loads += 1
        signals.loads += 1

    observe(model, "load_weights", before=count)


def _fingerprint(model: Any, config: Any) -> int:
    import torch

    # Expert load balancing moves experts about without any update.
    balanced = getattr(config.parallel_config, "enable_eplb", False)
    samples = defaultdict(list)
    for name, parameter in model.named_parameters():
        size = parameter.numel()
        # Scalars include KV-cache scales, which calibrate themselves.
        if size > 1 and not (balanced and "experts" in name):
            count = min(size, _SAMPLED_WEIGHTS)
            # By storage order, so that transposed weights are not copied.
            sample = parameter.data.as_strided((count,), (1,), parameter.storage_offset() + (size - count) // 2)
            samples[sample.device].append(sample.view(torch.uint8))
    checksum = 0
    for on_device in samples.values():
        checksum = zlib.crc32(torch.cat(on_device).cpu().numpy(), checksum)
    return checksum


def _embedding_digest(model: Any) -> str | None:
    for module in model.modules():
        if type(module).__name__ == "VocabParallelEmbedding" and hasattr(module, "weight"):
            return embedding_digest(module)
    return None


def _part_digests(model: Any) -> str | None:
    try:
        return part_digests(model)
    except (AttributeError, RuntimeError, TypeError):
        # A layer of an unknown make must not end the tracking of updates.
        return None


def _device_name(device: Any) -> str:
    import torch

    return str(torch.cuda.get_device_name(device) if device.type == "cuda" else device.type)


def _attention_backend(model: Any) -> str | None:
    implementations = {type(module.impl).__name__ for module in model.modules() if hasattr(module, "impl")}
    return ", ".join(sorted(implementations)) or None
