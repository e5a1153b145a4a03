"""A trainer's tensors as rows, and where each row falls in its row of input_ids."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rolltape.traces.columns import Array
from rolltape.traces.errors import RolltapeError

# A torch tensor on any device, plain or nested; a numpy array; or a list of rows. torch is never imported.
Tensor: TypeAlias = Any

_REMEDY = (
    "Give each row without padding (a list of rows, or a jagged tensor), or as wide as input_ids. "
    "If it does line up with the last columns of input_ids, pass last_columns=True."
)


@dataclass(frozen=True)
class Field:
    name: str
    rows: list[Array]
    is_unpadded: bool  # known to hold no padding; a matrix may hold some

    @property
    def widths(self) -> Array:
        return np.array([len(row) for row in self.rows], np.int64)


def read_field(name: str, tensor: Tensor, lists_are_unpadded: bool, is_one_row: bool) -> Field:
    """`is_one_row` lets a flat tensor stand for a batch of one."""
    if getattr(tensor, "is_nested", False):
        return Field(name, [_array(name, row, 1) for row in tensor.detach().cpu().unbind()], is_unpadded=True)
    is_list = isinstance(tensor, list | tuple) or (isinstance(tensor, np.ndarray) and tensor.dtype.kind == "O")
    if is_list and all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in tensor):
        rows = [_array(name, row, 1) for row in tensor]
        return Field(name, rows, lists_are_unpadded or len(set(map(len, rows))) > 1)
    tensor = numbers(tensor)
    return Field(name, list(_array(name, [tensor] if is_one_row and np.ndim(tensor) == 1 else tensor, 2)), False)


def numbers(tensor: Tensor) -> Any:
    """A torch tensor as a numpy array; anything else as it is."""
    if not hasattr(tensor, "detach"):
        return tensor
    tensor = tensor.detach().cpu()
    # numpy has no bfloat16.
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def _array(name: str, tensor: Tensor, dimensions: int) -> Array:
    try:
        array = np.asarray(numbers(tensor))
    except ValueError as error:
        raise RolltapeError(f"{name} must be numbers of shape [batch, tokens], and is nested unevenly.") from error
    if array.ndim != dimensions or array.dtype.kind not in "biuf":
        found = f"{'rows of ' * (dimensions == 1)}{array.dtype} of {list(array.shape)}"
        raise RolltapeError(f"{name} must be numbers of shape [batch, tokens], not {found}.")
    return array


class Layout:
    """Places a field by its offsets: the column of input_ids that each row's first entry belongs to.

    A narrower matrix lines up with the last columns. Trainers also pad each field on the right by itself, which gives
    the same shapes, so a matrix is placed only where both readings agree.
    """

    def __init__(self, attended: list[Array], is_packed: bool, mask: Field, last_columns: bool) -> None:
        self._is_packed, self._last_columns, self._mask = is_packed, last_columns, mask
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

    def place(self, field: Field) -> Array:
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

    def _is_padded_left(self, field: Field, offsets: Array) -> bool:
        """Whether every row that input_ids pads on the right starts with as many zeros, and goes on to its end."""
        gaps = self._widths - self._ends
        short = [(field.rows[row], gaps[row]) for row in np.flatnonzero(self._used & (gaps > 0) & (offsets > 1))]
        return bool(short) and all(not values[:gap].any() and values[-1] for values, gap in short)

    def _is_certain(self, offsets: Array) -> bool:
        """Whether the field is laid out as input_ids, as those shifted by one, as the mask, or from each completion."""
        known = [0 * offsets, 0 * offsets + 1, self._mask_offsets, *([] if self._is_packed else [self._firsts])]
        return any((offsets == expected)[self._used].all() for expected in known)

    def _offsets(self, field: Field) -> Array:
        widths = field.widths
        ends = np.where(widths == self._widths, self._widths, self._ends) if field.is_unpadded else self._widths
        for row in np.flatnonzero(widths > ends)[:1]:
            raise RolltapeError(f"{field.name} has {widths[row]} columns in row {row}, and input_ids {ends[row]}.")
        offsets: Array = ends - widths
        return offsets

    def _check_mask(self) -> None:
        firsts, lasts = _bounds(self.generated)
        used, offsets = lasts > 0, self._mask_offsets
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


def _ambiguous(field: Field, widths: Array) -> RolltapeError:
    return RolltapeError(
        f"cannot tell which tokens {field.name} means: it has {field.widths.max()} columns, input_ids has "
        f"{widths.max()}, and either may have been padded by itself. {_REMEDY}"
    )
