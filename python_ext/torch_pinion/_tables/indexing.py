"""Splits a `HashTensor`'s index into the index of the first dimension, and the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ALL = slice(None)


def first_dimension_error() -> IndexError:
    return IndexError(
        "Cannot unsqueeze 'HashTensor' in the first dimension. Please call `as_tensor()` beforehand"
    )


def split_index(index: Any, ndim: int) -> tuple[Any, tuple[Any, ...]]:
    """The first part is a slice of positions, or else keys. The second has no `...`."""
    entries = list(index) if isinstance(index, tuple) else [index]
    dots = [position for position, entry in enumerate(entries) if entry is ...]
    if len(dots) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if dots:
        at = dots[0]
        named = [entry for entry in entries if entry is not ...]
        # Keys take one dimension, even where the same bools would be a mask elsewhere.
        as_keys = 1 + sum(_dimensions(entry) for entry in named[1:])
        starts_with_keys = len(named) > 0 and named[0] is not None and (at > 0 or as_keys == ndim)
        used = as_keys if starts_with_keys else sum(_dimensions(entry) for entry in named)
        entries = entries[:at] + [_ALL] * max(ndim - used, 0) + entries[at + 1 :]
    if not entries:
        return _ALL, ()
    if entries[0] is None:
        raise first_dimension_error()
    return entries[0], tuple(entries[1:])


def element_indices(rows: Tensor, row_shape: Sequence[int], rest: tuple[Any, ...]) -> list[Tensor]:
    """For each dimension, the indices of the elements that `rest` selects in these rows."""
    shape = (*rows.shape, *row_shape)
    grids = [rows.reshape((*rows.shape, *(1,) * len(row_shape)))] + [
        torch.arange(size, device=rows.device).view(size, *(1,) * (len(row_shape) - 1 - dim))
        for dim, size in enumerate(row_shape)
    ]
    return [grid.expand(shape)[(_ALL,) * rows.dim() + rest] for grid in grids]


def keeps_first_dimension(rest: tuple[Any, ...]) -> bool:
    """Whether `x[:, *rest]` keeps rows first. Non-adjacent array indices move to the front."""
    remaining = [entry for entry in rest if not _is_integer(entry)]
    arrays = [
        position
        for position, entry in enumerate(remaining)
        if entry is not None and not isinstance(entry, slice)
    ]
    return not arrays or arrays[-1] - arrays[0] == len(arrays) - 1


def _is_bool(entry: Any) -> bool:
    if isinstance(entry, Tensor):
        return entry.dtype in (torch.bool, torch.uint8)
    if isinstance(entry, list | tuple):
        return len(entry) > 0 and _is_bool(entry[0])
    return isinstance(entry, bool) or (
        isinstance(entry, np.ndarray | np.generic) and entry.dtype.kind == "b"
    )


def _rank(entry: Any) -> int:
    if isinstance(entry, list | tuple):
        return 1 + (_rank(entry[0]) if entry else 0)
    return entry.ndim if isinstance(entry, Tensor | np.ndarray) else 0


def _is_integer(entry: Any) -> bool:
    return not (entry is None or isinstance(entry, slice) or _is_bool(entry) or _rank(entry) > 0)


def _dimensions(entry: Any) -> int:
    """How many dimensions this entry would consume when indexing a plain tensor."""
    if entry is None:
        return 0
    return _rank(entry) if _is_bool(entry) else 1
