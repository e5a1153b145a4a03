from typing import Annotated

import typer

from rolltape.commands.common import Force, OutputTrace, reading, say


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="A program that starts vLLM.")],
    output: OutputTrace,
    engine: Annotated[str | None, typer.Option(metavar="SPEC", help="Run the command in this environment.")] = None,
    top_k: Annotated[int, typer.Option(help="Also keep this many likeliest tokens at each position.")] = 0,
    rate: Annotated[float, typer.Option(help="Keep this share of the prompts, with all their rollouts.")] = 1.0,
    max_size: Annotated[str | None, typer.Option(metavar="SIZE", help="Stop adding rollouts at, say, 20GB.")] = None,
    force: Force = False,
) -> None:
    """Record every vLLM engine that a command starts.

    Example: rolltape record -o baseline -- python train.py
    """
    from rolltape.recorder.launch.command import NothingRecordedError, record_command
    from rolltape.recorder.options import RecordOptions, parse_size
    from rolltape.replayer.environments import recording_variables
    from rolltape.traces.storage.output import check_output

    options = RecordOptions(output, top_k, rate, parse_size(max_size))
    check_output(output, force)
    try:
        code = record_command(command, recording_variables(engine, command[0], say), options, force)
    except NothingRecordedError as error:
        say(f"error: {error}")
        raise typer.Exit(error.command_code or 2) from None
    with reading(str(output)) as trace:
        say(f"Recorded {trace.rollout_count:,} rollouts and {trace.token_count:,} tokens into {output}.")
    raise typer.Exit(code)
