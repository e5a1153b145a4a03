"""Keeps credentials out of traces. Engines, events and the manifest pass through `scrub` as they are stored."""

import hashlib
import json
import os
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

REDACTED = "<redacted>"
_SHORT_TEXT = 512

_SECRET_NAME = re.compile(
    r"(token|key|keys|key_?id|pwd|pass|auth|cookie|signature)$|secret|passw|credential|authorization|bearer", re.I
)
# Under these names even a number is a secret, and so is what follows a colon in a sentence.
_PASSWORD_NAME = re.compile(r"(password|passwd|passphrase|secret|authorization|api[-_]?key|hf_token)$", re.I)
# Free-form settings, whose names say nothing about what their text is.
_FREE_FORM_NAME = re.compile(r"extra_config$|additional_config$|runtime_env$|env_vars$|headers$", re.I)

# Every repetition is bounded, or cannot begin again inside its own match, so that long text takes linear time.
# A password may hold any character. Without a colon, an @ after a slash is part of the path: hf://org/model@main.
_URL_LOGIN = re.compile(r"(?<=://)(?:[^/\s:]{0,256}:\S{0,1024}@|[^/\s]{0,2048}@)")
_BARE_LOGIN = re.compile(
    r"(?<![\w.%+-])[\w.%+-]{1,256}:(?!//)\S{1,256}@"
    r"(?=[\w.-]{1,256}(?:\.[a-z]{2}|:\d{2,5}\b|/)|\d{1,3}(?:\.\d{1,3}){3}|localhost)"
)
_URL_QUERY = re.compile(r"(://[^?#\s]{0,2048})(?:\?\S+|#[^\s=]{0,256}=\S*)")
_NAMED = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]{1,128})(?P<sign>\\?["']? ?[=:] ?| (?=[^\s-]))""")
_VALUE = re.compile(r"""(\\?["']).{0,4096}?(?<!\\)\1|(?:(?:Bearer|Basic) )?[^\s,;&]+""", re.I)
_WELL_KNOWN_TOKEN = re.compile(
    r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|A[KS]IA[A-Z0-9]{16}|Bearer [\w.~+/=-]{8,})"
)
# A sweep names its folders like `lr=1e-5,pad_token=eos`, and a replay has to find them.
_PATH = re.compile(r"[.~]{0,2}/(?!.*://)\S*")
# Text without any of these holds no credential that a pattern above would find. Also valid for Arrow's regexes.
MAY_HOLD_SECRET = r"[@=]|:.|--|hf_|sk-|gh[pousr]_|A[KS]IA|Bearer"
_may_hold_secret = re.compile(MAY_HOLD_SECRET).search


def scrub(value: Any) -> Any:
    """A copy of JSON-like data in which text that is, or may be, a credential is replaced."""
    # Short values, such as "true" or "token", would match innocent text.
    known = tuple(text for name, text in os.environ.items() if len(text) >= 8 and _is_secret_variable(name))
    return _scrub(value, known, secret=False)


def scrub_name(name: str) -> str:
    """For an id or a group, which must stay apart from the others. Quick enough for every rollout."""
    if not _may_hold_secret(name) or (clean := _scrub_text(name, (), in_name=True)) == name:
        return name
    return f"{clean} {hashlib.sha256(name.encode()).hexdigest()[:12]}"


def _is_secret_variable(name: str) -> bool:
    return not name.endswith("PWD") and bool(_SECRET_NAME.search(name))


def _scrub(value: Any, known: tuple[str, ...], secret: bool) -> Any:
    if isinstance(value, dict):
        return _scrub_members(value, known, secret)
    if isinstance(value, list | tuple):
        return [_scrub(item, known, secret) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if secret:
        return REDACTED
    return _scrub_short_text(value, known) if len(value) < _SHORT_TEXT else _scrub_text(value, known)


def _scrub_members(members: dict[Any, Any], known: tuple[str, ...], secret: bool) -> dict[Any, Any]:
    scrubbed: dict[Any, Any] = {}
    for name, item in members.items():
        if type(item) is int and _PASSWORD_NAME.search(str(name)) and " " not in name:
            item = REDACTED
        item = _scrub(item, known, secret or _hides_text(str(name)))
        # Counts are kept by reason, which may quote anything. Two reasons may then become one.
        name = _scrub(name, known, secret=False) if isinstance(name, str) else name
        is_count = type(item) is int and type(scrubbed.get(name)) is int
        scrubbed[name] = scrubbed[name] + item if is_count else item
    return scrubbed


def _scrub_text(text: str, known: tuple[str, ...], in_name: bool = False) -> str:
    for secret in known:
        text = text.replace(secret, REDACTED)
    if not _may_hold_secret(text):
        return text
    if _PATH.fullmatch(text):
        return _WELL_KNOWN_TOKEN.sub(REDACTED, text)
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            clean = _scrub(parsed := json.loads(text), known, secret=False)
            return text if json.dumps(clean) == json.dumps(parsed) else json.dumps(clean)
    text = _URL_QUERY.sub(r"\1", _BARE_LOGIN.sub("", _URL_LOGIN.sub("", text)))
    return _WELL_KNOWN_TOKEN.sub(REDACTED, _without_named_values(text, in_name))


# Every event repeats the names of its details, and every engine of a job the same digests.
_scrub_short_text = lru_cache(2**15)(_scrub_text)


def _without_named_values(text: str, in_name: bool) -> str:
    """Finds `token=x`, `"token": "x"`, `--api-key x` and `password: x`."""
    parts, done = [], 0
    for named in _NAMED.finditer(text):
        if named.start() >= done and _names_secret(named, in_name) and (value := _VALUE.match(text, named.end())):
            quote = value[1] or ""
            parts += [text[done : value.start()], quote, REDACTED, quote]
            done = value.end()
    return "".join(parts) + text[done:]


def _names_secret(named: re.Match[str], in_name: bool) -> bool:
    name, sign = named["name"], named["sign"].strip()
    if not sign:
        return name.startswith("--") and bool(_SECRET_NAME.search(name))
    # "first token: 12" is a sentence, and "key=7" may well be a rollout's name.
    return bool((_PASSWORD_NAME if sign == ":" or in_name else _SECRET_NAME).search(name))


@lru_cache(1024)
def _hides_text(name: str) -> bool:
    return any(_SECRET_NAME.search(part) or _FREE_FORM_NAME.search(part) for part in name.split("."))
