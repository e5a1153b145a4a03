"""Between rollouts and /v1/completions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rolltape.replayer.http_backend.client import Refused
from rolltape.replayer.http_backend.server import MAX_LOGPROBS, NEUTRAL, Server
from rolltape.replayer.job import Reporter
from rolltape.replayer.results import rescored
from rolltape.traces.rollout import Rollout

# Token id to logprob, at one position.
Alternatives = dict[int, float]

_ALSO_TAKEN = ["seed", "stop", "stop_token_ids", "ignore_eos", "min_tokens", "logit_bias", "allowed_token_ids"]
_TAKEN_BY_NEWER = ["bad_words", "structured_outputs"]


def logprob_of(value: float) -> float:
    return -math.inf if value <= -9999 else value


def alternatives_of(top_logprobs: dict[str, float]) -> Alternatives:
    return {_token_id(name): logprob_of(value) for name, value in top_logprobs.items()}


def width_of(rollout: Rollout, top_k: int | None) -> int:
    return min(MAX_LOGPROBS, rollout.top_k if top_k is None else top_k)


def sampling_fields(rollout: Rollout) -> dict[str, Any]:
    fields = {name: value for name in [*NEUTRAL, *_ALSO_TAKEN] if (value := rollout.sampling.get(name)) is not None}
    fields |= {name: value for name in _TAKEN_BY_NEWER if (value := rollout.sampling.get(name))}
    return fields | {"top_k": fields.get("top_k") or -1}


def refuse_any(rollout: Rollout, names: Sequence[str]) -> None:
    if used := [name for name in names if rollout.sampling.get(name)]:
        raise Refused(f"{', '.join(used)} cannot be reproduced over HTTP")


def lacking(server: Server, rollout: Rollout, names: Sequence[str]) -> list[str]:
    """Those of these parameters that the rollout used, and the server would ignore."""
    return [name for name in names if rollout.sampling.get(name) and not server.has(name)]


def reach(server: Server, rollout: Rollout) -> int:
    """How many of the rollout's tokens the server can generate. Offline, V0 goes one past max_model_len."""
    room = server.max_model_len - len(rollout.prompt_token_ids)
    if room < max(1, len(rollout.token_ids) - 1):
        raise Refused("they are longer than the server's max_model_len")
    return min(room, len(rollout.token_ids))


def replayed(
    rollout: Rollout, logprobs: Sequence[float | None], alternatives: Sequence[Alternatives], width: int
) -> Rollout:
    unknown = np.array([value is None for value in logprobs])
    rows = [sorted(row.items(), key=lambda item: -item[1])[:width] for row in alternatives]
    top = np.array([row + [(-1, -math.inf)] * (width - len(row)) for row in rows])
    return rescored(
        rollout,
        logprobs=np.array(logprobs, np.float32),
        unknown=unknown if unknown.any() else None,
        top_ids=top[..., 0] if width else None,
        top_logprobs=top[..., 1] if width else None,
    )


def regenerate(server: Server, rollout: Rollout, top_k: int | None, reporter: Reporter) -> Rollout:
    refuse_any(rollout, [*lacking(server, rollout, _TAKEN_BY_NEWER), "logits_processors"])
    if rollout.sampling.get("seed") is None and rollout.sampling.get("temperature") != 0:
        reporter.not_reproduced("a seed (none was recorded)", rollout.id)
    width = width_of(rollout, top_k)
    # Nothing can be compared past the recorded tokens.
    fields = sampling_fields(rollout) | {"max_tokens": reach(server, rollout), "logprobs": width}
    fields["min_tokens"] = min(fields.get("min_tokens", 0), fields["max_tokens"])
    choice = server.complete(rollout, prompt=rollout.prompt_token_ids.tolist(), **fields)
    found = choice["logprobs"]
    sampled = replace(rollout, token_ids=np.array(list(map(_token_id, found["tokens"])), np.int32), reward=None)
    sampled.finish_reason = choice["finish_reason"]
    tops = [alternatives_of(top or {}) for top in found["top_logprobs"]]
    return replayed(sampled, list(map(logprob_of, found["token_logprobs"])), tops, width)


def _token_id(name: str) -> int:
    return int(name.removeprefix("token_id:"))
