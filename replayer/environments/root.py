import os
from pathlib import Path


def cache_root() -> Path:
    user = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("ROLLTAPE_CACHE") or user / "rolltape").absolute()
