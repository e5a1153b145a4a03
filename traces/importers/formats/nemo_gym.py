"""NeMo Gym's rollouts: each line is an episode, and the items of its response carry the tokens of each model call."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rolltape.traces.engine import Engine
from rolltape.traces.importers.episode import episode_name, turn_name
from rolltape.traces.importers.format import HAS_IMAGES, Dropped, Format, Found, Imported
from rolltape.traces.importers.formats.vllm_api import has_media, request_sampling
from rolltape.traces.importers.record import Record
from rolltape.traces.rollout import Rollout

_ENGINE = Engine()  # the response names only an alias, such as "policy_model"
_NO_TOKENS = "NeMo Gym stored no token ids. Set return_token_id_information: true for its model server"


class NemoGym(Format):
    name = "NeMo Gym"

    def recognises(self, record: Record) -> bool:
        return record.has("responses_create_params", "response") or record.has("generation_token_ids")

    def read(self, record: Record, path: Path) -> Iterator[Found]:
        request = record.child("responses_create_params")
        items = [record, *record.child("response").children("output")]
        calls = [item for item in items if item.items("generation_token_ids")]
        if not calls:
            yield Dropped(_NO_TOKENS)

        task = record.label("_ng_task_index")
        name = episode_name(task, record.label("_ng_rollout_index"))
        sampling = _sampling(request)
        for number, call in enumerate(calls):
            token_ids = call.integers("generation_token_ids")
            rollout = Rollout(
                turn_name(name, number, len(calls)),
                call.integers("prompt_token_ids"),
                token_ids,
                *call.floats("generation_log_probs", len(token_ids)),
                sampling=sampling,
                group=task,
                reward=record.number("reward"),
                unreplayable=HAS_IMAGES if has_media(request, "input") else None,
            )
            yield Imported(rollout, _ENGINE)


def _sampling(request: Record) -> dict[str, Any]:
    """The Responses API has few parameters. Gym takes vLLM's others as JSON text in the metadata."""
    given = request.child("metadata").decoded("extra_body").values.copy()
    given |= {name: request.values[name] for name in ("temperature", "top_p") if request.has(name)}
    if request.has("max_output_tokens"):
        given["max_tokens"] = request.values["max_output_tokens"]
    return request_sampling(request.with_values(given))
