"""Lends pip's package index to uv, which reads none of pip's settings."""

import configparser
import os
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

# pip's option, and the variable under which uv takes it. Extra indexes are left out: pip takes the newest release from
# any of them, but uv would prefer them to the main one, and could install another torch.
_LENT = {"index-url": "UV_DEFAULT_INDEX", "cert": "SSL_CERT_FILE", "trusted-host": "UV_INSECURE_HOST"}


def mirror_variables() -> dict[str, str]:
    """Empty unless pip has been given an index and uv has not."""
    options = _pip_options()
    if not options.get("index-url") or _uv_has_index():
        return {}
    return {variable: " ".join(options[name].split()) for name, variable in _LENT.items() if options.get(name)}


def _pip_options() -> dict[str, str]:
    parser = configparser.RawConfigParser()
    try:
        parser.read(_pip_files())
    except (configparser.Error, UnicodeError):
        # pip itself refuses to run with such a file, so it describes no working index.
        parser.clear()
    sections = [parser[name] for name in ("global", "install") if parser.has_section(name)]
    options = {name.replace("_", "-"): value for section in sections for name, value in section.items()}
    return options | {
        name: value for name in _LENT if (value := os.environ.get(f"PIP_{name.upper().replace('-', '_')}"))
    }


def _pip_files() -> list[Path]:
    """As pip reads them: later ones win."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    system = [*(folder / "pip" / "pip.conf" for folder in _system_folders()), Path("/etc/pip.conf")]
    site = Path(sys.prefix, "pip.conf")
    if Path(named).is_file():
        return [*system, site, Path(named)]
    return [*system, Path.home() / ".pip" / "pip.conf", _user_folder() / "pip" / "pip.conf", site]


def _uv_has_index() -> bool:
    if os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"):
        return True
    files = [folder / "uv" / "uv.toml" for folder in (_user_folder(), *_system_folders(), Path("/etc"))]
    if named := os.environ.get("UV_CONFIG_FILE"):
        files = [Path(named)]
    return any(map(_names_an_index, files))


def _names_an_index(file: Path) -> bool:
    settings: dict[str, Any] = {}
    # uv reports a file that it cannot read.
    with suppress(OSError, ValueError):
        settings = tomllib.loads(file.read_text())
    settings |= settings.get("pip", {})
    return "index-url" in settings or any(index.get("default") for index in settings.get("index", []))


def _user_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _system_folders() -> list[Path]:
    return [Path(folder) for folder in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)]
