"""Tells the engine core where a stop string ended a rollout.

Only the V1 front end sees text. It aborts the request, by which time the core may have sampled tokens that no client
gets. A note rides along with that abort as one more request id; a core that is not recording ignores unknown ids.
"""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from rolltape.recorder.hooks import around, observe
from rolltape.recorder.status import warn

_PREFIX = "rolltape-stop:"


def install() -> None:
    from vllm.v1.engine import core_client
    from vllm.v1.engine.output_processor import OutputProcessor

    if not hasattr(OutputProcessor, "_update_stats_from_finished"):
        warn("on this vLLM, a rollout that a stop string ends is recorded as aborted. Try stop_token_ids.")
        return

    observe(OutputProcessor, "_update_stats_from_finished", before=_note)
    observe(OutputProcessor, "process_outputs", after=_send)
    if hasattr(balancer := getattr(core_client, "DPLBAsyncMPClient", None), "_abort_requests"):
        around(balancer, "abort_requests_async", _route)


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


async def _route(original: Callable[..., Awaitable[None]], balancer: Any, request_ids: list[str]) -> None:
    """The data-parallel balancer drops ids that it does not know, and may have forgotten which engine had these."""
    await original(balancer, request_ids)

    notes = [note for note in request_ids if note.startswith(_PREFIX)]
    for engine in balancer.core_engines if notes and not balancer.resources.engine_dead else ():
        await balancer._abort_requests(notes, engine)
