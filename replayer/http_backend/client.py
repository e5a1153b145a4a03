"""JSON requests with retries. The API key comes from VLLM_API_KEY, as the server's own does."""

import json
import os
import re
import time
from dataclasses import dataclass, fields
from http.client import HTTPException
from typing import Any, Self
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from rolltape.traces.errors import RolltapeError
from rolltape.traces.secrets import scrub

_UNAVAILABLE = {408, 429, 502, 503, 504}


class Refused(Exception):
    """The server is well, but cannot do this one request."""

    def __init__(self, why: str, status: int | None = None) -> None:
        super().__init__(why)
        self.is_malformed = status in (400, 422)


@dataclass(frozen=True)
class Settings:
    concurrency: int = 16
    retries: int = 5
    timeout: int = 600  # seconds for one request
    # The longest sequence to ask prompt logprobs for. Before Model Runner V2, a server holds 6 bytes or more for each
    # of its tokens and each word of the vocabulary, in memory that it has not reserved. V2 cuts them to this size.
    prompt_logprobs_limit: int = 1024

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        names = [field.name for field in fields(cls)]
        for name, value in given.items():
            if name not in names:
                raise RolltapeError(f"a running server's {name} cannot be set. --set takes {', '.join(names)}.")
            least = int(name != "retries")
            if type(value) is not int or value < least:
                raise RolltapeError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        return cls(**given)


@dataclass(frozen=True)
class Client:
    url: str
    settings: Settings

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = json.dumps(body).encode() if body else None
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        if key := os.environ.get("VLLM_API_KEY", "").strip():
            # Unredirected: the key goes to the named server alone.
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        for attempt in range(self.settings.retries + 1):
            time.sleep(attempt and min(30, 0.125 * 2**attempt))
            try:
                with urlopen(request, timeout=self.settings.timeout) as response:
                    return json.load(response)
            except HTTPError as error:
                failure = self._failure(error)
                if error.code < 500 and error.code not in _UNAVAILABLE:
                    break
            except (OSError, HTTPException) as error:
                reason = getattr(error, "reason", error)
                failure = RolltapeError(f"cannot reach {self.url}: {reason}. Check that the server is up.")
            except ValueError:
                raise RolltapeError(f"{self.url}{path} does not answer in JSON. Give a vLLM server's URL.") from None
        raise failure

    def _failure(self, error: HTTPError) -> Exception:
        if error.code in (401, 403):
            return RolltapeError(f"{self.url} refuses the request ({error.code}). Put its API key in VLLM_API_KEY.")
        if error.code in _UNAVAILABLE:
            return RolltapeError(f"{self.url} stays unavailable ({error.code}). Try --set concurrency=4, or later.")
        text = error.read(4096).decode(errors="replace")
        message = re.search(r'"message": ?"((?:[^"\\]|\\.)*)', text)
        # Without numbers, so that equal refusals are counted together.
        said = re.sub(r"\d+", "N", scrub(message[1] if message else text))[:200]
        return Refused(f"the server answered {error.code}: {said}", error.code)
