"""Makes typer 0.15 to 0.17 work with the click releases that came after them.

Environments of older vLLM releases hold those, and installing rolltape must move nothing there. They allow any click,
so no requirement of ours can keep the two in step.
"""

from functools import partial
from importlib import import_module
from typing import Any

import typer


def mend(group: Any) -> None:
    """Takes the click command that typer made."""
    if tuple(map(int, typer.__version__.split(".")[:2])) >= (0, 18):
        return
    # Since click 8.3, a default of None is a value, and so satisfies a required parameter.
    no_default = getattr(import_module("click.core"), "UNSET", None)
    for command in (group, *group.commands.values()):
        for parameter in command.params:
            if parameter.required:
                parameter.default = no_default
            # Since click 8.2 this takes a context, which typer 0.15 neither passes nor accepts.
            parameter.make_metavar = partial(_metavar, parameter)


def _metavar(parameter: Any, ctx: object = None) -> str:
    if choices := getattr(parameter.type, "choices", None):
        return f"[{'|'.join(choices)}]"
    name = parameter.name if parameter.param_type_name == "argument" else parameter.type.name
    return str(parameter.metavar or name.upper())
