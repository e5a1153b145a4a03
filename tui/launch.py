"""Opens the browser."""

import gc
import os
import sys
from functools import partial
from typing import Any

from rolltape.traces.errors import RolltapeError
from rolltape.traces.reader import Trace

# One repaint makes thousands, which Python's default would collect several times over.
_OBJECTS_PER_COLLECTION = 20_000


def has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def browse(
    baseline: Trace, candidate: Trace | None = None, tokenizer: str | None = None, theme: str = "dark", **comparing: Any
) -> None:
    """Returns when the user quits. A `tokenizer` is downloaded if need be; otherwise only local ones are used."""
    if not has_terminal():
        raise RolltapeError(
            "the browser needs a terminal. Run it in one (over SSH: ssh -t), or use rolltape diff, sql or report."
        )

    # A key waits for the next frame, and only what changed is drawn, so frames can be short.
    os.environ.setdefault("TEXTUAL_FPS", "240")

    # Collecting garbage among the modules' objects would slow the start, and later stall a key now and then.
    gc.disable()
    from rolltape.tui.app import Browser
    from rolltape.tui.model.session import Session
    from rolltape.tui.model.vocabulary import named_vocabulary

    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    gc.enable()

    vocabulary = named_vocabulary(tokenizer) if tokenizer else None
    browser = Browser(partial(Session.open, baseline, candidate, vocabulary, **comparing), theme)
    if error := browser.run():
        raise error
    if browser.return_code:
        raise RolltapeError("this is a bug in rolltape; please report it with the lines above.")
