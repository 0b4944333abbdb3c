"""Reads keys from tensors, NumPy, pandas, Arrow and Python's own containers.

pandas and Arrow are optional. An object can be theirs only if they are already imported.
"""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .. import _C
from .column import BYTES, DURATION, NUMBER, STR, TIMESTAMP, UUID, Column, Run, borrow, uniform
from .objects import read_objects

_NAT = np.iinfo(np.int64).min


def read_column(data: Any) -> Column:
    if isinstance(data, Tensor):
        return Column(NUMBER, tuple(data.shape), [Run(plain_tensor(data))])
    if isinstance(data, np.ndarray):
        return _read_numpy(data)
    if isinstance(data, list | tuple):
        return _read_sequence(data)
    if isinstance(data, range) and max(map(abs, (data.start, data.stop, data.step))) < 2**62:
        return _read_numpy(data.start + data.step * np.arange(len(data)))
    if (pd := sys.modules.get("pandas")) is not None:
        if isinstance(data, pd.DataFrame | pd.MultiIndex):
            # Mixed dtypes would meet in float64, and lose digits.
            return _read_numpy(data.to_numpy(dtype=None if len(set(data.dtypes)) == 1 else object))
        if isinstance(data, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
            return _read_pandas(pd, getattr(data, "array", data))
    if hasattr(data, "to_arrow"):  # Polars
        data = data.to_arrow()
    if (pa := sys.modules.get("pyarrow")) is not None:
        if isinstance(data, pa.Array | pa.ChunkedArray):
            return _read_arrow(pa, data)
        if isinstance(data, pa.Scalar):
            return read_column(data.as_py())
    if isinstance(data, bytearray):
        data = bytes(data)
    if isinstance(data, str | bytes | np.generic):
        return read_objects([data], (), _read_numpy)
    if hasattr(data, "__array__"):
        return _read_numpy(np.asarray(data))
    if isinstance(data, Iterable):
        return _read_sequence(list(data))
    return read_objects([data], (), _read_numpy)


def plain_tensor(tensor: Tensor) -> Tensor:
    """Without gradients; and of a `HashTensor`, its values."""
    if tensor.layout != torch.strided:
        raise TypeError(f"keys must be a dense tensor, not one with layout {tensor.layout}")
    return tensor.detach().view(tensor.shape)


def _read_sequence(data: list[Any] | tuple[Any, ...]) -> Column:
    """NumPy would turn [-1, 2**63] and [2**60 + 1, 1.0] into floats, losing digits."""
    shape, flat = [len(data)], data
    while flat and _is_nested(flat[0]):
        if not all(_is_nested(row) and len(row) == len(flat[0]) for row in flat):
            raise ValueError("nested keys must have the same length in each dimension")
        shape.append(len(flat[0]))
        flat = [key for row in flat for key in row]
    return read_objects(flat, tuple(shape), _read_numpy)


def _is_nested(element: Any) -> bool:
    return isinstance(element, list | tuple | range) or getattr(element, "ndim", 0) > 0


def _read_numpy(array: npt.NDArray[Any], null: npt.NDArray[np.bool_] | None = None) -> Column:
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
    return read_objects(objects.ravel().tolist(), array.shape, _read_numpy)


def _read_times(array: npt.NDArray[Any], null: npt.NDArray[np.bool_] | None) -> Column:
    family = TIMESTAMP if array.dtype.kind == "M" else DURATION
    unit, _ = np.datetime_data(array.dtype)
    if unit in ("Y", "M") and family == DURATION:
        raise TypeError(f"{array.dtype} has no fixed length, so it cannot be a key")
    unit = {"Y": "D", "M": "D", "generic": "s"}.get(unit, unit)
    ticks = array.astype(f"{family}[{unit}]", copy=False).view(np.int64)
    missing = np.asarray(ticks == _NAT)
    return uniform(family, ticks, missing if null is None else np.asarray(missing | null), unit)


def _read_pandas(pd: Any, array: Any) -> Column:
    if isinstance(array, pd.Categorical):
        return read_column(array.categories).take(array.codes)
    if isinstance(array, pd.arrays.ArrowExtensionArray):
        return read_column(array.__arrow_array__())
    if isinstance(array, pd.arrays.IntegerArray | pd.arrays.FloatingArray | pd.arrays.BooleanArray):
        dtype = array.dtype.numpy_dtype
        return _read_numpy(array.to_numpy(dtype, na_value=dtype.type(0)), array.isna())
    if isinstance(array.dtype, pd.DatetimeTZDtype):
        array = array.tz_convert(None)
    if isinstance(array.dtype, pd.StringDtype) and array.isna().all():
        return Column(STR if len(array) == 0 else None, array.shape, [], borrow(array.isna()))
    return _read_numpy(np.asarray(array))


def _read_arrow(pa: Any, array: Any) -> Column:
    types, kind = pa.types, array.type
    if types.is_dictionary(kind):
        array = _one_chunk(array)
        return _read_arrow(pa, array.dictionary).take(
            array.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        )
    null = np.asarray(array.is_null()) if array.null_count > 0 else None
    if getattr(kind, "extension_name", None) == "arrow.uuid":
        return _read_arrow_text(pa, array.cast(kind.storage_type), UUID, null)
    name = str(kind)
    if name in ("string", "large_string", "string_view"):
        return _read_arrow_text(pa, array, STR, null)
    if name in ("binary", "large_binary", "binary_view") or types.is_fixed_size_binary(kind):
        return _read_arrow_text(pa, array, BYTES, null)
    if types.is_date(kind):
        array, kind = array.cast(pa.timestamp("ms")), pa.timestamp("ms")
    if types.is_timestamp(kind) or types.is_duration(kind):
        family = TIMESTAMP if types.is_timestamp(kind) else DURATION
        return uniform(family, _arrow_values(_one_chunk(array), np.int64), null, kind.unit)
    if types.is_boolean(kind):
        return uniform(NUMBER, np.asarray(array.fill_null(False)), null)
    if types.is_integer(kind) or types.is_floating(kind):
        return uniform(NUMBER, _arrow_values(_one_chunk(array), kind.to_pandas_dtype()), null)
    return _read_sequence(array.to_pylist())


def _one_chunk(array: Any) -> Any:
    if not hasattr(array, "chunks"):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def _arrow_values(array: Any, dtype: Any, extra: int = 0) -> npt.NDArray[Any]:
    """The array's first buffer after its validity bits, whatever stands in place of nulls."""
    if len(array) == 0:
        return np.zeros(extra, dtype)
    end = array.offset + len(array) + extra
    return np.frombuffer(array.buffers()[1], dtype, end)[array.offset :]


def _read_arrow_text(
    pa: Any, array: Any, family: str, null: npt.NDArray[np.bool_] | None
) -> Column:
    array = _one_chunk(array.cast(pa.large_binary()))
    offsets = _arrow_values(array, np.int64, extra=1)
    text = np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    return uniform(family, offsets[1:] - offsets[0] if offsets[0] else offsets[1:], null, "", text)


def check_count(data: Any) -> None:
    """Refuses more keys than a table holds, before anything is allocated for them."""
    if isinstance(data, range):
        count = max(0, -((data.start - data.stop) // data.step))
    elif isinstance(data, Tensor | np.ndarray):
        count = data.numel() if isinstance(data, Tensor) else data.size
    else:
        return
    if count > _C.MAX_KEYS:
        raise ValueError(f"a table holds from 0 to {_C.MAX_KEYS} keys, not {count}")
