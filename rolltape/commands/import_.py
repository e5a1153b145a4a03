import os
import shlex
from typing import Annotated

import typer

from rolltape.commands.common import Force, OutputTrace, progress_bar, say, warn

Files = Annotated[list[str], typer.Argument(metavar="FILE...", help="Dumps: files, folders or globs.")]
Model = Annotated[str | None, typer.Option(metavar="NAME", help="The model's hub name or path.")]
Temperature = Annotated[float | None, typer.Option(metavar="T", help="For rollouts that give none.")]
Sampling = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Another sampling parameter for rollouts that lack it: top_p=0.9."),
]
Dtype = Annotated[str | None, typer.Option(metavar="NAME", help="The engine's dtype, which sets the noise floor.")]
TrainerDtype = Annotated[str | None, typer.Option(metavar="NAME", help="The trainer's dtype.")]
Mode = Annotated[str | None, typer.Option(metavar="MODE", help="The engine's: raw_logprobs or processed_logprobs.")]
CutOff = Annotated[bool, typer.Option("--salvage", help="Leave out a last line that was cut off.")]


def run(
    files: Files,
    output: OutputTrace,
    model: Model = None,
    temperature: Temperature = None,
    sampling: Sampling = None,
    dtype: Dtype = None,
    trainer_dtype: TrainerDtype = None,
    logprobs_mode: Mode = None,
    salvage: CutOff = False,
    force: Force = False,
) -> None:
    """Turn dumps into a trace.

    Reads PipelineRL, NeMo-RL, NeMo Gym, prime-rl and slime dumps, logs of vLLM's and SGLang's HTTP APIs,
    `vllm run-batch` files, and rolltape's JSONL and Parquet. A trainer's logprobs go to TRACE/trainer.

    Example: rolltape import logs/train_data_step*.jsonl -o run --model Qwen/Qwen3-8B --temperature 1
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a spinning thread for each core
    from rolltape.replayer.options import parse_settings
    from rolltape.traces.importers.dumps import import_dumps
    from rolltape.traces.storage.layout import TRAINER

    supplied = parse_settings(sampling or []) | ({} if temperature is None else {"temperature": temperature})
    remarks: list[str] = []
    with progress_bar("importing", "bytes") as progress:
        trace = import_dumps(
            files,
            output,
            model=model,
            sampling=supplied,
            dtype=dtype,
            logprobs_mode=logprobs_mode,
            trainer_dtype=trainer_dtype,
            salvage=salvage,
            force=force,
            say=remarks.append,
            progress=progress,
        )

    warn([*remarks, *trace.warnings()])
    say(f"Imported {trace.rollout_count:,} rollouts, {trace.token_count:,} tokens, into {output}.")
    if (output / TRAINER).exists():
        say(f"The trainer's logprobs are there too: rolltape diff {shlex.join([str(output), str(output / TRAINER)])}")
