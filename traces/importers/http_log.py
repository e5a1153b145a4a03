"""Logs of vLLM's HTTP API as {"request": …, "response": …} lines."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rolltape.traces.columns import Array
from rolltape.traces.engine import Engine
from rolltape.traces.importers.episode import MAX_REPEATED_TOKENS
from rolltape.traces.importers.format import Dropped, Format, Imported
from rolltape.traces.importers.http_choice import ASK_FOR_IDS, read_choice
from rolltape.traces.importers.http_request import request_sampling, unreplayable
from rolltape.traces.importers.record import Record
from rolltape.traces.rollout import Rollout
from rolltape.traces.secrets import scrub


class HttpLog(Format):
    name = "vLLM HTTP log"

    def __init__(self) -> None:
        self._requests = 0
        self._last_engine: tuple[str | None, Engine] = (None, Engine(name="vllm"))

    def recognises(self, record: Record) -> bool:
        return record.has("request") and "response" in record.values

    def read(self, record: Record, path: Path) -> Iterator[Imported | Dropped]:
        # Responses have random ids. By number, two logs of the same requests pair up.
        self._requests += 1
        yield from self.exchange(str(self._requests), body(record.require("request").child("request")), record)

    def exchange(self, name: str, request: Record, line: Record) -> Iterator[Imported | Dropped]:
        if isinstance(line.values.get("response"), list):
            line.fail("response", "is a stream of chunks. Log whole responses, or use `rolltape record`")
        envelope = line.child("response")
        response = body(envelope)
        failed = response.has("error") or line.has("error") or response.text("object") == "error"
        if failed or not line.has("response") or (envelope.integer("status_code") or 0) >= 400:
            yield Dropped("the request failed")
            return
        if not request.values.keys().isdisjoint({"input", "text_1"}) or response.text("object") == "list":
            yield Dropped("the request was neither a completion nor a chat")
            return
        engine = self._engine(response.text("model") or request.text("model"))
        for rollout in _rollouts(name, request, response):
            yield Imported(rollout, engine)

    def _engine(self, model: str | None) -> Engine:
        if model != self._last_engine[0]:
            self._last_engine = model, Engine(name="vllm", model=scrub(model))
        return self._last_engine[1]


def body(message: Record) -> Record:
    """Loggers keep either the body alone or the body beside the URL, headers and status."""
    inner = next((message.child(name) for name in ("body", "json") if message.has(name)), message)
    # The OpenAI client takes vLLM's own parameters as `extra_body`.
    return Record(inner.values | inner.child("extra_body").values, inner.place, inner.prefix)


def _rollouts(name: str, request: Record, response: Record) -> Iterator[Rollout]:
    choices = response.require("choices").children("choices")
    sampling, echo = request_sampling(request), request.typed("echo", "true or false", bool)
    cached = response.child("usage").child("prompt_tokens_details").integer("cached_tokens")
    shared: dict[str, Any] = {"request_id": response.text("id"), "time": response.number("created")}
    shared |= {"unreplayable": unreplayable(request), "cached_tokens": cached if len(choices) == 1 else None}
    repeated = 0
    for position, choice in enumerate(choices):
        index = choice.integer("index") or 0 if choice.has("index") else position
        prompt_number, sample_number = divmod(index, request.integer("n", low=1) or 1)
        prompt = _prompt(request, response, choice, prompt_number)
        if (repeated := repeated + len(prompt)) > MAX_REPEATED_TOKENS:
            response.fail("choices", f"have prompts that come to over {MAX_REPEATED_TOKENS:,} tokens")
        # vLLM gives each of a request's n samples the next seed.
        seed = {"seed": min(sampling["seed"] + sample_number, 2**63 - 1)} if "seed" in sampling else {}
        yield Rollout(
            name if len(choices) == 1 else f"{name}/{index}",
            prompt,
            **read_choice(choice, request, len(prompt) if echo else 0),
            sampling=sampling | seed,
            group=hashlib.sha256(prompt.tobytes()).hexdigest()[:16],
            finish_reason=choice.text("finish_reason"),
            **shared,
        )


def _prompt(request: Record, response: Record, choice: Record, number: int) -> Array:
    for holder in (choice, response):
        if holder.has("prompt_token_ids"):
            return holder.integers("prompt_token_ids")
    prompts = request.values.get("prompt")
    if isinstance(prompts, list) and prompts and not request.has("truncate_prompt_tokens"):
        prompts = prompts if isinstance(prompts[0], list | str) else [prompts]
        if number < len(prompts) and isinstance(prompts[number], list):
            return request.holding("prompt", prompts[number]).integers("prompt")
    return response.fail("prompt_token_ids", f"is missing. {ASK_FOR_IDS}")
