"""Reads keys that are Python objects."""

import datetime
import decimal
import math
import numbers
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .. import _C
from .column import (
    BYTES,
    DURATION,
    NUMBER,
    STR,
    TIMESTAMP,
    UUID,
    Column,
    Origin,
    Run,
    borrow,
    common_category,
    shown,
)

# The values of `Tag` in bindings.h.
_NULL, _INT, _UNSIGNED, _FLOAT, _TIMESTAMP, _DURATION, _STR, _BYTES, _UUID, _OTHER = range(10)

# For each tag: the category, the dtype of its 64 bits, and the other fields of its run.
_RUNS: dict[int, tuple[str, type | None, dict[str, Any]]] = {
    _INT: (NUMBER, np.int64, {}),
    _UNSIGNED: (NUMBER, np.uint64, {}),
    _FLOAT: (NUMBER, np.float64, {"origin": Origin.PYTHON_FLOAT}),
    _TIMESTAMP: (TIMESTAMP, np.int64, {"unit": "us"}),
    _DURATION: (DURATION, np.int64, {"unit": "us"}),
    _STR: (STR, None, {}),
    _BYTES: (BYTES, None, {}),
    _UUID: (UUID, None, {}),
}

ReadArray = Callable[[npt.NDArray[Any]], Column]


def read_uniform(
    objects: Sequence[Any], shape: tuple[int, ...], category: str
) -> tuple[Tensor, Tensor | None] | None:
    """Items and text if all objects are int64 (for NUMBER) or strings (for STR). Else None."""
    if not objects or (category, type(objects[0])) not in ((NUMBER, int), (STR, str)):
        return None
    seen, _, bits, ends, text = _C.scan_objects(tuple(objects), uuid.UUID, decimal.Decimal)
    if seen == 1 << _INT:
        return torch.from_numpy(np.ndarray(shape, np.int64, bits)), None
    if seen == 1 << _STR:
        items = torch.from_numpy(np.ndarray(shape, np.int64, ends))
        return items, torch.from_numpy(np.ndarray(len(text), np.uint8, text))
    return None


def read_objects(objects: Sequence[Any], shape: tuple[int, ...], read_array: ReadArray) -> Column:
    """`objects` is flat. Those that have a NumPy dtype are left to `read_array`."""
    _, tags, bits, ends, text = _C.scan_objects(tuple(objects), uuid.UUID, decimal.Decimal)
    tag_array = np.frombuffer(tags, np.uint8).reshape(shape)
    return read_tagged(tag_array, bits, objects.__getitem__, read_array, ends, text)


def read_tagged(
    tags: npt.NDArray[np.uint8],
    bits: Any,
    element: Callable[[int], Any],
    read_array: ReadArray,
    ends: Any = b"",
    text_bytes: Any = b"",
) -> Column:
    """Builds a column from the buffers of `scan_objects`. `element` fetches `_OTHER` objects."""
    shape = tags.shape
    seen = int(np.bitwise_or.reduce(np.left_shift(1, tags, dtype=np.uint16), axis=None))
    mixed = seen.bit_count() > 1
    null = tags == _NULL if seen & (1 << _NULL | 1 << _OTHER) else None
    runs: list[tuple[str, Run]] = []
    for tag, (category, dtype, fields) in _RUNS.items():
        if seen & (1 << tag):
            values: npt.NDArray[Any] = np.frombuffer(
                ends if dtype is None else bits, dtype or np.int64
            )
            where = borrow(np.asarray(tags == tag)) if mixed else None
            runs.append((category, Run(borrow(values.reshape(shape)), where, **fields)))
    categories = {category for category, _ in runs}
    if seen & (1 << _OTHER):
        for column in _read_others(element, np.flatnonzero(tags == _OTHER), shape, read_array):
            categories |= {column.category} if column.category else set()
            runs += [(column.category, run) for run in column.runs if column.category]
            if column.null is not None:
                null = null | column.null.numpy()

    if len(categories) > 1 and NUMBER in categories:
        # pandas writes NaN for a missing string or timestamp.
        nan = np.asarray((tags == _FLOAT) & np.isnan(np.frombuffer(bits).reshape(shape)))
        numeric = [run.where for category, run in runs if category == NUMBER]
        if len(numeric) == 1 and numeric[0] is not None and numeric[0].equal(borrow(nan)):
            categories.remove(NUMBER)
            null = nan if null is None else null | nan
    return Column(
        common_category(categories),
        shape,
        [run for category, run in runs if category in categories],
        None if null is None else borrow(np.asarray(null)),
        borrow(np.frombuffer(text_bytes, np.uint8)) if categories & {STR, BYTES, UUID} else None,
        element,
    )


def _read_others(
    element: Callable[[int], Any],
    positions: npt.NDArray[np.intp],
    shape: tuple[int, ...],
    read_array: ReadArray,
) -> list[Column]:
    """One column for each dtype among the objects at `positions`."""
    groups: dict[tuple[np.dtype[Any], Origin], dict[int, Any]] = defaultdict(dict)
    columns = []
    for position in positions.tolist():
        scalar, origin = _as_scalar(element(position), position)
        if scalar is None:
            columns.append(Column(NUMBER, shape, []))
        else:
            groups[scalar.dtype, origin][position] = scalar
    for (dtype, origin), scalars in groups.items():
        array, member = np.zeros(math.prod(shape), dtype), np.zeros(math.prod(shape), bool)
        array[list(scalars)], member[list(scalars)] = list(scalars.values()), True
        column, where = read_array(array.reshape(shape)), borrow(member.reshape(shape))
        runs = [
            run._replace(where=where if run.where is None else where & run.where, origin=origin)
            for run in column.runs
        ]
        columns.append(column._replace(runs=runs))
    return columns


def _as_scalar(key: Any, position: int) -> tuple[np.generic | None, Origin]:
    """A NumPy scalar of the same value, or None for a number that no dtype holds."""
    if isinstance(key, Tensor | np.ndarray) and key.ndim == 0:
        key = key.item() if isinstance(key, Tensor) else key[()]
    if isinstance(key, np.generic) and key.dtype.kind in "biufcmM" and key.dtype.char not in "gG":
        return key, Origin.TYPED
    if hasattr(key, "asm8"):  # pandas' Timestamp and Timedelta, with their nanoseconds
        return key.asm8, Origin.TYPED
    if isinstance(key, datetime.timedelta):
        return np.timedelta64(key), Origin.TYPED
    if isinstance(key, datetime.datetime):
        offset = key.utcoffset() or datetime.timedelta()
        return np.datetime64(key.replace(tzinfo=None)) - np.timedelta64(offset), Origin.TYPED
    if isinstance(key, datetime.date):
        return np.datetime64(key), Origin.TYPED
    if isinstance(key, numbers.Real | decimal.Decimal):
        return _as_real(key)
    if isinstance(key, numbers.Complex):
        return np.complex128(complex(key)), Origin.TYPED
    raise TypeError(
        f"a key is a number, string, bytes, UUID or timestamp, but {type(key).__name__} "
        f"({shown(key)}) is at position {position}"
    )


def _as_real(number: Any) -> tuple[np.generic | None, Origin]:
    try:
        rounded = float(number)
    except OverflowError:
        return None, Origin.TYPED
    whole = math.isfinite(rounded) and number == int(number) and not isinstance(number, float)
    if whole and -(2**63) <= number < 2**64:
        return (np.int64 if number < 2**63 else np.uint64)(int(number)), Origin.TYPED
    exact = rounded == number or math.isnan(rounded)
    return np.float64(rounded) if exact else None, Origin.HUGE_INTEGER if whole else Origin.TYPED
