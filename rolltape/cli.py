"""The `rolltape` command: gathers the verbs, and turns errors into a message and exit code 2."""

import sys
import traceback
from importlib import import_module

import typer

from rolltape.commands.common import say
from rolltape.traces.errors import RolltapeError

# In the order that --help lists them. Each is a module of rolltape.commands with a function `run`.
VERBS = "demo record replay diff diagnose bisect view sql report info import_ export engines"

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for verb in VERBS.split():
    app.command(verb.rstrip("_"))(import_module(f"rolltape.commands.{verb}").run)


@app.callback()
def rolltape() -> None:
    """Record a vLLM engine, replay it on another, and find the first diverging token and its cause."""


def main() -> None:
    try:
        app(prog_name="rolltape")
    except RolltapeError as error:
        say(f"error: {error}")
        sys.exit(2)
    except OSError as error:
        say(f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error}")
        sys.exit(2)
    except Exception:
        # Python's own exit code, 1, would read as "diverged".
        traceback.print_exc()
        say("error: this is a bug in rolltape; please report it with the lines above.")
        sys.exit(2)
