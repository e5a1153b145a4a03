"""Scores recorded tokens on a server, with the meaning that its decode path would give them.

Prompt logprobs take one request, and serve wherever they mean the same. A V1 server with processed logprobs leaves the
sampling parameters out of those, so there each position is asked for by itself.
"""

import math
from typing import Any

from rolltape.replayer.http_backend.completions import (
    Alternatives,
    alternatives_of,
    logprob_of,
    refuse_any,
    replayed,
    sampling_fields,
    width_of,
)
from rolltape.replayer.http_backend.server import MAX_LOGPROBS, NEUTRAL, Server
from rolltape.replayer.job import Reporter
from rolltape.traces.rollout import Rollout

_TRUNCATION = {"top_k", "top_p", "min_p"}
# A server counts only what it has generated itself towards these.
_NEED_OWN_OUTPUT = ["presence_penalty", "frequency_penalty", "bad_words", "logits_processors"]


def score(server: Server, rollout: Rollout, top_k: int | None, reporter: Reporter) -> Rollout:
    # Even raw logprobs include a grammar's mask.
    refuse_any(rollout, ["structured_outputs"])
    width, tokens = width_of(rollout, top_k), rollout.token_ids.tolist()
    applied = {}
    if server.engine.logprobs_mode == "processed_logprobs":
        refuse_any(rollout, _NEED_OWN_OUTPUT)
        applied = _applied(rollout)
        if rollout.sampling.get("temperature") is None:
            reporter.not_reproduced("a known temperature (scored at 1)", rollout.id)
    if not applied or (server.processes_prompts and applied.keys() <= {"temperature", *_TRUNCATION}):
        rows = _prompt_logprobs(server, rollout, width, applied)
        return replayed(rollout, [row[token] for row, token in zip(rows, tokens, strict=True)], rows, width)
    rows = [_step(server, rollout, position, applied) for position in range(len(tokens))]
    logprobs = [_read(row, token) for row, token in zip(rows, tokens, strict=True)]
    if None in logprobs and applied.keys() <= {"temperature", "min_tokens"}:
        logprobs = _from_raw(server, rollout, rows, logprobs, applied)
    if None in logprobs:
        reporter.not_reproduced(f"the logprobs of tokens outside the server's top {MAX_LOGPROBS}", rollout.id)
    return replayed(rollout, logprobs, rows, width)


def _applied(rollout: Rollout) -> dict[str, Any]:
    """The parameters that change the distribution."""
    fields = sampling_fields(rollout)
    # A greedy request reports at temperature 1, without truncation.
    idle = {"temperature", *_TRUNCATION} if fields.get("temperature") == 0 else set()
    applied = {name: fields[name] for name in NEUTRAL.keys() - idle if fields.get(name, NEUTRAL[name]) != NEUTRAL[name]}
    return applied | {
        name: fields[name] for name in ("min_tokens", "logit_bias", "allowed_token_ids") if fields.get(name)
    }


def _prompt_logprobs(server: Server, rollout: Rollout, width: int, applied: dict[str, Any]) -> list[Alternatives]:
    prompt = [*rollout.prompt_token_ids.tolist(), *rollout.token_ids.tolist()]
    choice = server.complete(rollout, prompt=prompt, max_tokens=1, prompt_logprobs=width, **applied)
    rows = choice["prompt_logprobs"][len(rollout.prompt_token_ids) :]
    return [{int(token): logprob_of(entry["logprob"]) for token, entry in row.items()} for row in rows]


def _step(server: Server, rollout: Rollout, position: int, applied: dict[str, Any]) -> Alternatives:
    prompt = [*rollout.prompt_token_ids.tolist(), *rollout.token_ids[:position].tolist()]
    fields = applied | {"min_tokens": int(position < applied.get("min_tokens", 0))}
    fields |= {name: rollout.sampling[name] for name in ("stop_token_ids", "ignore_eos") if rollout.sampling.get(name)}
    choice = server.complete(rollout, prompt=prompt, max_tokens=1, logprobs=MAX_LOGPROBS, **fields)
    return alternatives_of(choice["logprobs"]["top_logprobs"][0])


def _read(row: Alternatives, token: int) -> float | None:
    """A token that is not listed is no likelier than the least of those that are."""
    return row.get(token, -math.inf if -math.inf in row.values() else None)


def _from_raw(
    server: Server, rollout: Rollout, rows: list[Alternatives], logprobs: list[float | None], applied: dict[str, Any]
) -> list[float | None]:
    """Temperature divides the gap between two tokens, so a listed token's logprob gives that of any other."""
    filled = list(logprobs)
    for position, raw in enumerate(_prompt_logprobs(server, rollout, 2, {})):
        token, row = int(rollout.token_ids[position]), rows[position]
        anchor = max(raw.keys() & row.keys(), key=row.__getitem__, default=None)
        if filled[position] is None and anchor is not None:
            filled[position] = row[anchor] + (raw[token] - raw[anchor]) / applied.get("temperature", 1)
    return filled
