"""The entry point that vLLM calls in each of its processes."""

import os

_installed = False


def register() -> None:
    if os.environ.get("ROLLTAPE_RECORD"):
        install()


def install() -> None:
    """Hooks whichever engine generations this vLLM has. vLLM would only log a failure, so this says it plainly."""
    global _installed
    if _installed:
        return
    _installed = True
    from rolltape.recorder.hooks import warn

    try:
        from rolltape.recorder import arguments, v0, v1
        from rolltape.recorder.settings import Settings

        Settings.from_environment()
        arguments.install()
        v0.install()
        v1.install()
    except Exception as error:
        warn(f"this engine is NOT being recorded: {error}")


def is_installed() -> bool:
    return _installed
