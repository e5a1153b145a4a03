"""The `rolltape` command: gathers the verbs, and turns errors into a message and exit code 2."""

import io
import os
import select
import signal
import sys
import traceback
from importlib import import_module

import typer

from rolltape.commands.common import complain
from rolltape.commands.old_typer import mend
from rolltape.traces.errors import RolltapeError
from rolltape.traces.text import printable

# In the order that --help lists them. Each is a module of rolltape.commands with a function `run`.
VERBS = "demo record replay diff diagnose bisect view sql report info import_ export engines"
_ERROR = 2
# What a shell reports for any program whose reader has gone, as in `| head`.
_CLOSED_PIPE = 128 + signal.SIGPIPE

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for verb in VERBS.split():
    app.command(verb.rstrip("_"))(import_module(f"rolltape.commands.{verb}").run)


@app.callback()
def rolltape() -> None:
    """Record a vLLM engine, replay it on another, and find the first diverging token and its cause."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

    try:
        code = _run()
    except OSError as error:  # not even the message could be written
        code = _CLOSED_PIPE if isinstance(error, BrokenPipeError) else _ERROR

    # What a stream could not take would fail again as Python exits, and change the code.
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)


def _run() -> int | str | None:
    """The exit code. Python, typer and rich all use 1 for their own failures, which would read as "diverged"."""
    try:
        code = _dispatch()
        if sys.stdout:
            sys.stdout.flush()
        return code
    except RolltapeError as error:
        complain("error", error)
    except OSError as error:
        if isinstance(error, BrokenPipeError) and _has_no_reader():
            return _CLOSED_PIPE
        complain("error", f"{printable(str(error.filename))}: {error.strerror}." if error.filename else error)
    except Exception:
        traceback.print_exc()
        complain("error", "this is a bug in rolltape; please report it with the lines above.")
    return _ERROR


def _dispatch() -> int | str | None:
    command = typer.main.get_command(app)
    mend(command)

    streams = sys.stdout, sys.stderr
    try:
        command(prog_name="rolltape")
    except SystemExit as ending:
        if isinstance(cause := ending.__context__, BrokenPipeError):
            sys.stdout, sys.stderr = streams  # typer wraps them to hide the error
            raise cause from None
        return _ERROR if isinstance(cause, typer.Abort) else ending.code
    return 0


def _has_no_reader() -> bool:
    """Any other pipe that breaks, such as one to an engine, is an error to report."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, 0)
    return bool(outputs.poll(0))
