"""Reads a table's values from the containers that keys come in."""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .. import _C, _compat
from .arrow import offers_arrow
from .column import NUMBER, Column
from .containers import read_column
from .key_types import BITS, Encoded


def read_values(data: Any, dtype: torch.dtype | None, device: Any) -> Tensor:
    """Tensors, lists and plain arrays are read as by `torch.as_tensor`.

    A `HashTensor` gives its plain values, as callers index the result by position.
    """
    if isinstance(data, Tensor) and hasattr(type(data), "as_tensor"):
        data = cast(Any, data).as_tensor()
    if not isinstance(data, Tensor | list | tuple | int | float | complex):
        data = _from_container(data, dtype)
    return torch.as_tensor(data, dtype=dtype, device=device)


@_compat.never_traced
def _from_container(data: Any, dtype: torch.dtype | None) -> Any:
    if not (hasattr(data, "__array__") or offers_arrow(data)):
        return list(data) if isinstance(data, Iterable) and not isinstance(data, str) else data
    if isinstance(data, np.generic) or _can_be_borrowed(data):
        return data
    column = read_column(data)
    if column.category not in (NUMBER, None):
        raise TypeError(f"values must be numbers, not {_C.describe_category(column.category)}")
    return _copy_numbers(column, dtype or _common_dtype(column))


def _copy_numbers(column: Column, dtype: torch.dtype) -> Tensor:
    """Copies, because a container's memory may be read-only and a table's values are writable."""
    inexact = dtype.is_floating_point or dtype.is_complex
    values = torch.full(column.shape, torch.nan if inexact else 0, dtype=dtype, device="cpu")
    null = torch.zeros_like(values, dtype=torch.bool) if column.null is None else column.null
    unread = ~null if inexact else torch.ones_like(null)
    for numbers, where, *_ in column.runs:
        where = torch.ones_like(null) if where is None else where
        if not inexact and dtype != torch.bool:  # fractions are cut off, but nothing wraps round
            whole = numbers.trunc() if numbers.is_floating_point() else numbers
            where = cast(Tensor, Encoded(whole, valid=where).cast_exactly(dtype).valid)
        bits = BITS[dtype.itemsize]  # PyTorch has few kernels for unsigned dtypes
        values = numbers.to(dtype).view(bits).where(where, values.view(bits)).view(dtype)
        unread &= ~where
    for position in unread.view(-1).nonzero().view(-1).tolist():
        if not inexact:
            shown = "null" if null.view(-1)[position] else column.describe(position)
            raise ValueError(
                f"the value {shown} at position {position} does not fit {dtype}; pass another "
                "dtype, or change the value"
            )
        values.view(-1)[position] = float(column.at(position))  # a decimal that no float equals
    return values


def _common_dtype(column: Column) -> torch.dtype:
    dtypes = {run.values.dtype for run in column.runs}
    if len(dtypes) == 1:
        return dtypes.pop()
    if any(dtype.is_complex for dtype in dtypes):
        return torch.complex128
    is_whole = dtypes and not any(dtype.is_floating_point for dtype in dtypes)
    return torch.int64 if is_whole else torch.float64


def _can_be_borrowed(array: Any) -> bool:
    if not isinstance(array, np.ndarray) or np.ma.isMaskedArray(array):
        return False
    in_order = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    return array.dtype.kind in "biufc" and array.dtype.isnative and in_order
