"""Wraps vLLM's methods in such a way that a fault of ours never reaches the engine."""

import functools
from collections.abc import Callable
from typing import Any

from rolltape.recorder.status import REPORT, warn


def _report(error: Exception) -> None:
    warn(f"a hook failed, and the trace may lack details: {error!r}. {REPORT}")


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a method with `wrapper(original, *args, **kwargs)`. vLLM inspects signatures, so they are kept."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def observe(
    owner: Any,
    name: str,
    before: Callable[..., object] | None = None,
    after: Callable[..., object] | None = None,
    on_error: Callable[[Exception], None] = _report,
) -> None:
    """Calls `before(*args, **kwargs)` and `after(result, *args, **kwargs)` around a method, and contains errors."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        if before:
            try:
                before(*args, **kwargs)
            except Exception as error:
                on_error(error)

        result = original(*args, **kwargs)

        if after:
            try:
                after(result, *args, **kwargs)
            except Exception as error:
                on_error(error)
        return result

    setattr(owner, name, observed)
