"""Says what a replay runs with, so that it never differs in silence from what was asked or recorded."""

from itertools import groupby

from rolltape.replayer.arguments import lost_its_arguments
from rolltape.replayer.job import Job, Reporter
from rolltape.replayer.options import format_setting
from rolltape.traces.engine import Engine
from rolltape.traces.secrets import scrub

# A replay passes these by itself, as `LLM` does the last.
_SET_ANYWAY = {"model", "skip_tokenizer_init", "disable_log_stats"}


def report_plan(job: Job, versions: set[int], withheld: list[str], reporter: Reporter) -> None:
    """What the driver decided. `withheld` are the recorded arguments that only the user may pass again."""
    if not job.server:
        for sentence in [*_checkpoints(job, versions), *_arguments(job, withheld)]:
            reporter.condition(sentence)
    if not job.check_identity:
        reporter.not_reproduced("a check that the weights are the recorded ones (--other-weights)")
    for name in withheld:
        reporter.not_reproduced(f"the engine argument {name} (it may name code: pass it with --set if you trust it)")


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
        "head": engine.config.get("model_config.head_dtype"),
        "quantization": engine.config.get("model_config.quantization"),
        "runner": engine.runner,
        "attention": engine.config.get("worker.attention_backend"),
        "layer kernels": engine.config.get("worker.layers"),
        "sampler": engine.config.get("worker.sampler"),
        "float32 matmuls": engine.config.get("worker.float32_matmul"),
    }
    return {name: str(value) for name, value in found.items() if value}


def _checkpoints(job: Job, versions: set[int]) -> list[str]:
    sentences = []
    for location, group in groupby(sorted(versions), lambda version: job.weights.get(version, job.model)):
        first, *later = group
        sentences.append(f"Weight version{f's {first} to {later[-1]}' if later else f' {first}'}: {location}")
    return sentences


def _arguments(job: Job, withheld: list[str]) -> list[str]:
    """The reference takes few of vLLM's arguments, and reports for itself those that matter."""
    if job.backend != "vllm_backend":
        return []
    recorded, sentences = job.recorded.arguments, []
    if lost_its_arguments(job.recorded):
        sentences.append(
            "The recording does not say which arguments were set, so its resolved ones are used, as --pin."
        )

    changed = {name: value for name, value in job.arguments.items() if not name.isupper()}
    changed = {name: value for name, value in changed.items() if recorded.get(name) != value}
    if changed:
        listed = ", ".join(format_setting(name, value) for name, value in sorted(scrub(changed).items()))
        sentences.append(f"Arguments that the recording did not pass: {listed}.")
    if left_out := sorted(recorded.keys() - job.arguments.keys() - _SET_ANYWAY | set(withheld)):
        sentences.append(f"Recorded arguments that are left out: {', '.join(left_out)}.")
    return sentences
