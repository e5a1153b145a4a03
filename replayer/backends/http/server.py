"""Reaches a running server, and finds out what it serves and, by experiment, what its logprobs mean.

The API key comes from VLLM_API_KEY, as the server's own does.
"""

import json
import math
import os
import re
import sys
import threading
from dataclasses import dataclass, field, fields
from typing import Any, Self
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from rolltape.replayer.backends import sampling
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.rollout import Rollout
from rolltape.traces.secrets import scrub

# Every field is sent: the server would fill in the others from the model's generation_config.json.
NEUTRAL = sampling.NEUTRAL | {"temperature": 1}
# The most alternatives that a server returns, unless it was started with another --max-logprobs.
MAX_LOGPROBS = 20
_TRIAL_WIDTH = 5
_TRIAL = {"prompt": [1, 2, 3], "max_tokens": 1, "logprobs": _TRIAL_WIDTH, "prompt_logprobs": _TRIAL_WIDTH}
# Fields of newer servers, each with a value of the wrong type.
_MALFORMED = {"logprob_token_ids": "none", "bad_words": 0, "structured_outputs": {"regex": 0}}
_UNAVAILABLE = {408, 429, 502, 503, 504}


class Refused(Exception):
    """The server is well, but cannot do this one request."""

    def __init__(self, why: str, status: int | None = None) -> None:
        super().__init__(why)
        self.is_malformed = status in (400, 422)


@dataclass(frozen=True)
class HttpSettings:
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


class Client:
    def __init__(self, url: str, settings: HttpSettings) -> None:
        self.url = url
        self.settings = settings

        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("VLLM_API_KEY", "").strip():
            # urllib3 drops this header on a redirect to another host.
            headers["Authorization"] = f"Bearer {key}"
        retries = urllib3.Retry(
            settings.retries,
            allowed_methods=None,
            status_forcelist={*_UNAVAILABLE, *range(500, 600)},
            backoff_factor=0.25,
            raise_on_status=False,
        )
        self._pool = _pool(
            url, headers=headers, retries=retries, timeout=settings.timeout, maxsize=settings.concurrency
        )

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        method, data = ("POST", json.dumps(body)) if body else ("GET", None)
        try:
            response = self._pool.request(method, self.url + path, body=data)
            if response.status >= 300:
                raise self._failure(response.status, response.data[:4096].decode(errors="replace"))
            return json.loads(response.data)
        except urllib3.exceptions.HTTPError as error:
            last = getattr(error, "reason", error)
            reason = last.__context__ or last
            raise RolltapeError(f"cannot reach {self.url}: {reason}. Check that the server is up.") from None
        except ValueError:
            raise RolltapeError(f"{self.url}{path} does not answer in JSON. Give a vLLM server's URL.") from None

    def _failure(self, status: int, text: str) -> Exception:
        if status in (401, 403):
            return RolltapeError(f"{self.url} refuses the request ({status}). Put its API key in VLLM_API_KEY.")
        if status in _UNAVAILABLE:
            return RolltapeError(f"{self.url} stays unavailable ({status}). Try --set concurrency=4, or later.")

        message = re.search(r'"message": ?"((?:[^"\\]|\\.)*)', text)
        # Without numbers, so that equal refusals are counted together.
        said = re.sub(r"\d+", "N", scrub(message[1] if message else text))[:200]
        return Refused(f"the server answered {status}: {said}", status)


def _pool(url: str, **options: Any) -> urllib3.PoolManager:
    """urllib3 does not read http_proxy and no_proxy by itself."""
    target = urlsplit(url)
    proxy = getproxies().get(target.scheme)
    if not proxy or proxy_bypass(target.netloc):
        return urllib3.PoolManager(**options)

    login, _, address = proxy.split("://")[-1].rpartition("@")
    scheme = "https" if proxy.startswith("https:") else "http"
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login) or None)
    return urllib3.ProxyManager(f"{scheme}://{address}", proxy_headers=headers, **options)


@dataclass(frozen=True)
class ServedModel:
    client: Client
    engine: Engine
    served_as: str
    names: set[str]  # of its models and LoRA adapters
    # V0 applies temperature and truncation to prompt logprobs; V1 never does.
    processes_prompts: bool
    max_model_len: int
    # Held during requests that must not meet in one batch.
    one_at_a_time: threading.Lock = field(default_factory=threading.Lock)
    _fields: dict[str, bool] = field(default_factory=dict)
    _words: dict[str, list[int]] = field(default_factory=dict)

    @property
    def is_processed(self) -> bool:
        return self.engine.logprobs_mode == "processed_logprobs"

    def has(self, name: str) -> bool:
        """A server ignores a field that it does not know, but refuses a malformed one that it does."""
        if name not in self._fields:
            try:
                _complete(self.client, self.served_as, _TRIAL | {name: _MALFORMED[name]})
                self._fields[name] = False
            except Refused as refusal:
                self._fields[name] = refusal.is_malformed
        return self._fields[name]

    def tokenize(self, text: str) -> list[int]:
        if text not in self._words:
            body = {"model": self.served_as, "prompt": text, "add_special_tokens": False}
            self._words[text] = self.client.call("/tokenize", body)["tokens"]
        return self._words[text]

    def complete(self, rollout: Rollout, **fields: Any) -> dict[str, Any]:
        model = rollout.lora.get("name") if rollout.lora else self.served_as
        if model not in self.names:
            raise Refused(f"the server lacks the LoRA adapter {model}")
        salt = {"cache_salt": rollout.cache_salt} if rollout.cache_salt else {}
        return _complete(self.client, model, salt | fields)


def describe(client: Client, model: str) -> ServedModel:
    try:
        cards = client.call("/v1/models")["data"]
        card = next((card for card in cards if model in (card["id"], card.get("root"))), None)
        if card is None:
            served = ", ".join(card["id"] for card in cards)
            raise RolltapeError(f"{client.url} serves {served}, not {model}. If it is the same model, pass --model.")
        version = str(client.call("/version")["version"])
        plain, hot = (_complete(client, card["id"], _TRIAL | {"temperature": heat}) for heat in (1.0, 2.0))
        sampled = [list(choice["logprobs"]["top_logprobs"][0].values()) for choice in (plain, hot)]
        prompted = [[entry["logprob"] for entry in choice["prompt_logprobs"][-1].values()] for choice in (plain, hot)]
    except (Refused, LookupError, TypeError) as error:
        raise RolltapeError(f"{client.url} does not answer as a vLLM server with logprobs does: {error}") from None

    if sum(math.exp(min(value, 1)) for value in sampled[0]) > 1.01:
        raise RolltapeError(f"{client.url} reports logits. Start it with --logprobs-mode processed_logprobs.")

    mode = "processed_logprobs" if _flattens(*sampled) else "raw_logprobs"
    engine = Engine(name="vllm", version=version, model=card.get("root") or card["id"], logprobs_mode=mode)
    # An adapter's card does not say.
    longest = next(filter(None, (found.get("max_model_len") for found in (card, *cards))), sys.maxsize)
    return ServedModel(client, engine, card["id"], {card["id"] for card in cards}, _flattens(*prompted), longest)


def _flattens(plain: list[float], hot: list[float]) -> bool:
    """Twice the temperature halves the gaps between logprobs that include it."""
    before, after = (max(values) - sorted(values)[-_TRIAL_WIDTH] for values in (plain, hot))
    return after < 0.75 * before


def _complete(client: Client, model: object, fields: dict[str, Any]) -> dict[str, Any]:
    body = {"model": model, "return_tokens_as_token_ids": True} | NEUTRAL | fields
    choice: dict[str, Any] = client.call("/v1/completions", body)["choices"][0]
    return choice
