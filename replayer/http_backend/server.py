"""Finds out what a server serves and, by experiment, what its logprobs mean."""

import math
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

from rolltape.replayer.http_backend.client import Client, Refused
from rolltape.replayer.reference import sketch
from rolltape.traces.engine import Engine
from rolltape.traces.errors import RolltapeError
from rolltape.traces.rollout import Rollout

# Every field is sent: the server would fill in the others from the model's generation_config.json.
NEUTRAL = sketch.NEUTRAL | {"temperature": 1}
# The most alternatives that a server returns, unless it was started with another --max-logprobs.
MAX_LOGPROBS = 20
_PROBE_WIDTH = 5
_PROBE = {"prompt": [1, 2, 3], "max_tokens": 1, "logprobs": _PROBE_WIDTH, "prompt_logprobs": _PROBE_WIDTH}
# Fields of newer servers, each with a value of the wrong type.
_MALFORMED = {"logprob_token_ids": "none", "bad_words": 0, "structured_outputs": {"regex": 0}}


@dataclass(frozen=True)
class Server:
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
                _complete(self.client, self.served_as, _PROBE | {name: _MALFORMED[name]})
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


def describe(client: Client, model: str) -> Server:
    try:
        cards = client.call("/v1/models")["data"]
        card = next((card for card in cards if model in (card["id"], card.get("root"))), None)
        if card is None:
            served = ", ".join(card["id"] for card in cards)
            raise RolltapeError(f"{client.url} serves {served}, not {model}. If it is the same model, pass --model.")
        version = str(client.call("/version")["version"])
        plain, hot = (_complete(client, card["id"], _PROBE | {"temperature": heat}) for heat in (1.0, 2.0))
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
    return Server(client, engine, card["id"], {card["id"] for card in cards}, _flattens(*prompted), longest)


def _flattens(plain: list[float], hot: list[float]) -> bool:
    """Twice the temperature halves the gaps between logprobs that include it."""
    before, after = (max(values) - sorted(values)[-_PROBE_WIDTH] for values in (plain, hot))
    return after < 0.75 * before


def _complete(client: Client, model: object, fields: dict[str, Any]) -> dict[str, Any]:
    body = {"model": model, "return_tokens_as_token_ids": True} | NEUTRAL | fields
    choice: dict[str, Any] = client.call("/v1/completions", body)["choices"][0]
    return choice
