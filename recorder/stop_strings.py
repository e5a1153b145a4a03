"""Tells the engine core where a stop string ended a rollout.

Only the V1 front end sees text. It aborts the request, by which time the core may have sampled tokens that no client
gets. A note rides along with that abort as one more request id; a core that is not recording ignores unknown ids.
"""

from collections.abc import Iterator
from typing import Any

from rolltape.recorder.hooks import observe, warn

_PREFIX = "rolltape-stop:"


def install() -> None:
    from vllm.v1.engine.output_processor import OutputProcessor

    if not hasattr(OutputProcessor, "_update_stats_from_finished"):
        warn("on this vLLM, a rollout that a stop string ends is recorded as aborted.")
        return
    observe(OutputProcessor, "_update_stats_from_finished", before=_note)
    observe(OutputProcessor, "process_outputs", after=_send)


def notes_in(request_ids: Any) -> Iterator[tuple[str, int]]:
    """Yields a request's id and the number of tokens that its client received."""
    for note in request_ids if isinstance(request_ids, list) else ():
        length, _, request_id = note.removeprefix(_PREFIX).partition(":")
        if note.startswith(_PREFIX) and length.isdecimal() and len(length) < 9:
            yield request_id, int(length)


def _note(processor: Any, req_state: Any, finish_reason: Any, *_: Any, **__: Any) -> None:
    if str(finish_reason) == "stop" and getattr(req_state.detokenizer, "stop", None):
        note = f"{_PREFIX}{len(req_state.detokenizer.output_token_ids)}:{req_state.request_id}"
        vars(processor).setdefault("rolltape_notes", []).append(note)


def _send(processed: Any, processor: Any, *_: Any, **__: Any) -> None:
    processed.reqs_to_abort.extend(vars(processor).pop("rolltape_notes", ()))
