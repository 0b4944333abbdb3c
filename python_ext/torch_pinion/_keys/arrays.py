"""Reads keys from NumPy arrays."""

from typing import Any

import numpy as np
import numpy.typing as npt

from .column import BYTES, DURATION, NUMBER, STR, TIMESTAMP, Column, uniform
from .objects import read_objects

_NAT = np.iinfo(np.int64).min


def read_numpy(array: npt.NDArray[Any], null: npt.NDArray[np.bool_] | None = None) -> Column:
    if np.ma.isMaskedArray(array):
        array, null = np.ma.getdata(array), np.ma.getmaskarray(array)
    kind = array.dtype.kind
    if kind in "biufc" and array.dtype.char not in "gG":
        return uniform(NUMBER, array, null)
    if kind in "mM":
        return _read_times(array, null)
    if array.size == 0 and kind in "SUT":
        ends = np.zeros(array.shape, np.int64)
        return uniform(BYTES if kind == "S" else STR, ends, text=np.zeros(0, np.uint8))
    objects = array if null is None else np.where(null, None, array.astype(object))  # type: ignore[call-overload]
    return read_objects(objects.ravel().tolist(), array.shape, read_numpy)


def _read_times(array: npt.NDArray[Any], null: npt.NDArray[np.bool_] | None) -> Column:
    category = TIMESTAMP if array.dtype.kind == "M" else DURATION
    unit, _ = np.datetime_data(array.dtype)
    if unit in ("Y", "M") and category == DURATION:
        raise TypeError(f"{array.dtype} has no fixed length, so it cannot be a key")
    unit = {"Y": "D", "M": "D", "generic": "s"}.get(unit, unit)
    ticks = array.astype(f"{category}[{unit}]", copy=False).view(np.int64)
    missing = np.asarray(ticks == _NAT)
    return uniform(category, ticks, missing if null is None else np.asarray(missing | null), unit)
