"""Record vLLM rollouts, replay them on another engine, and find the first diverging token and its cause."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rolltape.traces.errors import RolltapeError as RolltapeError
    from rolltape.traces.reader import Trace as Trace

# Imported on first use: every vLLM process imports this package to reach the plugin.
_MODULES = {
    "RolltapeError": "traces.errors",
    "Trace": "traces.reader",
}
__all__ = list(_MODULES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'rolltape' has no attribute {name!r}")
        return getattr(import_module(f"rolltape.{_MODULES[name]}"), name)
