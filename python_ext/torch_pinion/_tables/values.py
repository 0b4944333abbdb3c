"""The default for a missing key, and the values of a table that has none."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._keys.key_types import Encoded
from .table import Table

Number = bool | int | float | complex


def checked_default(default: Any, dtype: torch.dtype) -> Number:
    number = default.item() if isinstance(default, np.generic) else default
    if not isinstance(number, (bool, int, float, complex)):
        raise TypeError(f"get: default must be a number, not {type(default).__name__}")
    if dtype.is_floating_point or dtype.is_complex:
        return number
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if isinstance(number, complex) or not low <= number <= high or number != int(number):
        raise ValueError(f"get: the default {default} does not fit {dtype}")
    return int(number)


def _holds_positions(count: int, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return count - 1 <= 2 / torch.finfo(dtype).eps
    return dtype == torch.int64 or count - 1 <= (
        1 if dtype == torch.bool else torch.iinfo(dtype).max
    )


def check_positions(count: int, dtype: torch.dtype) -> None:
    if not _holds_positions(count, dtype):
        raise ValueError(
            f"a HashTensor without values gives positions, and {dtype} cannot hold every one up "
            f"to {count - 1}; choose a wider dtype"
        )


def get_positions(
    table: Table,
    size: int,
    query: Encoded,
    dtype: torch.dtype,
    default: Number | None,
    out: Tensor | None,
) -> Tensor:
    """The result of `get` for a table without values."""
    needs_default = default is None and not dtype.is_signed
    rows = table.find(
        query, f"{dtype} has no marker for that, so give a default" if needs_default else None
    )
    if not _holds_positions(size, dtype) and rows.numel() > 0:  # only a loaded table can get here
        check_positions(int(rows.max()) + 1, dtype)
    if default is None:
        result = rows if dtype == torch.int64 else rows.to(dtype)
    elif dtype.is_signed:
        result = rows.to(dtype).masked_fill(rows < 0, default)
    else:  # PyTorch has few kernels for unsigned dtypes, so the default goes in as int64 bits
        result = rows.masked_fill(rows < 0, (int(default.real) + 2**63) % 2**64 - 2**63).to(dtype)
    if out is None:
        return result
    if (out.dtype, out.device) != (dtype, rows.device) or (out.numel() and out.shape != rows.shape):
        raise ValueError(
            f"get: `out` must be a {dtype} tensor on {rows.device}, "
            f"empty or of shape {tuple(rows.shape)}"
        )
    return (out if out.shape == rows.shape else out.resize_(rows.shape)).copy_(result)
