"""Keeps credentials out of traces. Every setting passes through `scrub` before it is stored."""

import os
import re
from typing import Any

REDACTED = "<redacted>"

_SECRET_NAME = re.compile(
    r"(token|key|keys|key_?id|pwd|pass|auth|cookie|signature)$|secret|passw|credential|authorization|bearer", re.I
)
# Free-form settings, whose names say nothing about what their text is.
_FREE_FORM_NAME = re.compile(r"extra_config$|additional_config$|runtime_env$|env_vars$|headers$", re.I)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^?\s]{0,2048})\?\S+")
_WELL_KNOWN_TOKEN = re.compile(r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|A[KS]IA[A-Z0-9]{16})")


def scrub(value: Any) -> Any:
    """A copy of JSON-like data in which text that is, or may be, a credential is replaced."""
    # Short values, such as "true" or "token", would match innocent text.
    known = [text for name, text in os.environ.items() if len(text) >= 8 and _is_secret_variable(name)]
    return _scrub(value, known, secret=False)


def _is_secret_variable(name: str) -> bool:
    return not name.endswith("PWD") and bool(_SECRET_NAME.search(name))


def _scrub(value: Any, known: list[str], secret: bool) -> Any:
    if isinstance(value, dict):
        return {name: _scrub(item, known, secret or _hides_text(str(name))) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_scrub(item, known, secret) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if secret:
        return REDACTED
    for text in known:
        value = value.replace(text, REDACTED)
    return _WELL_KNOWN_TOKEN.sub(REDACTED, _URL_QUERY.sub(r"\1", _URL_LOGIN.sub("", value)))


def _hides_text(name: str) -> bool:
    return any(_SECRET_NAME.search(part) or _FREE_FORM_NAME.search(part) for part in name.split("."))
