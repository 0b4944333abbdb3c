"""Reads keys through the Arrow C data interface, which needs no Arrow library."""

import decimal
import json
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
_Lists = tuple[Column, npt.NDArray[np.int64]]  # the elements, and each list's length
# The dictionaries that one call has read, as chunks often share theirs.
_Known = dict[tuple[int, ...], Column]

_LISTS = ("+l", "+L", "+w", "+vl", "+vL")
_TENSOR, _BOOL, _UUID = "arrow.fixed_shape_tensor", "arrow.bool8", "arrow.uuid"
_EXTENSIONS = ("", _TENSOR, _BOOL, _UUID, "arrow.json")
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
    return _read_chunks(_C.arrow_chunks(data))


def read_arrow_bags(data: Any) -> tuple[Column, Tensor | None]:
    """A list column's elements and offsets, where a null list is empty. Others have no offsets."""
    chunks, known = _C.arrow_chunks(data), _Known()
    if not _holds_lists(chunks[0]):
        return _read_chunks(chunks), None
    columns, lengths = zip(*(_read_bags(chunk, known) for chunk in chunks), strict=True)
    return concatenate(list(columns)), borrow(np.concatenate([[0], *lengths]).cumsum())


def _read_chunks(chunks: list[_C.ArrowSlice]) -> Column:
    known = _Known()
    return concatenate([_read(chunk, known) for chunk in chunks])


def _extension(array: _C.ArrowSlice) -> str:
    """Refuses an unknown extension type: its storage may mean anything, as months are integers."""
    name = array.metadata("ARROW:extension:name").decode(errors="replace")
    if name not in _EXTENSIONS:
        raise TypeError(
            f"an Arrow column of the extension type {name!r} cannot be read. Convert it to "
            "numbers, strings or timestamps, or cast it to its storage type if that holds the ids"
        )
    return name


def _encoding(array: _C.ArrowSlice) -> tuple[_C.ArrowSlice, npt.NDArray[np.int64]] | None:
    """For a dictionary or runs, the values and each element's index in them, or -1 for a null."""
    if array.format == "+r":
        runs = array.whole_child(0)
        wanted = array.offset + np.arange(array.length)
        codes = _values(runs, _DTYPES[runs.format]).searchsorted(wanted, "right")
        first, last = codes[[0, -1]] if len(codes) else (0, -1)
        return array.child(1, first, last + 1 - first), codes - first
    if (dictionary := array.dictionary()) is None:
        return None
    codes = _values(array, _DTYPES[array.format]).astype(np.int64)
    return dictionary, np.where(_bits(array, 0), codes, -1) if array.has_nulls() else codes


def _take_rows(column: Column, rows: npt.NDArray[np.int64]) -> Column:
    """Indexes the first dimension, where -1 gives nulls."""
    if len(column.shape) == 1:
        return column.take(rows)
    width = int(np.prod(column.shape[1:]))
    positions = np.where(rows[:, None] < 0, -1, rows[:, None] * width + np.arange(width))
    return column.take(positions.reshape(len(rows), *column.shape[1:]))


def _take_lists(
    elements: Column, starts: npt.NDArray[np.int64], lengths: npt.NDArray[np.int64]
) -> _Lists:
    shifts = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    return _take_rows(elements, shifts + np.arange(len(shifts))), lengths


def _holds_lists(array: _C.ArrowSlice) -> bool:
    if (encoded := _encoding(array)) is not None:
        return _holds_lists(encoded[0])
    return array.format.partition(":")[0] in _LISTS and _extension(array) != _TENSOR


def _read_bags(array: _C.ArrowSlice, known: _Known) -> _Lists:
    if (encoded := _encoding(array)) is not None:
        elements, lengths = _read_bags(encoded[0], known)
        lengths = np.append(lengths, 0)  # for the index -1
        return _take_lists(elements, (lengths.cumsum() - lengths)[encoded[1]], lengths[encoded[1]])
    elements, lengths = _read_lists(array, known)
    if array.has_nulls() and lengths[null := ~_bits(array, 0)].any():
        return _take_lists(elements, lengths.cumsum() - lengths, np.where(null, 0, lengths))
    return elements, lengths


def _read_lists(array: _C.ArrowSlice, known: _Known) -> _Lists:
    name, _, width = array.format.partition(":")
    if name in ("+vl", "+vL"):  # these lists may be in any order, and overlap
        starts, lengths = (
            _values(array, "i8" if name == "+vL" else "i4", index=index).astype(np.int64)
            for index in (1, 2)
        )
        used = lengths > 0
        first = starts[used].min() if used.any() else 0
        elements = array.child(0, first, (starts + lengths)[used].max(initial=0) - first)
        return _take_lists(_read(elements, known), starts - first, lengths)
    ends = (
        (array.offset + np.arange(array.length + 1)) * int(width)
        if name == "+w"
        else _offsets(array, name)
    )
    return _read(array.child(0, ends[0], ends[-1] - ends[0]), known), np.diff(ends)


def _read(array: _C.ArrowSlice, known: _Known) -> Column:
    name, _, parameters = array.format.partition(":")
    extension = _extension(array)
    if (encoded := _encoding(array)) is not None:
        values, codes = encoded
        if (identity := tuple(values.identity())) not in known:
            known[identity] = _read(values, known)
        return _take_rows(known[identity], codes)
    if name == "n":
        return Column(None, (array.length,), [], borrow(np.ones(array.length, bool)))
    if name in ("+s", *_LISTS):
        column = _read_nested(array, name, parameters, known)
        return _as_tensors(column, array) if extension == _TENSOR else column
    if name not in (*_DTYPES, "b", "tdD", "d", "_pli128", "_plu128", *"uUzZw", "vu", "vz"):
        raise UnknownFormatError(f"an Arrow column of the format {array.format!r} cannot be keys")
    null = ~_bits(array, 0) if array.has_nulls() else None
    if extension == _BOOL:
        return read_numpy(_values(array, "i1") != 0, null)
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


def _values(array: _C.ArrowSlice, dtype: str, extra: int = 0, index: int = 1) -> npt.NDArray[Any]:
    """By default, the buffer after the validity bits. A null's value is arbitrary."""
    size = (array.offset + array.length + extra) * np.dtype(dtype).itemsize
    return array.buffer(index, size).numpy().view(dtype)[array.offset :]


def _bits(array: _C.ArrowSlice, index: int) -> npt.NDArray[np.bool_]:
    end = array.offset + array.length
    packed = array.buffer(index, (end + 7) // 8).numpy()[array.offset // 8 :]
    return np.unpackbits(packed, bitorder="little")[array.offset % 8 :][: array.length].view(bool)


def _offsets(array: _C.ArrowSlice, name: str) -> npt.NDArray[np.int64]:
    return _values(array, "i8" if name[-1].isupper() else "i4", 1).astype(np.int64, copy=False)


def _read_text(array: _C.ArrowSlice, name: str, width: str, null: _Mask) -> Column:
    category = STR if name[-1] in "uU" else UUID if _extension(array) == _UUID else BYTES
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


def _read_nested(array: _C.ArrowSlice, name: str, width: str, known: _Known) -> Column:
    """A table or struct is a matrix with a column for each field, and a list is a dimension."""
    rows = array.length
    if name == "+s":
        fields = [
            _read(array.child(i, array.offset, rows), known) for i in range(array.child_count)
        ]
        column = side_by_side(fields, rows)
    else:
        column, lengths = _read_lists(array, known)
        if (lengths != lengths[:1]).any():
            raise ValueError("nested keys must have the same length in each dimension")
        length = int(width) if name == "+w" else int(lengths[:1].sum())
        column = column.reshape((rows, length, *column.shape[1:]))
    if not array.has_nulls():
        return column
    return _take_rows(column, np.where(_bits(array, 0), np.arange(rows), -1))


def _as_tensors(rows: Column, array: _C.ArrowSlice) -> Column:
    """Each row is a tensor, stored in the order of `shape`. `permutation` gives the logical one."""
    layout = json.loads(array.metadata("ARROW:extension:metadata"))
    column = rows.reshape((array.length, *layout["shape"]))
    if not layout.get("permutation"):
        return column
    positions = np.arange(np.prod(column.shape)).reshape(column.shape)
    return column.take(positions.transpose(0, *(1 + axis for axis in layout["permutation"])))
