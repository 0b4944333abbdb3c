"""Keys from any container, read without loss but not yet fitted to a table."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .. import _C

NUMBER, STR, BYTES, UUID = "number", "str", "bytes", "uuid"
TIMESTAMP, DURATION = "datetime64", "timedelta64"

# Keys of different families are never equal.
FAMILY_NAMES = {
    NUMBER: "numbers",
    STR: "strings",
    BYTES: "bytes",
    UUID: "UUIDs",
    TIMESTAMP: "timestamps",
    DURATION: "durations",
}


class Origin(enum.Enum):
    TYPED = enum.auto()
    PYTHON_FLOAT = enum.auto()  # takes the dtype of a float table
    HUGE_INTEGER = enum.auto()  # beyond 64 bits, and held as the float that equals it


class Run(NamedTuple):
    """The elements of a column that share a dtype. Both tensors have the column's shape."""

    values: Tensor  # numbers, ticks of `unit`, or the ends of strings
    where: Tensor | None = None  # None is everywhere
    unit: str = ""
    origin: Origin = Origin.TYPED


class Column(NamedTuple):
    family: str | None  # None if no element tells
    shape: tuple[int, ...]
    runs: list[Run]  # a null, or a number that no dtype holds, is in none
    null: Tensor | None = None
    text: Tensor | None = None

    def take(self, positions: npt.NDArray[np.integer[Any]]) -> Column:
        """The elements of a vector at `positions`, where -1 is a null."""
        null = borrow(positions < 0)
        if self.shape == (0,):
            return Column(None, positions.shape, [], null)
        picks = borrow(np.maximum(positions, 0).astype(np.int64, copy=False))
        if self.null is not None:
            null = null | self.null[picks]
        runs, text = [], None
        for run in self.runs:
            values, text = _C.take(run.values, self.text, picks)
            where = ~null if run.where is None else run.where[picks] & ~null
            runs.append(run._replace(values=values, where=where))
        return Column(self.family, positions.shape, runs, null, text)


def uniform(
    family: str,
    values: npt.NDArray[Any],
    null: npt.NDArray[np.bool_] | None = None,
    unit: str = "",
    text: npt.NDArray[np.uint8] | None = None,
) -> Column:
    """A column of one run."""
    mask = borrow(null) if null is not None and null.any() else None
    run = Run(borrow(values), None if mask is None else ~mask, unit)
    return Column(family, values.shape, [run], mask, None if text is None else borrow(text))


class _Writable:
    """An array without its read-only flag, of which PyTorch warns. Nothing writes to it."""

    def __init__(self, array: npt.NDArray[Any]) -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def borrow(array: npt.NDArray[Any]) -> Tensor:
    """A tensor for reading, which shares the array's memory if it can."""
    native = np.dtype(f"{array.dtype.kind}{array.dtype.itemsize}")
    array = np.require(array, native, ["C", "A", "E"]).view(native)
    if array.size == 0 or min(array.strides, default=0) < 0:  # NumPy ignores those of length 1
        array = array.copy()
    elif not array.flags.writeable:
        array = np.asarray(_Writable(array))
    return torch.from_numpy(array)


def first_true(mask: Tensor) -> int | None:
    """A flat position."""
    found = mask.reshape(-1).nonzero()
    return int(found[0]) if len(found) > 0 else None
