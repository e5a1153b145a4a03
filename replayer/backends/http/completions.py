"""Replays one rollout through /v1/completions: samples it anew, or scores it with the meaning of the decode path.

Prompt logprobs take one request, and serve wherever they mean the same. Each other position is asked for by itself:
all of them on a V1 server with processed logprobs, which leaves the sampling parameters out of prompt logprobs.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rolltape.replayer.backends.http.server import MAX_LOGPROBS, NEUTRAL, Refused, ServedModel
from rolltape.replayer.backends.results import rescored
from rolltape.replayer.reports import Reporter
from rolltape.traces.rollout import Rollout

# Token id to logprob, at one position.
Alternatives = dict[int, float]

_ALSO_TAKEN = ["seed", "stop", "stop_token_ids", "ignore_eos", "min_tokens", "logit_bias", "allowed_token_ids"]
_TAKEN_BY_NEWER = ["bad_words", "structured_outputs"]
_TRUNCATION = {"top_k", "top_p", "min_p"}
# A server counts only what it has generated itself towards these.
_NEED_OWN_OUTPUT = ["presence_penalty", "frequency_penalty", "logits_processors"]
# A list that another request has spoilt (see `_listed`) has two entries, so three tell it from a whole one.
_FEWEST_LISTED = 3


class _Scored(NamedTuple):
    logprob: float | None  # of the recorded token; None where it cannot be known
    alternatives: Alternatives


def _logprob_of(value: float) -> float:
    return -math.inf if value <= -9999 else value


def _alternatives_of(top_logprobs: dict[str, float]) -> Alternatives:
    return {_token_id(name): _logprob_of(value) for name, value in top_logprobs.items()}


def _width_of(rollout: Rollout, top_k: int | None) -> int:
    return min(MAX_LOGPROBS, rollout.top_k if top_k is None else top_k)


def _sampling_fields(rollout: Rollout) -> dict[str, Any]:
    fields = {name: value for name in [*NEUTRAL, *_ALSO_TAKEN] if (value := rollout.sampling.get(name)) is not None}
    fields |= {name: value for name in _TAKEN_BY_NEWER if (value := rollout.sampling.get(name))}
    return fields | {"top_k": fields.get("top_k") or -1}


def _refuse_any(rollout: Rollout, names: Sequence[str]) -> None:
    if used := [name for name in names if rollout.sampling.get(name)]:
        raise Refused(f"{', '.join(used)} cannot be reproduced over HTTP")


def _lacking(server: ServedModel, rollout: Rollout, names: Sequence[str]) -> list[str]:
    """Those of these parameters that the rollout used, and the server would ignore."""
    return [name for name in names if rollout.sampling.get(name) and not server.has(name)]


def _reach(server: ServedModel, rollout: Rollout) -> int:
    """How many of the rollout's tokens the server can generate. Offline, V0 goes one past max_model_len."""
    room = server.max_model_len - len(rollout.prompt_token_ids)
    if room < max(1, len(rollout.token_ids) - 1):
        raise Refused("they are longer than the server's max_model_len")
    return min(room, len(rollout.token_ids))


def _replayed(rollout: Rollout, scored: list[_Scored], width: int) -> Rollout:
    logprobs = [position.logprob for position in scored]
    unknown = np.array([value is None for value in logprobs])
    rows = [sorted(position.alternatives.items(), key=lambda item: -item[1])[:width] for position in scored]
    top = np.array([row + [(-1, -math.inf)] * (width - len(row)) for row in rows])
    return rescored(
        rollout,
        logprobs=np.array(logprobs, np.float32),
        unknown=unknown if unknown.any() else None,
        top_ids=top[..., 0] if width else None,
        top_logprobs=top[..., 1] if width else None,
    )


def regenerate(server: ServedModel, rollout: Rollout, top_k: int | None, reporter: Reporter) -> Rollout:
    _refuse_any(rollout, [*_lacking(server, rollout, _TAKEN_BY_NEWER), "logits_processors"])
    if rollout.sampling.get("seed") is None and rollout.sampling.get("temperature") != 0:
        reporter.not_reproduced("a seed (none was recorded)", rollout.id)

    width = _width_of(rollout, top_k)
    # Nothing can be compared past the recorded tokens.
    fields = _sampling_fields(rollout) | {"max_tokens": _reach(server, rollout), "logprobs": width}
    fields["min_tokens"] = min(fields.get("min_tokens", 0), fields["max_tokens"])
    choice = server.complete(rollout, prompt=rollout.prompt_token_ids.tolist(), **fields)

    found = choice["logprobs"]
    sampled = replace(rollout, token_ids=np.array(list(map(_token_id, found["tokens"])), np.int32), reward=None)
    sampled.finish_reason = choice["finish_reason"]
    positions = zip(found["token_logprobs"], found["top_logprobs"], strict=True)
    return _replayed(sampled, [_Scored(_logprob_of(own), _alternatives_of(top or {})) for own, top in positions], width)


def _token_id(name: str) -> int:
    return int(name.removeprefix("token_id:"))


def score(server: ServedModel, rollout: Rollout, top_k: int | None, reporter: Reporter) -> Rollout:
    # Even raw logprobs include a grammar's mask, and a server's grammar starts after the prompt.
    _refuse_any(rollout, ["structured_outputs"])
    applied = {}
    if server.is_processed:
        _refuse_any(rollout, [*_NEED_OWN_OUTPUT, *_lacking(server, rollout, ["bad_words"])])
        _refuse_begun_bad_words(server, rollout)
        applied = _applied(rollout)
        if rollout.sampling.get("temperature") is None:
            reporter.not_reproduced("a known temperature (scored at 1)", rollout.id)

    width, count = _width_of(rollout, top_k), _reach(server, rollout)
    scored: list[_Scored] = []
    if not applied or (server.processes_prompts and applied.keys() <= {"temperature", *_TRUNCATION}):
        scored = _by_prompt_logprobs(server, rollout, width, applied)
    for position in range(len(scored), count):
        if server.is_processed:
            scored.append(_processed(server, rollout, position, applied))
        else:
            scored.append(_raw(server, rollout, position, width))

    if any(logprob is None for logprob, _ in scored):
        reporter.not_reproduced(f"the logprobs of tokens outside the server's top {MAX_LOGPROBS}", rollout.id)
    if count < len(rollout.token_ids):
        reporter.not_reproduced("the logprob of the last token, which is past the server's max_model_len", rollout.id)
        scored.append(_Scored(None, {}))
    return _replayed(rollout, scored, width)


def _refuse_begun_bad_words(server: ServedModel, rollout: Rollout) -> None:
    """A server bans the last token of a longer word only after generating the others itself."""
    generated = rollout.token_ids[:-1].tolist()
    for word in rollout.sampling.get("bad_words") or []:
        # vLLM bans a word both with and without a space before it.
        for *start, _ in filter(None, (server.tokenize(space + word.lstrip()) for space in ("", " "))):
            if start and any(generated[first : first + len(start)] == start for first in range(len(generated))):
                raise Refused("a bad word that the rollout begins to spell cannot be scored over HTTP")


def _applied(rollout: Rollout) -> dict[str, Any]:
    """The parameters that change the distribution."""
    fields = _sampling_fields(rollout)
    # A greedy request reports at temperature 1, without truncation.
    idle = {"temperature", *_TRUNCATION} if fields.get("temperature") == 0 else set()
    applied = {name: fields[name] for name in NEUTRAL.keys() - idle if fields.get(name, NEUTRAL[name]) != NEUTRAL[name]}
    masks = ("min_tokens", "logit_bias", "allowed_token_ids", "bad_words")
    return applied | {name: fields[name] for name in masks if fields.get(name)}


def _by_prompt_logprobs(server: ServedModel, rollout: Rollout, width: int, applied: dict[str, Any]) -> list[_Scored]:
    """The leading tokens, as many as the server has room for. It must be able to generate one more."""
    longest = min(server.client.settings.prompt_logprobs_limit, server.max_model_len - 1)
    tokens = rollout.token_ids[: max(0, longest - len(rollout.prompt_token_ids))].tolist()
    if not tokens:
        return []

    prompt = [*rollout.prompt_token_ids.tolist(), *tokens]
    # V1 holds the logits of one request at a time, and V0 those of its whole batch.
    with server.one_at_a_time if server.processes_prompts else nullcontext():
        choice = server.complete(rollout, prompt=prompt, max_tokens=1, prompt_logprobs=width, **applied)
    rows = [
        {int(token): _logprob_of(entry["logprob"]) for token, entry in row.items()}
        for row in choice["prompt_logprobs"][len(rollout.prompt_token_ids) :]
    ]
    return [_Scored(row[token], row) for row, token in zip(rows, tokens, strict=True)]


def _raw(server: ServedModel, rollout: Rollout, position: int, width: int) -> _Scored:
    """Raw logprobs are taken before any mask, and always include the sampled token's."""
    token = int(rollout.token_ids[position])
    row = _listed(server, rollout, position, {"allowed_token_ids": [token]}, max(width, _FEWEST_LISTED))
    return _Scored(row.get(token), row)


def _processed(server: ServedModel, rollout: Rollout, position: int, applied: dict[str, Any]) -> _Scored:
    token = int(rollout.token_ids[position])
    fields = applied | {"min_tokens": int(position < applied.get("min_tokens", 0))}
    fields |= {name: rollout.sampling[name] for name in ("stop_token_ids", "ignore_eos") if rollout.sampling.get(name)}
    row = _listed(server, rollout, position, fields, MAX_LOGPROBS)
    if (logprob := _read(row, token)) is not None:
        return _Scored(logprob, row)
    if token not in applied.get("allowed_token_ids", [token]):
        return _Scored(-math.inf, row)

    if not applied.keys() & _TRUNCATION:
        # Masking all other tokens leaves the gap between these two as it was.
        likeliest = max(row, key=row.__getitem__)
        pair = _listed(server, rollout, position, fields | {"allowed_token_ids": [likeliest, token]}, _FEWEST_LISTED)
        if (logprob := _read(pair, token)) is not None and likeliest in pair:
            return _Scored(row[likeliest] + logprob - pair[likeliest], row)
    elif server.has("logprob_token_ids"):
        with server.one_at_a_time:
            return _Scored(_step(server, rollout, position, fields | {"logprob_token_ids": [token]}, 1).get(token), row)
    return _Scored(None, row)


def _listed(server: ServedModel, rollout: Rollout, position: int, fields: dict[str, Any], width: int) -> Alternatives:
    """The likeliest tokens at a position.

    Under Model Runner V1, a request with logprob_token_ids spoils the lists of all others in its batch: they hold the
    sampled token, and token 0 at -inf. That is also why we send that field only where nothing else will do.
    """
    for attempt in range(server.client.settings.retries + 2):
        with server.one_at_a_time if attempt else nullcontext():
            if len(row := _step(server, rollout, position, fields, width)) >= width:
                return row
    raise Refused("the server keeps listing fewer tokens than were asked for")


def _step(server: ServedModel, rollout: Rollout, position: int, fields: dict[str, Any], width: int) -> Alternatives:
    prompt = [*rollout.prompt_token_ids.tolist(), *rollout.token_ids[:position].tolist()]
    choice = server.complete(rollout, prompt=prompt, max_tokens=1, logprobs=width, **fields)
    return _alternatives_of(choice["logprobs"]["top_logprobs"][0])


def _read(row: Alternatives, token: int) -> float | None:
    """A token that is not listed is no likelier than the least of those that are."""
    return row.get(token, -math.inf if -math.inf in row.values() else None)
