"""Keys from any container, read without loss but not yet converted to a table's key type."""

from __future__ import annotations

import bisect
import decimal
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .. import _C

NUMBER, STR, BYTES, UUID = "number", "str", "bytes", "uuid"
TIMESTAMP, DURATION = "datetime64", "timedelta64"
_CATEGORIES = [NUMBER, STR, BYTES, UUID, TIMESTAMP, DURATION]

_LONGEST_SHOWN = 60

Origin = _C.Origin


class Run(NamedTuple):
    """The elements of a column that share a type. See ops/hash/columns.h, also for `Column`."""

    values: Tensor
    where: Tensor | None = None
    unit: str = ""
    origin: Origin = Origin.TYPED


class Column(NamedTuple):
    category: str | None
    shape: tuple[int, ...]
    runs: list[Run]
    null: Tensor | None = None
    text: Tensor | None = None
    element: Callable[[int], Any] | None = None  # the user's own object at a flat position

    @property
    def native(self) -> _C.Column:
        category = self.category or ""
        runs = [
            _C.Run(values, where, f"{category}[{unit}]" if unit else category, origin)
            for values, where, unit, origin in self.runs
        ]
        return _C.Column(category, self.shape, runs, self.null, self.text, self.describe)

    def at(self, position: int) -> Any:
        """The number or time at a flat position."""
        if self.element is not None:
            return self.element(position)
        run = next(run for run in self.runs if run.where is None or run.where.view(-1)[position])
        key = run.values.reshape(-1)[position].item()
        return np.int64(int(key.real)).view(f"{self.category}[{run.unit}]") if run.unit else key

    def describe(self, position: int) -> str:
        return shown(self.at(position))

    def reshape(self, shape: tuple[int, ...]) -> Column:
        def fit(mask: Tensor | None) -> Tensor | None:
            return None if mask is None else mask.reshape(shape)

        runs = [Run(run.values.reshape(shape), fit(run.where), *run[2:]) for run in self.runs]
        return self._replace(shape=shape, runs=runs, null=fit(self.null))

    def take(self, positions: npt.NDArray[np.integer[Any]]) -> Column:
        """The elements at these flat positions, where -1 gives a null."""
        null = borrow(positions < 0)
        if 0 in self.shape:
            return Column(None, positions.shape, [], null)
        picks = borrow(np.maximum(positions, 0).astype(np.int64, copy=False))
        if self.null is not None:
            null = null | self.null.take(picks)
        runs, text = [], None
        for run in self.runs:
            taken = _C.Keys(run.values, self.text).take(picks)
            values, text = taken.items, taken.text
            where = ~null if run.where is None else run.where.take(picks) & ~null
            runs.append(run._replace(values=values.view(picks.shape), where=where))
        return Column(
            self.category, positions.shape, runs, null, text, lambda at: self.at(positions.item(at))
        )


def common_category(categories: Iterable[str | None]) -> str | None:
    found = sorted(set(filter(None, categories)), key=_CATEGORIES.index)
    if len(found) > 1:
        first, second = map(_C.describe_category, found[:2])
        raise TypeError(f"keys must be of one kind, but these mix {first} and {second}")
    return found[0] if found else None


def concatenate(columns: list[Column]) -> Column:
    """Joins columns along their first dimension. Each element keeps its own dtype."""
    columns = [column for column in columns if column.shape[0] > 0] or columns[:1]
    if len(columns) == 1:
        return columns[0]
    if len({column.shape[1:] for column in columns}) > 1:
        raise ValueError("nested keys must have the same length in each dimension")
    if any(column.category not in (NUMBER, None) for column in columns):
        columns = [_nans_as_nulls(column) for column in columns]
    category = common_category(column.category for column in columns)
    starts = [0, *itertools.accumulate(math.prod(column.shape) for column in columns)]
    shape = sum(column.shape[0] for column in columns), *columns[0].shape[1:]
    null, texts, text_end = np.zeros(starts[-1], bool), [], 0
    merged: dict[tuple[np.dtype[Any], str, Origin], tuple[npt.NDArray[Any], ...]] = {}
    for column, span in zip(columns, map(slice, starts, starts[1:]), strict=True):
        if column.null is not None:
            null[span] = column.null.numpy().ravel()
        for run in column.runs:
            own = run.values.numpy().ravel()
            if (key := (own.dtype, run.unit, run.origin)) not in merged:
                merged[key] = np.zeros(len(null), own.dtype), np.zeros_like(null)
            values, where = merged[key][0][span], merged[key][1][span]
            np.copyto(values, own, where=~where if where.any() else True)
            where |= True if run.where is None else run.where.numpy().ravel()
        if column.text is not None:
            texts.append(column.text)
            values += text_end
            text_end += column.text.numel()
    runs = []
    for (_, unit, origin), (values, where) in merged.items():
        if texts and null.any():  # null-only columns have no end offsets, so fill them forward
            np.maximum.accumulate(values, out=values)
        runs.append(Run(borrow(values), None if where.all() else borrow(where), unit, origin))

    def element(position: int) -> Any:
        index = bisect.bisect(starts, position) - 1
        return columns[index].at(position - starts[index])

    text = torch.cat(texts) if texts else None
    return Column(category, (), runs, borrow(null) if null.any() else None, text, element).reshape(
        shape
    )


def side_by_side(columns: list[Column], rows: int) -> Column:
    """A frame: the columns become the second dimension."""
    if rows == 0 or not columns:
        return Column(None, (rows, len(columns)), [])
    order = np.arange(len(columns) * math.prod(columns[0].shape))
    return concatenate(columns).take(order.reshape(-1, *columns[0].shape).swapaxes(0, 1))


def _nans_as_nulls(column: Column) -> Column:
    """pandas holds strings or times that are all missing as NaN."""
    if column.category == NUMBER and all(run.values.isnan().all() for run in column.runs):
        return Column(None, column.shape, [], borrow(np.ones(column.shape, bool)))
    return column


def shown(key: Any) -> str:
    """A key for a message, shortened if it is long."""
    if isinstance(key, str | bytes):
        return repr(key[:_LONGEST_SHOWN]) + (
            f"... (length {len(key)})" * (len(key) > _LONGEST_SHOWN)
        )
    if isinstance(key, int) and abs(key) >= 10**_LONGEST_SHOWN:  # str() refuses the largest
        return f"{decimal.Decimal(key):.6e}"
    text = f"{key}"
    return text[:_LONGEST_SHOWN] + "..." * (len(text) > _LONGEST_SHOWN)


def uniform(
    category: str,
    values: npt.NDArray[Any],
    null: npt.NDArray[np.bool_] | None = None,
    unit: str = "",
    text: npt.NDArray[np.uint8] | None = None,
) -> Column:
    """A column of one run."""
    mask = borrow(null) if null is not None and null.any() else None
    run = Run(borrow(values), None if mask is None else ~mask, unit)
    return Column(category, values.shape, [run], mask, None if text is None else borrow(text))


class _Writable:
    """Hides an array's read-only flag, which PyTorch warns about. Nothing writes to the array."""

    def __init__(self, array: npt.NDArray[Any]) -> None:
        self.array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def borrow(array: npt.NDArray[Any]) -> Tensor:
    """A tensor for reading, which shares the array's memory if it can."""
    native = np.dtype(f"{array.dtype.kind}{array.dtype.itemsize}")
    array = np.require(array, native, ["C", "A", "E"]).view(native)
    if array.size == 0 or min(array.strides, default=0) < 0:  # possible in dimensions of length 1
        array = array.copy()
    elif not array.flags.writeable:
        array = np.asarray(_Writable(array))
    return torch.from_numpy(array)


def first_true(mask: Tensor) -> int | None:
    """The flat position of the first true element, or None."""
    found = mask.reshape(-1).nonzero()
    return int(found[0]) if len(found) > 0 else None
