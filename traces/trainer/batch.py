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
_PER_TOKEN = {"logprobs", "entropies", "engine_logprobs", "rewards"}


@dataclass(frozen=True)
class Logged:
    rollout: Rollout
    engine_logprobs: Array | None
    time: float


def unpad(given: dict[str, Tensor], time: float) -> Iterator[Logged]:
    """`given` holds TrainerLog.add's tensors, by name. Everything is copied."""
    arrays = {name: _as_array(name, tensor) for name, tensor in given.items() if tensor is not None}
    _check(arrays)
    rows, width = arrays["input_ids"].shape
    if "rewards" in arrays and arrays["rewards"].shape[1] == 1:
        arrays["rewards"] = np.broadcast_to(arrays["rewards"], (rows, width))
    # Where each array's first column falls in input_ids.
    shifts = {name: width - array.shape[1] for name, array in arrays.items()}
    generated = np.zeros((rows, width), bool)
    generated[:, shifts["completion_mask"] :] = arrays["completion_mask"]
    for name, shift in shifts.items():
        if generated[:, :shift].any():
            raise RolltapeError(f"{name} has {width - shift} columns, too few to cover completion_mask.")
    for row, columns in _sequences(arrays):
        token_ids = arrays["input_ids"][row, columns].astype(np.int32)
        for span in turns(generated[row, columns]):
            cut = {name: arrays[name][row, columns[span] - shifts[name]] for name in arrays.keys() & _PER_TOKEN}
            rollout = Rollout("", token_ids[: span.start], token_ids[span], cut["logprobs"])
            rollout.entropies = cut.get("entropies")
            rollout.reward = float(cut["rewards"][-1]) if "rewards" in cut else None
            yield Logged(rollout, cut.get("engine_logprobs"), time)


def _sequences(arrays: dict[str, Array]) -> Iterator[tuple[int, Array]]:
    """The row and the columns of each sequence. In a packed row, one starts wherever the position is 0."""
    for row, mask in enumerate(arrays["attention_mask"]):
        columns = mask.nonzero()[0]
        starts = (arrays["position_ids"][row, columns] == 0).nonzero()[0] if "position_ids" in arrays else []
        yield from ((row, part) for part in np.split(columns, starts) if len(part))


def _as_array(name: str, tensor: Tensor) -> Array:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        # numpy has no bfloat16.
        tensor = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    try:
        array = np.asarray(tensor)
    except ValueError as error:
        raise RolltapeError(f"{name} has rows of different lengths. Pad them.") from error
    array = array[:, None] if name == "rewards" and array.ndim == 1 else array
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        found = f"{array.dtype} of {list(array.shape)}"
        raise RolltapeError(f"{name} must be numbers of shape [batch, tokens], not {found}.")
    return array


def _check(arrays: dict[str, Array]) -> None:
    for name in ("input_ids", "attention_mask", "completion_mask", "logprobs"):
        if name not in arrays:
            raise RolltapeError(f"{name} is None, and is needed.")
    rows, width = arrays["input_ids"].shape
    if arrays["input_ids"].dtype.kind not in "iu":
        raise RolltapeError(f"input_ids must be integers, not {arrays['input_ids'].dtype}.")
    for name, array in arrays.items():
        narrowest = width if name in ("attention_mask", "position_ids") else 0
        if len(array) != rows or not narrowest <= array.shape[1] <= width:
            raise RolltapeError(f"{name} has shape {list(array.shape)}, which does not fit input_ids' {[rows, width]}.")
        if name.endswith("mask") and (array != array.astype(bool)).any():
            raise RolltapeError(f"{name} must hold only 0 and 1. Check the order of the arguments.")
