"""Where rolltape keeps what it can make again: engine environments, comparisons and the like."""

import os
from pathlib import Path


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rolltape"
    return Path(os.environ.get("ROLLTAPE_CACHE") or default).expanduser().absolute()
