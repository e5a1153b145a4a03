"""Holds the engine at hand against the recorded one. Other weights or another tokenizer would read as a divergence."""

from pathlib import Path
from typing import Any

from rolltape.recorder.worker.digests import saved_adapter_digest
from rolltape.replayer.job import Job
from rolltape.replayer.reports import Reporter
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.identity import same_parts

DUMMY_START = (
    "the engine started from dummy weights, and rollouts of weight version 0 were sampled under those. "
    "Leave them out with --where 'weight_version > 0'."
)


def check_tokenizer(job: Job, name: str, digest: str | None) -> None:
    if job.check_identity and digest and job.recorded.tokenizer_digest not in (None, digest):
        raise RolltapeError(
            f"the tokenizer of {name} is not the one that was recorded, so token ids would mean other text. "
            "Name the recorded one with --set tokenizer=PATH, or pass --other-weights to go on."
        )


def check_adapter(job: Job, version: int, lora: dict[str, Any], folder: str) -> None:
    earlier = (event for event in job.events if event.kind == "adapter" and event.weight_version <= version)
    digests = [event.details.get("digest") for event in earlier if event.details.get("id") == lora.get("id")]
    if not (job.check_identity and digests and Path(folder, "adapter_model.safetensors").is_file()):
        return
    recorded = str(digests[-1])
    if False in same_parts(saved_adapter_digest(folder, in_float16="/float16" in recorded), recorded).values():
        raise RolltapeError(
            f"{folder} does not hold the LoRA adapter that was recorded at weight version {version}. "
            "Name that version's adapter with --weights, or pass --other-weights to go on."
        )


def check_weights(
    job: Job, version: int, checkpoint: str, in_float16: bool, embedding: str | None, parts: str | None
) -> str:
    """`embedding` and `parts` are the digests of the weights at hand. Returns a sentence on what was compared."""
    if not job.check_identity:
        return "The weights were not compared with the recorded ones."

    known = {0: vars(job.recorded)} | job.updates
    recorded = known[max(updated for updated in known if updated <= max(version, 0))]
    same = {}
    # float16 rounds a checkpoint in its own way.
    if in_float16 == (job.recorded.dtype == "float16"):
        same = same_parts(parts, recorded.get("part_digests"))
        if embedding and recorded.get("weights_digest"):
            same["embedding"] = embedding == recorded["weights_digest"]

    differing = sorted(name.partition(":")[0] for name in same if not same[name])
    # Trainers that start from dummy weights mostly load real ones before the first rollout.
    if version == 0 and job.recorded.arguments.get("load_format") == "dummy" and (differing or not same):
        raise RolltapeError(f"{DUMMY_START} If it had loaded a checkpoint by then, name that with --weights 0=PATH.")
    if differing:
        raise RolltapeError(
            f"{checkpoint} does not hold the weights that were recorded as version {version}: they differ in "
            f"{', '.join(differing)}. Name that version's checkpoint with --weights, or pass --other-weights to go on."
        )

    if not same:
        return "The weights could not be compared with the recorded ones: the two have no digest in common."

    known_parts = same_parts(recorded.get("part_digests"), recorded.get("part_digests")) | same_parts(parts, parts)
    compared = {name.partition(":")[0] for name in same}
    passed_over = sorted({name.partition(":")[0] for name in known_parts} - compared)
    sentence = f"The weights match the recorded digests of {', '.join(sorted(compared))}."
    return sentence + (f" Not comparable: {', '.join(passed_over)}." if passed_over else "")


def report_engine(engine: Engine, job: Job, reporter: Reporter) -> None:
    """What the engine resolved, beside what the recording had where that differs."""
    ours, theirs = _resolved(engine), _resolved(job.recorded)
    shown = (
        f"{name} {value}" + (f" (recorded: {theirs[name]})" if theirs.get(name, value) != value else "")
        for name, value in ours.items()
    )
    reporter.condition(f"{engine.title} runs with: {'; '.join(shown)}.")


def _resolved(engine: Engine) -> dict[str, str]:
    found = {
        "device": engine.device,
        "dtype": engine.dtype,
        "head": engine.head_dtype,
        "quantization": engine.quantization,
        "runner": engine.runner,
        "attention": engine.config.get("worker.attention_backend"),
        "layer kernels": engine.config.get("worker.layers"),
        "sampler": engine.config.get("worker.sampler"),
        "float32 matmuls": engine.config.get("worker.float32_matmul"),
    }
    return {name: str(value) for name, value in found.items() if value}
