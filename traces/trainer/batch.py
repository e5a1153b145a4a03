"""A trainer's padded batch as rollouts, which do not know their ids yet."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rolltape.traces.columns import Array
from rolltape.traces.errors import RolltapeError
from rolltape.traces.rollout import Rollout
from rolltape.traces.turns import turns

# A torch tensor on any device, a numpy array or nested lists. torch is never imported.
Tensor: TypeAlias = Any


@dataclass(frozen=True)
class Logged:
    rollout: Rollout
    engine_logprobs: Array | None
    time: float


def as_array(name: str, tensor: Tensor, dimensions: int) -> Array:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        # numpy has no bfloat16.
        tensor = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    try:
        array = np.asarray(tensor)
    except ValueError as error:
        raise RolltapeError(f"{name} has rows of different lengths. Pad them.") from error
    if array.ndim != dimensions or array.dtype.kind not in "biuf":
        wanted = "[batch, tokens]" if dimensions == 2 else "[batch]"
        raise RolltapeError(f"{name} must be numbers of shape {wanted}, not {array.dtype} of {list(array.shape)}.")
    return array


def unpad(given: dict[str, Tensor], rewards: Tensor | None, time: float) -> Iterator[Logged]:
    """`given` holds TrainerLog.add's arguments of shape [batch, tokens], by name. Everything is copied."""
    arrays = {name: as_array(name, tensor, 2) for name, tensor in given.items() if tensor is not None}
    _check(arrays)
    rows, width = arrays["input_ids"].shape
    scores = None if rewards is None else as_array("rewards", rewards, 1).astype(float).tolist()
    if scores is not None and len(scores) != rows:
        raise RolltapeError(f"rewards has {len(scores)} entries for {rows} rows of input_ids.")
    # Where each array's first column falls in input_ids.
    shifts = {name: width - array.shape[1] for name, array in arrays.items()}
    generated = np.zeros((rows, width), bool)
    generated[:, shifts["completion_mask"] :] = arrays["completion_mask"]
    for name in arrays.keys() - {"input_ids", "attention_mask"}:
        if generated[:, : shifts[name]].any():
            raise RolltapeError(f"{name} has {width - shifts[name]} columns, too few to cover completion_mask.")
    for row in range(rows):
        real = arrays["attention_mask"][row].nonzero()[0]
        token_ids = arrays["input_ids"][row, real].astype(np.int32)
        for span in turns(generated[row, real]):
            values = {
                name: arrays[name][row, real[span] - shifts[name]].astype(np.float32)
                for name in arrays.keys() & {"logprobs", "entropies", "engine_logprobs"}
            }
            rollout = Rollout("", token_ids[: span.start], token_ids[span], values["logprobs"])
            rollout.entropies, rollout.reward = values.get("entropies"), scores[row] if scores else None
            yield Logged(rollout, values.get("engine_logprobs"), time)


def _check(arrays: dict[str, Array]) -> None:
    for name in ("input_ids", "attention_mask", "completion_mask", "logprobs"):
        if name not in arrays:
            raise RolltapeError(f"{name} is None, and is needed.")
    rows, width = arrays["input_ids"].shape
    if arrays["input_ids"].dtype.kind not in "iu":
        raise RolltapeError(f"input_ids must be integers, not {arrays['input_ids'].dtype}.")
    for name, array in arrays.items():
        if len(array) != rows or array.shape[1] > width or (name == "attention_mask" and array.shape[1] < width):
            raise RolltapeError(f"{name} has shape {list(array.shape)}, which does not fit input_ids' {[rows, width]}.")
        if name.endswith("mask") and (array != array.astype(bool)).any():
            raise RolltapeError(f"{name} must hold only 0 and 1. Check the order of the arguments.")
