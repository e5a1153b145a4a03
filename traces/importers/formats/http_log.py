"""Logs of vLLM's and SGLang's HTTP APIs as {"request": …, "response": …} lines, and the files of `vllm run-batch`."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rolltape.traces.engine import Engine
from rolltape.traces.importers.format import MAX_REPEATED_TOKENS, Dropped, Format, Found, Imported
from rolltape.traces.importers.formats import sglang_api, vllm_api
from rolltape.traces.importers.record import Record
from rolltape.traces.rollout import Rollout

_FAILED = Dropped("the request failed")
_NUMBER_AT_END = re.compile(r"(?<![0-9])[0-9]{1,9}$")


class HttpLog(Format):
    name = "HTTP log"

    def __init__(self) -> None:
        self._requests = 0
        self._engine = Engine()
        self._versions: dict[str, int] = {}  # by the server's label
        self._labels: dict[int, str] = {}

    def recognises(self, record: Record) -> bool:
        return record.has("request") and "response" in record.values

    def read(self, record: Record, path: Path) -> Iterator[Found]:
        # Responses have random ids. By number, two logs of the same requests pair up.
        self._requests += 1
        holder, name = _body_in(record.require("request"), "request")
        yield from self.exchange(str(self._requests), holder.decoded(name), record)

    def exchange(self, name: str, request: Record, line: Record) -> Iterator[Found]:
        # The OpenAI client takes vLLM's own parameters as `extra_body`.
        request = request.with_values(request.values | request.child("extra_body").values)
        holder, field = _body_in(line, "response")
        if line.has("error") or not holder.has(field) or (holder.integer("status_code") or 0) >= 400:
            yield _FAILED
            return

        is_whole = isinstance(holder.values[field], dict)
        parts = [holder.child(field)] if is_whole else vllm_api.chunks_of(holder, field)
        if not parts or any(map(_is_error, parts)):
            yield _FAILED
        elif not request.values.keys().isdisjoint({"input", "text_1"}) or parts[0].text("object") == "list":
            yield Dropped("the request was neither a completion nor a chat")
        elif parts[0].has("meta_info"):
            exchanges = list(sglang_api.native_exchanges(request, parts))
            for number, exchange in enumerate(exchanges):
                yield from self._imported(name if len(exchanges) == 1 else f"{name}/{number}", *exchange)
        elif is_whole and vllm_api.is_chunk(request, parts[0]):
            line.fail("response", "is one chunk of a stream. Log all of a request's chunks on one line, as a list")
        elif is_whole:
            yield from self._imported(name, request, parts[0])
        else:
            yield from self._streamed(name, request, vllm_api.join_chunks(parts, line))

    def _streamed(self, name: str, request: Record, response: Record) -> Iterator[Found]:
        found = list(self._imported(name, request, response))
        # A tool or reasoning parser can hold chunks back, and their tokens with them.
        tokens = sum(len(imported.rollout.token_ids) for imported in found)
        if tokens < (response.child("usage").integer("completion_tokens") or 0):
            yield Dropped("the stream lacks some of the tokens that its usage counts. Log whole responses")
        else:
            yield from found

    def _imported(self, name: str, request: Record, response: Record) -> Iterator[Imported]:
        server = "sglang" if sglang_api.is_sglang(response) else "vllm"
        if server == "sglang":
            request, response = sglang_api.as_vllm(request, response)
        # /inference/v1/generate keeps them apart from the rest.
        request = request.with_values(request.values | request.child("sampling_params").values)

        model = response.text("model") or request.text("model")
        if (self._engine.name, self._engine.model) != (server, model):
            self._engine = Engine(name=server, model=model)

        for choice, rollout in _rollouts(name, request, response, next_seeds=server == "vllm"):
            yield Imported(rollout, self._engine, labels=self._set_versions(choice, rollout))

    def _set_versions(self, choice: Record, rollout: Rollout) -> dict[int, str]:
        """Gives the rollout the choice's weight versions, and returns their labels."""
        spans = [span.require("version", "start") for span in choice.children("weight_versions")]
        starts = [span.integer("start") or 0 for span in spans]
        if starts != sorted(starts) or any(starts[:1]):
            choice.fail("weight_versions", "must have starts that rise from 0")

        # A stop string can cut off the tokens of the last span.
        kept = {start: span for start, span in zip(starts, spans, strict=True) if start < len(rollout.token_ids)}
        versions = [self._version(span.label("version") or "") for span in kept.values()]
        if versions:
            rollout.version_starts, rollout.versions = np.array(list(kept)), np.array(versions)
        return {version: self._labels[version] for version in versions}

    def _version(self, label: str) -> int:
        """The number that a label ends in, as in "step-7"; for "default" and its like, the lowest that is free."""
        if label not in self._versions:
            number = int(found[0]) if (found := _NUMBER_AT_END.search(label)) else len(self._labels)
            while number in self._labels:
                number += 1
            self._versions[label], self._labels[number] = number, label
        return self._versions[label]


def _body_in(line: Record, name: str) -> tuple[Record, str]:
    """What holds a body, and under which name. Loggers keep it alone, or beside the URL, headers and status."""
    if isinstance(line.values.get(name), dict):
        envelope = line.child(name)
        for inner in filter(envelope.has, ("body", "json", "chunks")):
            return envelope, inner
    return line, name


def _is_error(response: Record) -> bool:
    return response.has("error") or response.text("object") == "error" or (response.integer("status_code") or 0) >= 400


def _rollouts(name: str, request: Record, response: Record, next_seeds: bool) -> Iterator[tuple[Record, Rollout]]:
    """Each choice, and its rollout."""
    choices = response.require("choices").children("choices")
    sampling = vllm_api.request_sampling(request)
    unreplayable = vllm_api.unreplayable(request)
    cached = response.child("usage").child("prompt_tokens_details").integer("cached_tokens")

    repeated = 0
    for position, choice in enumerate(choices):
        index = choice.integer("index") or 0 if choice.has("index") else position
        prompt_number, sample_number = divmod(index, request.integer("n", low=1) or 1)
        prompt = vllm_api.read_prompt(request, response, choice, prompt_number)
        repeated += len(prompt)
        if repeated > MAX_REPEATED_TOKENS:
            response.fail("choices", f"have prompts that come to over {MAX_REPEATED_TOKENS:,} tokens")

        rollout = vllm_api.read_choice(name if len(choices) == 1 else f"{name}/{index}", prompt, choice, request)
        rollout.request_id = response.text("id") or response.text("request_id")
        rollout.time = response.number("created")
        rollout.group = hashlib.sha256(prompt.tobytes()).hexdigest()[:16]
        rollout.unreplayable = unreplayable
        rollout.cached_tokens = cached if len(choices) == 1 else None

        rollout.sampling = sampling.copy()
        if next_seeds and "seed" in sampling:
            # vLLM gives each of a request's n samples the next seed.
            rollout.sampling["seed"] = min(sampling["seed"] + sample_number, 2**63 - 1)
        yield choice, rollout


class BatchInput(Format):
    """Holds no rollouts, but has the sampling parameters that the output lacks."""

    name = "vllm run-batch input"

    def __init__(self) -> None:
        self.requests: dict[str, Record] = {}

    def recognises(self, record: Record) -> bool:
        return record.has("custom_id", "body")

    def read(self, record: Record, path: Path) -> Iterator[Found]:
        name = record.require("custom_id", "body").label("custom_id") or ""
        if name in self.requests:
            record.fail("custom_id", f"repeats that of {self.requests[name].place}. Import one batch at a time")
        self.requests[name] = record.child("body")
        yield from ()


class BatchOutput(Format):
    name = "vllm run-batch output"
    is_read_last = True
    ids_are_given = True

    def __init__(self, inputs: BatchInput) -> None:
        self._requests = inputs.requests
        self._http = HttpLog()

    def recognises(self, record: Record) -> bool:
        return record.has("custom_id") and "response" in record.values and not record.has("request")

    def read(self, record: Record, path: Path) -> Iterator[Found]:
        name = record.require("custom_id").label("custom_id") or ""
        if self._requests and name not in self._requests:
            record.fail("custom_id", "is in none of the input files. Give the input that this batch ran on")
        yield from self._http.exchange(name, self._requests.get(name, Record({}, record.place)), record)
