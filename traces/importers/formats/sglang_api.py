"""SGLang's requests and responses, put into the shape and the names of vLLM's."""

from collections.abc import Iterator
from typing import Any

from rolltape.traces.importers.record import Record

_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "regex": "guided_regex",
    "json_schema": "guided_json",
    "ebnf": "guided_grammar",
    "custom_logit_processor": "logits_processors",
}


def is_sglang(response: Record) -> bool:
    choices = response.children("choices")
    return response.has("sglext") or any(
        "matched_stop" in choice.values or choice.has("meta_info") for choice in choices
    )


def as_vllm(request: Record, response: Record) -> tuple[Record, Record]:
    """An exchange with the OpenAI-compatible API."""
    renamed = {_RENAMED.get(name, name): value for name, value in request.values.items()}
    version = response.child("metadata").label("weight_version")
    extension = response.child("sglext")
    output_ids = extension.items("output_ids")

    choices = []
    for number, choice in enumerate(response.children("choices")):
        found = {
            "token_ids": output_ids[number] if number < len(output_ids) else choice.values.get("response_token_ids"),
            "prompt_token_ids": extension.values.get("input_ids"),
            "weight_versions": _spans(version),
        }
        found |= _from_meta_info(choice.child("meta_info"))
        choices.append(choice.values | {name: value for name, value in found.items() if value is not None})
    return request.with_values(renamed), response.with_values(response.values | {"choices": choices})


def native_exchanges(request: Record, results: list[Record]) -> Iterator[tuple[Record, Record]]:
    """An exchange for each result of /generate, which answers a batch of prompts, or `n` samples, with a list."""
    if not request.has("input_ids"):
        request.fail("input_ids", "is missing. Text cannot be replayed, because it may tokenize differently")

    prompts = request.items("input_ids")
    prompts = prompts if prompts and isinstance(prompts[0], list) else [prompts]
    results = _last_of_each(results) if request.values.get("stream") else results
    samples, left_over = divmod(len(results), len(prompts))
    if left_over:
        request.fail("input_ids", f"holds {len(prompts):,} prompts, and the response has {len(results):,} results")

    given = request.values.get("sampling_params")
    each = given if isinstance(given, list) and len(given) == len(prompts) else [given] * len(prompts)
    for number, result in enumerate(results):
        meta = result.require("meta_info").child("meta_info")
        sampling = request.holding("sampling_params", each[number // samples]).child("sampling_params").values
        choice = {
            "token_ids": result.values.get("output_ids"),
            "prompt_token_ids": prompts[number // samples],
            "finish_reason": meta.child("finish_reason").text("type") or "abort",
            "meta_info": meta.values,
        }
        usage = {"prompt_tokens_details": {"cached_tokens": meta.integer("cached_tokens")}}
        response = {"id": meta.text("id"), "choices": [choice], "usage": usage}

        yield request.with_values(request.values | sampling | {"sampling_params": None}), result.with_values(response)


def _last_of_each(chunks: list[Record]) -> list[Record]:
    """Each chunk of a stream repeats all tokens so far, unless the server was told to send only the new ones."""
    streams: dict[int, list[Record]] = {}
    for chunk in chunks:
        streams.setdefault(chunk.integer("index") or 0, []).append(chunk)

    results = []
    for _, stream in sorted(streams.items()):
        last = stream[-1]
        metas = [chunk.child("meta_info") for chunk in stream]
        tokens = max(len(last.items("output_ids")), len(metas[-1].items("output_token_logprobs")))
        if tokens < (metas[-1].integer("completion_tokens") or 0):
            names = ("output_token_logprobs", "output_top_logprobs")
            lists = {name: [entry for meta in metas for entry in meta.items(name)] for name in names}
            ids = [token for chunk in stream for token in chunk.items("output_ids")]
            last = last.with_values({"output_ids": ids, "meta_info": metas[-1].values | lists})
        results.append(last)
    return results


def _from_meta_info(meta: Record) -> dict[str, Any]:
    """A token is [logprob, id, text] here."""
    found: dict[str, Any] = {}
    if version := meta.label("weight_version"):
        found["weight_versions"] = _spans(version)
    if sampled := meta.items("output_token_logprobs"):
        try:
            found["token_ids"] = [entry[1] for entry in sampled]
            listed = meta.items("output_top_logprobs")
            tops = [{entry[1]: entry[0] for entry in top or []} for top in listed]
            found["logprobs"] = {"token_logprobs": [entry[0] for entry in sampled], "top_logprobs": tops}
        except (TypeError, LookupError):
            meta.fail("output_token_logprobs", "and its top-k must hold [logprob, token id, text] for each token")
    return found


def _spans(version: str | None) -> list[dict[str, Any]] | None:
    return None if version is None else [{"version": version, "start": 0}]
