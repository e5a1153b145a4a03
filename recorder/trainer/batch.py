"""Cuts a trainer's padded or packed tensors into rollouts, which do not know their ids yet."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rolltape.traces.columns import Array
from rolltape.traces.errors import RolltapeError
from rolltape.traces.rollout import Rollout, turns

# A torch tensor on any device, plain or nested; a numpy array; or a list of rows. torch is never imported.
Tensor: TypeAlias = Any

_REMEDY = (
    "Give each row without padding (a list of rows, or a jagged tensor), or as wide as input_ids. "
    "If it does line up with the last columns of input_ids, pass last_columns=True."
)
_PER_TOKEN = ("logprobs", "entropies", "engine_logprobs", "rewards")


@dataclass(frozen=True)
class Batch:
    """As TrainerLog.add takes it. None stands for a tensor that was not given."""

    input_ids: Tensor
    attention_mask: Tensor
    completion_mask: Tensor
    logprobs: Tensor
    entropies: Tensor = None
    engine_logprobs: Tensor = None
    position_ids: Tensor = None
    rewards: Tensor = None
    cu_seqlens: Tensor = None
    last_columns: bool = False


@dataclass(frozen=True)
class Logged:
    rollout: Rollout
    engine_logprobs: Array | None
    time: float


@dataclass(frozen=True)
class _Field:
    """A tensor with an entry for each token, as rows."""

    name: str
    rows: list[Array]
    is_unpadded: bool  # known to hold no padding; a matrix may hold some

    @property
    def widths(self) -> Array:
        return np.array([len(row) for row in self.rows], np.int64)

    @property
    def shape(self) -> str:
        lengths = sorted({min(self.widths, default=0), max(self.widths, default=0)})
        return f"[{len(self.rows)}, {' to '.join(map(str, lengths))}]"


def unpad(batch: Batch, time: float) -> Iterator[Logged]:
    """One rollout for each turn of each sequence. Everything is copied."""
    scores = _scores(batch.rewards)
    fields = _read_fields(batch, with_rewards=scores is None)
    input_ids = fields["input_ids"].rows

    if "attention_mask" in fields:
        attended = [row.astype(bool) for row in fields["attention_mask"].rows]
    else:
        attended = [np.ones(len(row), bool) for row in input_ids]
    sequences = list(_sequences(attended, fields.get("position_ids"), batch.cu_seqlens))
    rows = [row for row, _ in sequences]

    is_packed = len(rows) > len(set(rows))
    layout = _Layout(attended, is_packed, fields["completion_mask"], batch.last_columns)
    offsets = {name: layout.place(fields[name]) for name in _PER_TOKEN if name in fields}
    rewards = _by_sequence(scores, rows, len(input_ids))

    for (row, columns), reward in zip(sequences, rewards, strict=True):
        token_ids = input_ids[row][columns].astype(np.int32)
        for span in turns(layout.generated[row][columns]):
            cut = {name: fields[name].rows[row][columns[span] - offset[row]] for name, offset in offsets.items()}
            rollout = Rollout("", token_ids[: span.start], token_ids[span], cut["logprobs"])
            rollout.entropies = cut.get("entropies")
            rollout.reward = float(cut["rewards"][-1]) if "rewards" in cut else reward
            yield Logged(rollout, cut.get("engine_logprobs"), time)


def _read_fields(batch: Batch, with_rewards: bool) -> dict[str, _Field]:
    """The tensors that have an entry for each token, by name, once they are known to fit together."""
    names = [
        "input_ids",
        "attention_mask",
        "completion_mask",
        "logprobs",
        "entropies",
        "engine_logprobs",
        "position_ids",
    ]
    names += ["rewards"] if with_rewards else []
    fields = {name: _read_field(name, batch) for name in names if getattr(batch, name) is not None}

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
            raise RolltapeError(f"{name} has shape {field.shape}, which does not fit input_ids' {input_ids.shape}.")
        if name.endswith("mask") and any((row != row.astype(bool)).any() for row in field.rows):
            raise RolltapeError(f"{name} must hold only 0 and 1. Check the order of the arguments.")
    return fields


def _read_field(name: str, batch: Batch) -> _Field:
    tensor = getattr(batch, name)
    if getattr(tensor, "is_nested", False):
        return _Field(name, [_array(name, row, 1) for row in tensor.detach().cpu().unbind()], is_unpadded=True)

    is_list = isinstance(tensor, list | tuple) or (isinstance(tensor, np.ndarray) and tensor.dtype.kind == "O")
    if is_list and all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in tensor):
        rows = [_array(name, row, 1) for row in tensor]
        is_ragged = len(set(map(len, rows))) > 1
        return _Field(name, rows, is_unpadded=is_ragged or batch.attention_mask is None)

    tensor = _numbers(tensor)
    # Where sequences are packed, a flat tensor stands for a batch of one row.
    may_be_packed = batch.cu_seqlens is not None or batch.position_ids is not None
    if may_be_packed and np.ndim(tensor) == 1:
        tensor = [tensor]
    return _Field(name, list(_array(name, tensor, 2)), is_unpadded=False)


def _numbers(tensor: Tensor) -> Any:
    """A torch tensor as a numpy array; anything else as it is."""
    if not hasattr(tensor, "detach"):
        return tensor
    tensor = tensor.detach().cpu()
    # numpy has no bfloat16.
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def _array(name: str, tensor: Tensor, dimensions: int) -> Array:
    try:
        array = np.asarray(_numbers(tensor))
    except ValueError as error:
        raise RolltapeError(f"{name} must be numbers of shape [batch, tokens], and is nested unevenly.") from error
    if array.ndim != dimensions or array.dtype.kind not in "biuf":
        found = f"{'rows of ' * (dimensions == 1)}{array.dtype} of {list(array.shape)}"
        raise RolltapeError(f"{name} must be numbers of shape [batch, tokens], not {found}.")
    return array


def _scores(rewards: Tensor | None) -> list[float] | None:
    """The rewards, unless they are given token by token."""
    if rewards is None or getattr(rewards, "is_nested", False):
        return None
    rewards = _numbers(rewards)
    if not hasattr(rewards, "__len__") or getattr(rewards, "ndim", 1) == 0:
        raise RolltapeError("rewards must hold a value for each row, not one number.")

    each = [np.asarray(_numbers(reward)) for reward in rewards]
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
    attended: list[Array], position_ids: _Field | None, boundaries: Tensor | None
) -> Iterator[tuple[int, Array]]:
    """The row and the columns of each sequence. In a packed row, one starts wherever the position is 0."""
    if boundaries is not None:
        boundaries = np.asarray(_numbers(boundaries))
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


class _Layout:
    """Places a field by its offsets: the column of input_ids that each row's first entry belongs to.

    A narrower matrix lines up with the last columns. Trainers also pad each field on the right by itself, which gives
    the same shapes, so a matrix is placed only where both readings agree.
    """

    def __init__(self, attended: list[Array], is_packed: bool, mask: _Field, last_columns: bool) -> None:
        self._is_packed = is_packed
        self._last_columns = last_columns
        self._mask = mask
        self._widths = np.array([len(row) for row in attended], np.int64)
        self._starts, self._ends = _bounds(attended)

        self._mask_offsets = self._offsets(mask)
        self.generated = [np.zeros(width, bool) for width in self._widths]
        for generated, flags, offset in zip(self.generated, mask.rows, self._mask_offsets, strict=True):
            generated[offset : offset + len(flags)] = flags
        self._check_mask()

        for generated, is_token in zip(self.generated, attended, strict=True):
            generated &= is_token
        self._firsts, lasts = _bounds(self.generated)
        self._used = lasts > 0
        for row in np.flatnonzero(self._used & (self._firsts == self._starts) & (not is_packed))[:1]:
            raise RolltapeError(
                f"completion_mask leaves row {row} no prompt. input_ids must hold the prompts too, and a mask that is "
                "as wide as input_ids must be 0 over them."
            )

    def place(self, field: _Field) -> Array:
        offsets = self._offsets(field)
        for row in np.flatnonzero(self._used & (offsets > self._firsts))[:1]:
            raise RolltapeError(
                f"{field.name} has {len(field.rows[row])} columns, too few to cover completion_mask in row {row}."
            )

        if self._last_columns or field.is_unpadded:
            return offsets
        if not self._is_certain(offsets) or (field.name == "logprobs" and self._is_padded_left(field, offsets)):
            raise _ambiguous(field, self._widths)
        return offsets

    def _is_padded_left(self, field: _Field, offsets: Array) -> bool:
        """Whether every row that input_ids pads on the right starts with as many zeros, and goes on to its end."""
        gaps = self._widths - self._ends
        short = [(field.rows[row], gaps[row]) for row in np.flatnonzero(self._used & (gaps > 0) & (offsets > 1))]
        return bool(short) and all(not values[:gap].any() and values[-1] for values, gap in short)

    def _is_certain(self, offsets: Array) -> bool:
        """Whether the field is laid out as input_ids, as those shifted by one, as the mask, or from each completion."""
        known = [0 * offsets, 0 * offsets + 1, self._mask_offsets, *([] if self._is_packed else [self._firsts])]
        return any((offsets == expected)[self._used].all() for expected in known)

    def _offsets(self, field: _Field) -> Array:
        widths = field.widths
        ends = np.where(widths == self._widths, self._widths, self._ends) if field.is_unpadded else self._widths
        for row in np.flatnonzero(widths > ends)[:1]:
            raise RolltapeError(f"{field.name} has {widths[row]} columns in row {row}, and input_ids {ends[row]}.")
        offsets: Array = ends - widths
        return offsets

    def _check_mask(self) -> None:
        firsts, lasts = _bounds(self.generated)
        used = lasts > 0
        offsets = self._mask_offsets
        if self._last_columns or not offsets[used].any():
            return

        # A mask of the completions alone would start with a 1, so this one covers the prompts too.
        is_shifted = (offsets == 1)[used].all() and (firsts > 1)[used].all()
        if self._is_packed:
            is_certain = bool((offsets == 1)[used].all())
        else:
            is_padded_right = (self._ends < self._widths).any()
            is_padded_around = is_padded_right and self._starts.any()
            fits = (lasts <= self._ends)[used].all()
            # Padding on the right follows completions that all start in one column.
            agrees = (lasts == self._ends)[used].all() and (not is_padded_right or (firsts == offsets)[used].all())
            is_certain = bool(self._mask.is_unpadded or is_shifted or agrees or (is_padded_around and fits))
        if not is_certain:
            raise _ambiguous(self._mask, self._widths)


def _bounds(masks: list[Array]) -> tuple[Array, Array]:
    """The first column that is set in each row, and the one after the last; 0 and 0 where none is."""
    bounds = [(row.argmax(), len(row) - row[::-1].argmax()) if row.any() else (0, 0) for row in masks]
    firsts, ends = np.array(bounds, np.int64).reshape(-1, 2).T
    return firsts, ends


def _ambiguous(field: _Field, widths: Array) -> RolltapeError:
    return RolltapeError(
        f"cannot tell which tokens {field.name} means: it has {field.widths.max()} columns, input_ids has "
        f"{widths.max()}, and either may have been padded by itself. {_REMEDY}"
    )
