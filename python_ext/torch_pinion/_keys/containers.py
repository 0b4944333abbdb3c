"""Reads keys from tensors, arrays, data frames and Python's own containers.

pandas, pyarrow and Polars are optional. Their types are checked only if they are already imported.
"""

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _C
from .arrays import read_numpy
from .arrow import UnknownFormatError, offers_arrow, read_arrow
from .column import NUMBER, STR, Column, Run, borrow, side_by_side
from .objects import read_objects

MAX_NESTING = 64  # the most dimensions that PyTorch's operators take


def read_column(data: Any) -> Column:
    if isinstance(data, Tensor):
        return Column(NUMBER, tuple(data.shape), [Run(plain_tensor(data))])
    if isinstance(data, np.ndarray):
        return read_numpy(data)
    if isinstance(data, list | tuple):
        return _read_sequence(data)
    if isinstance(data, range) and max(map(abs, (data.start, data.stop, data.step))) < 2**62:
        return read_numpy(data.start + data.step * np.arange(len(data)))
    # A frame is read one column at a time. As a whole it would round large ids to float64.
    if (pd := sys.modules.get("pandas")) is not None:
        if isinstance(data, pd.MultiIndex):
            return read_column(data.to_frame(index=False, allow_duplicates=True))
        if isinstance(data, pd.DataFrame):
            dtype, *others = set(data.dtypes) or {None}
            if isinstance(dtype, np.dtype) and not others:  # nothing needs converting
                return read_numpy(data.to_numpy())
            return side_by_side([read_column(column) for _, column in data.items()], len(data))
        if isinstance(data, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
            return _read_pandas(pd, getattr(data, "array", data))
    if (pl := sys.modules.get("polars")) is not None:
        if isinstance(data, pl.DataFrame):
            return side_by_side([read_column(column) for column in data.get_columns()], len(data))
        if isinstance(data, pl.Series) and data.dtype == pl.Object:  # Arrow would give addresses
            return _read_sequence(data.to_list())
    if (pa := sys.modules.get("pyarrow")) is not None and isinstance(data, pa.Scalar):
        if isinstance(data, pa.ExtensionScalar):  # its Python object may be only its storage
            storage = pa.array([data.value], data.type.storage_type)
            column = read_arrow(pa.ExtensionArray.from_storage(data.type, storage))
            return column.reshape(column.shape[1:])
        return read_column(data.as_py())
    if offers_arrow(data):
        try:
            return read_arrow(data)
        except UnknownFormatError:
            if not hasattr(data, "to_pylist"):
                raise
            return _read_sequence(data.to_pylist())
    if hasattr(data, "to_arrow"):
        return read_column(data.to_arrow())
    if isinstance(data, bytearray):
        data = bytes(data)
    if isinstance(data, str | bytes | np.generic):
        return read_objects([data], (), read_numpy)
    if hasattr(data, "__array__"):
        return read_numpy(np.asarray(data))
    if isinstance(data, Iterable):
        return _read_sequence(list(data))
    return read_objects([data], (), read_numpy)


def plain_tensor(tensor: Tensor) -> Tensor:
    """The tensor detached from autograd. For a `HashTensor`, its values."""
    if tensor.layout != torch.strided:
        raise TypeError(f"keys must be a dense tensor, not one with layout {tensor.layout}")
    is_plain = type(tensor) is Tensor and not tensor.requires_grad
    return tensor if is_plain else tensor.detach().view(tensor.shape)


def _read_sequence(data: list[Any] | tuple[Any, ...]) -> Column:
    """NumPy would turn [-1, 2**63] and [2**60 + 1, 1.0] into floats, losing digits."""
    shape, first = [len(data)], data
    while shape[-1] > 0 and _is_nested(first := next(iter(first))):
        shape.append(len(first))
        if len(shape) > MAX_NESTING:
            raise ValueError(f"keys may be nested at most {MAX_NESTING} levels deep")
    check_size(math.prod(shape))
    flat = data
    for length in shape[1:]:
        if not all(_is_nested(row) and len(row) == length for row in flat):
            raise ValueError("nested keys must have the same length in each dimension")
        flat = [key for row in flat for key in row]
    return read_objects(flat, tuple(shape), read_numpy)


def _is_nested(element: Any) -> bool:
    return isinstance(element, list | tuple | range) or getattr(element, "ndim", 0) > 0


def _read_pandas(pd: Any, array: Any) -> Column:
    if isinstance(array, pd.Categorical):
        return read_column(array.categories).take(array.codes)
    if isinstance(array, pd.arrays.ArrowExtensionArray):
        return read_column(array.__arrow_array__())
    if isinstance(array, pd.arrays.IntegerArray | pd.arrays.FloatingArray | pd.arrays.BooleanArray):
        dtype = array.dtype.numpy_dtype
        return read_numpy(array.to_numpy(dtype, na_value=dtype.type(0)), array.isna())
    if isinstance(array, pd.arrays.SparseArray):  # np.asarray may turn its integers into floats
        array = array.astype(object)
    if isinstance(array.dtype, pd.DatetimeTZDtype):
        array = array.tz_convert(None)
    if isinstance(array.dtype, pd.StringDtype) and array.isna().all():
        return Column(STR if len(array) == 0 else None, array.shape, [], borrow(array.isna()))
    return read_numpy(np.asarray(array))


def check_count(data: Any) -> None:
    """Refuses more keys than a table holds, before anything is allocated for them."""
    if isinstance(data, range):
        check_size(max(0, -((data.start - data.stop) // data.step)))
    elif isinstance(data, Tensor | np.ndarray):
        check_size(data.numel() if isinstance(data, Tensor) else data.size)


def check_size(size: int) -> int:
    if not 0 <= size <= _C.MAX_KEYS:
        raise ValueError(f"a table holds from 0 to {_C.MAX_KEYS} keys, not {size}")
    return size
