"""Starts and stops recording from Python, and labels weight versions.

With an asynchronous engine, await what these functions return.
"""

import inspect
import os
from pathlib import Path
from typing import Any

from rolltape.recorder import plugin
from rolltape.recorder.options import RecordOptions, parse_size
from rolltape.traces.errors import RolltapeError
from rolltape.traces.storage.manifest import create_trace


def start_recording(
    trace: str | os.PathLike[str], engine: Any = None, *, top_k: int = 0, rate: float = 1.0, max_size: str | None = None
) -> Any:
    """Records the engines that this process creates from now on, adding to the trace if it exists.

    Pass an `engine` that has been recorded before to switch it to this trace.
    """
    options = RecordOptions(Path(trace), top_k, rate, parse_size(max_size))
    if engine is not None and not plugin.is_installed():
        raise RolltapeError("this engine started without rolltape's hooks. Call start_recording before creating it.")

    create_trace(options.trace)
    os.environ.update(options.environment())
    plugin.install()
    return None if engine is None else _control(engine, "start", options.environment())


def stop_recording(engine: Any) -> Any:
    """Finishes this engine's part of the trace, and leaves later engines unrecorded. Exiting does the same."""
    os.environ.pop("ROLLTAPE_RECORD", None)
    return _control(engine, "stop", None)


def label_weights(label: object, engine: Any = None) -> Any:
    """Names the weights that the engine's next step uses. Inside a worker extension, leave `engine` out."""
    if engine is not None:
        return _control(engine, "label", str(label))
    from rolltape.recorder.worker.rpc import hints

    hints.label = str(label)
    return None


def _control(engine: Any, action: str, value: Any) -> Any:
    from rolltape.recorder.vllm.recorder import CONTROL_METHOD

    if plugin.is_installed():
        return engine.collective_rpc(CONTROL_METHOD, args=(action, value))

    # Nothing is recording, and the same program must still run.
    return _nothing() if inspect.iscoroutinefunction(engine.collective_rpc) else None


async def _nothing() -> None:
    return None
