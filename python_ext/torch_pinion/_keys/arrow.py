"""Reads keys through the Arrow C data interface, which needs no Arrow library."""

import decimal
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .. import _C
from .arrays import read_numpy
from .column import BYTES, STR, UUID, Column, borrow, concatenate, side_by_side, uniform
from .objects import read_tagged

_Mask = npt.NDArray[np.bool_] | None

_LISTS = ("+l", "+L", "+w")
_UNITS = {"s": "s", "m": "ms", "u": "us", "n": "ns"}
# By the first three letters of a format.
_DTYPES = {
    **dict(
        zip(
            "cCsSiIlLefg",
            ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"],
            strict=True,
        )
    ),
    **{f"ts{letter}": f"M8[{unit}]" for letter, unit in _UNITS.items()},
    **{f"tD{letter}": f"m8[{unit}]" for letter, unit in _UNITS.items()},
    "tdm": "M8[ms]",
}


class UnknownFormatError(TypeError):
    pass


def offers_arrow(data: Any) -> bool:
    return hasattr(data, "__arrow_c_array__") or hasattr(data, "__arrow_c_stream__")


def read_arrow(data: Any) -> Column:
    return concatenate([_read(chunk) for chunk in _C.arrow_chunks(data)])


def read_arrow_lists(data: Any) -> tuple[Column, Tensor] | None:
    """A list column's elements, and its offsets. A null list is empty. None for other columns."""
    columns, lengths = [], [np.zeros(1, np.int64)]
    for array in _C.arrow_chunks(data):
        name, _, width = array.format.partition(":")
        if name not in _LISTS:
            return None
        column, own = _read_lists(array, name, width)
        if array.has_nulls():
            valid = _bits(array, 0)
            if own[~valid].any():
                column = column.take(np.flatnonzero(np.repeat(valid, own)))
            own = own * valid
        columns.append(column)
        lengths.append(own)
    return concatenate(columns), borrow(np.concatenate(lengths).cumsum())


def _read_lists(
    array: _C.ArrowSlice, name: str, width: str
) -> tuple[Column, npt.NDArray[np.int64]]:
    """The elements, and each list's length."""
    fixed = name == "+w"
    ends = (
        (array.offset + np.arange(array.length + 1)) * int(width)
        if fixed
        else _offsets(array, name)
    )
    return _read(array.child(0, ends[0], ends[-1] - ends[0])), np.diff(ends)


def _read(array: _C.ArrowSlice) -> Column:
    name, _, parameters = array.format.partition(":")
    if name == "n":
        return Column(None, (array.length,), [], borrow(np.ones(array.length, bool)))
    if name in ("+s", *_LISTS):
        return _read_nested(array, name, parameters)
    if name not in (*_DTYPES, "b", "tdD", "d", "_pli128", "_plu128", *"uUzZw", "vu", "vz"):
        raise UnknownFormatError(f"an Arrow column of the format {array.format!r} cannot be keys")
    null = ~_bits(array, 0) if array.has_nulls() else None
    if (dictionary := array.dictionary()) is not None:
        codes = _values(array, _DTYPES[name]).astype(np.int64)
        return _read(dictionary).take(codes if null is None else np.where(null, -1, codes))
    if name in _DTYPES:
        return read_numpy(_values(array, _DTYPES[name]), null)
    if name == "b":
        return read_numpy(_bits(array, 1), null)
    if name == "tdD":
        return read_numpy((_values(array, "i4") * np.int64(86_400_000)).view("M8[ms]"), null)
    if name == "d":
        _, scale, bits, *_ = map(int, f"{parameters},128".split(","))
        return _read_decimals(array, bits // 8, scale, signed=True)
    if name in ("_pli128", "_plu128"):  # Polars' 128-bit integers
        return _read_decimals(array, 16, 0, signed=name == "_pli128")
    return _read_text(array, name, parameters, null)


def _values(array: _C.ArrowSlice, dtype: str, extra: int = 0) -> npt.NDArray[Any]:
    """The buffer after the validity bits. A null's value is arbitrary."""
    size = (array.offset + array.length + extra) * np.dtype(dtype).itemsize
    return array.buffer(1, size).numpy().view(dtype)[array.offset :]


def _bits(array: _C.ArrowSlice, index: int) -> npt.NDArray[np.bool_]:
    end = array.offset + array.length
    packed = array.buffer(index, (end + 7) // 8).numpy()[array.offset // 8 :]
    return np.unpackbits(packed, bitorder="little")[array.offset % 8 :][: array.length].view(bool)


def _offsets(array: _C.ArrowSlice, name: str) -> npt.NDArray[np.int64]:
    return _values(array, "i8" if name[-1].isupper() else "i4", 1).astype(np.int64, copy=False)


def _read_text(array: _C.ArrowSlice, name: str, width: str, null: _Mask) -> Column:
    category = (
        STR if name[-1] in "uU" else UUID if array.extension_name() == "arrow.uuid" else BYTES
    )
    if name in ("vu", "vz"):
        strings = array.string_views()
        ends, text = strings.items, cast(torch.Tensor, strings.text)
        return uniform(category, ends.numpy(), null, text=text.numpy())
    if name == "w":
        offsets, index = (array.offset + np.arange(array.length + 1)) * int(width), 1
    else:
        offsets, index = _offsets(array, name), 2
    data = array.buffer(index, offsets[-1]).numpy()[offsets[0] :]
    return uniform(
        category, offsets[1:] - offsets[0] if offsets[0] else offsets[1:], null, text=data
    )


def _read_decimals(array: _C.ArrowSlice, size: int, scale: int, signed: bool) -> Column:
    """Only fractions, and integers of more than 64 bits, become Python objects."""
    stored = _values(array, f"V{size}")

    def element(position: int) -> decimal.Decimal:
        digits = int.from_bytes(stored[position].tobytes(), "little", signed=signed)
        return decimal.Decimal(f"{digits}e{-scale}")

    tags, bits = array.decimals(size, scale, signed)
    return read_tagged(tags.numpy(), bits.numpy(), element, read_numpy)


def _read_nested(array: _C.ArrowSlice, name: str, width: str) -> Column:
    """A table or struct is a matrix with a column for each field, and a list is a dimension."""
    rows = array.length
    if name == "+s":
        fields = [_read(array.child(i, array.offset, rows)) for i in range(array.child_count)]
        column = side_by_side(fields, rows)
    else:
        column, lengths = _read_lists(array, name, width)
        if (lengths != lengths[:1]).any():
            raise ValueError("nested keys must have the same length in each dimension")
        length = int(width) if name == "+w" else int(lengths[:1].sum())
        column = column.reshape((rows, length, *column.shape[1:]))
    if not array.has_nulls():
        return column
    positions = np.arange(np.prod(column.shape)).reshape(column.shape)
    positions[~_bits(array, 0)] = -1
    return column.take(positions)
