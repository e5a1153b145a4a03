"""A trainer's batch as rollouts, which do not know their ids yet."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rolltape.traces.columns import Array
from rolltape.traces.errors import RolltapeError
from rolltape.traces.rollout import Rollout
from rolltape.traces.trainer.layout import Field, Layout, Tensor, numbers, read_field
from rolltape.traces.turns import turns

_PER_TOKEN = ("logprobs", "entropies", "engine_logprobs", "rewards")


@dataclass(frozen=True)
class Logged:
    rollout: Rollout
    engine_logprobs: Array | None
    time: float


def unpad(given: dict[str, Tensor], last_columns: bool, time: float) -> Iterator[Logged]:
    """`given` holds TrainerLog.add's tensors, by name. Everything is copied."""
    given = {name: tensor for name, tensor in given.items() if tensor is not None}
    boundaries, scores = given.pop("cu_seqlens", None), _scores(given.get("rewards"))
    if scores is not None:
        del given["rewards"]
    is_one_row = boundaries is not None or "position_ids" in given
    fields = {name: read_field(name, given[name], "attention_mask" not in given, is_one_row) for name in given}
    _check(fields)

    input_ids = fields["input_ids"].rows
    attended = [row.astype(bool) for row in fields["attention_mask"].rows] if "attention_mask" in fields else None
    attended = attended or [np.ones(len(row), bool) for row in input_ids]
    sequences = list(_sequences(attended, fields.get("position_ids"), boundaries))
    is_packed = len(sequences) > len({row for row, _ in sequences})
    layout = Layout(attended, is_packed, fields["completion_mask"], last_columns)
    offsets = {name: layout.place(fields[name]) for name in _PER_TOKEN if name in fields}
    rewards = _by_sequence(scores, [row for row, _ in sequences], len(input_ids))

    for (row, columns), reward in zip(sequences, rewards, strict=True):
        token_ids = input_ids[row][columns].astype(np.int32)
        for span in turns(layout.generated[row][columns]):
            cut = {name: fields[name].rows[row][columns[span] - offset[row]] for name, offset in offsets.items()}
            rollout = Rollout("", token_ids[: span.start], token_ids[span], cut["logprobs"])
            rollout.entropies = cut.get("entropies")
            rollout.reward = float(cut["rewards"][-1]) if "rewards" in cut else reward
            yield Logged(rollout, cut.get("engine_logprobs"), time)


def _scores(rewards: Tensor | None) -> list[float] | None:
    """The rewards, unless they are given token by token."""
    if rewards is None or getattr(rewards, "is_nested", False):
        return None
    rewards = numbers(rewards)
    if not hasattr(rewards, "__len__") or getattr(rewards, "ndim", 1) == 0:
        raise RolltapeError("rewards must hold a value for each row, not one number.")
    each = [np.asarray(numbers(reward)) for reward in rewards]
    if all(reward.size == 1 and reward.dtype.kind in "biuf" for reward in each):
        return [float(reward.item()) for reward in each]
    return None


def _by_sequence(scores: list[float] | None, rows: list[int], row_count: int) -> list[float] | list[None]:
    if scores is None:
        return [None] * len(rows)
    if len(scores) == row_count:
        return [scores[row] for row in rows]
    if len(scores) != len(rows):
        raise RolltapeError(f"rewards has shape [{len(scores)}], and the batch holds {len(rows)} sequences.")
    return scores


def _sequences(
    attended: list[Array], position_ids: Field | None, boundaries: Tensor | None
) -> Iterator[tuple[int, Array]]:
    """The row and the columns of each sequence. In a packed row, one starts wherever the position is 0."""
    if boundaries is not None:
        boundaries = np.asarray(numbers(boundaries))
        is_list = boundaries.ndim == 1 and boundaries.dtype.kind in "iu" and len(boundaries) > 1
        rises = is_list and boundaries[0] == 0 and (boundaries[1:] >= boundaries[:-1]).all()
        if len(attended) != 1 or not rises or boundaries[-1] > len(attended[0]):
            raise RolltapeError("cu_seqlens must rise from 0 to at most the length of input_ids, which is one row.")
    for row, mask in enumerate(attended):
        columns = mask.nonzero()[0]
        if boundaries is not None:
            parts = np.split(columns, np.searchsorted(columns, boundaries))[:-1]
        elif position_ids:
            parts = np.split(columns, (position_ids.rows[row][columns] == 0).nonzero()[0])
        else:
            parts = [columns]
        yield from ((row, part) for part in parts if len(part))


def _check(fields: dict[str, Field]) -> None:
    for name in ("input_ids", "completion_mask", "logprobs"):
        if name not in fields:
            raise RolltapeError(f"{name} is None, and is needed.")
    input_ids = fields["input_ids"]
    for row in input_ids.rows:
        if len(row) and row.dtype.kind not in "iu":
            raise RolltapeError(f"input_ids must be integers, not {row.dtype}.")

    for name, field in fields.items():
        is_as_wide = name not in ("attention_mask", "position_ids") or np.array_equal(field.widths, input_ids.widths)
        if len(field.rows) != len(input_ids.rows) or not is_as_wide:
            raise RolltapeError(f"{name} has shape {_shape(field)}, which does not fit input_ids' {_shape(input_ids)}.")
        if name.endswith("mask") and any((row != row.astype(bool)).any() for row in field.rows):
            raise RolltapeError(f"{name} must hold only 0 and 1. Check the order of the arguments.")


def _shape(field: Field) -> str:
    lengths = sorted({min(field.widths, default=0), max(field.widths, default=0)})
    return f"[{len(field.rows)}, {' to '.join(map(str, lengths))}]"
