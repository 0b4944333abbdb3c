"""What stands for a missing key's value, and the values of a table that has none."""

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


def get_positions(
    table: Table, query: Encoded, dtype: torch.dtype, default: Number | None, out: Tensor | None
) -> Tensor:
    """The result of `get` for a table without values."""
    if default is None:
        advice = None if dtype.is_signed else f"{dtype} has no marker for that, so give a default"
        rows = table.find(query, advice)
        result = rows if dtype == torch.int64 else rows.to(dtype)
    elif dtype.is_signed:
        rows = table.find(query)
        result = rows.to(dtype).masked_fill(rows < 0, default)
    else:  # PyTorch has few kernels for unsigned dtypes, so the default goes in as int64 bits
        rows = table.find(query)
        result = rows.masked_fill(rows < 0, (int(default.real) + 2**63) % 2**64 - 2**63).to(dtype)
    if out is None:
        return result
    if (out.dtype, out.device) != (dtype, rows.device) or (out.numel() and out.shape != rows.shape):
        raise ValueError(
            f"get: `out` must be a {dtype} tensor on {rows.device}, "
            f"empty or of shape {tuple(rows.shape)}"
        )
    return (out if out.shape == rows.shape else out.resize_(rows.shape)).copy_(result)
