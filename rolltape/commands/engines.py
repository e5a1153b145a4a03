from dataclasses import asdict
from typing import Annotated

import typer

from rolltape.commands.common import Json, say, show, show_json


def run(
    build: Annotated[list[str] | None, typer.Option(metavar="SPEC", help="Build this environment now.")] = None,
    remove: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Delete this environment.")] = None,
    json: Json = False,
) -> None:
    """List, build and remove cached engine environments.

    Example: rolltape engines --remove vllm==0.8.5
    """
    from rolltape.replayer.environments import cache, prepare

    for name in remove or []:
        say(f"Removed {cache.remove(name)}. `uv cache clean` frees the downloads that uv keeps as well.")
    for spec in build or []:
        prepare(spec, say)
    entries = cache.entries()
    if json:
        show_json([asdict(entry) for entry in entries])
        return
    if not entries:
        say("No environment has been built. `--engine vllm==VERSION` builds one on first use.")
    width = max((len(entry.name) for entry in entries), default=0)
    for entry in entries:
        show(f"{entry.name:<{width}}  {entry.bytes / 1e9:4.1f} GB  {entry.path}{'' if entry.built else '  unfinished'}")
