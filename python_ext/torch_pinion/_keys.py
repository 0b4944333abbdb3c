"""Turns keys and queries, as people hold them, into tensors without changing any number."""

import math
import numbers
from collections.abc import Iterator, KeysView, Set
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor


def integer_range(dtype: torch.dtype) -> range:
    """The numbers that an integer or bool dtype holds."""
    if dtype == torch.bool:
        return range(2)
    return range(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)


_INT64 = integer_range(torch.int64)
_UINT64 = integer_range(torch.uint64)


def as_keys(keys: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A one-dimensional integer tensor, of `dtype` if that is given."""
    tensor = _as_tensor(keys)
    if tensor is None:
        tensor = _keys_from_objects(_as_objects(keys))
    if tensor.dim() != 1:
        raise ValueError(f"keys must be one-dimensional, not of shape {tuple(tensor.shape)}")
    for kind in (tensor.dtype, dtype):
        if kind is not None and (kind.is_floating_point or kind.is_complex):
            raise TypeError(f"keys must be integers, not {kind}")
    return tensor if dtype in (None, tensor.dtype) else _convert_exactly(tensor, dtype)


def as_query(query: Any, key_dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The query, and perhaps a mask that is false where an element can equal no key."""
    if type(query) is Tensor:
        return query, None
    tensor = _as_tensor(query)
    if tensor is not None:
        return tensor, None
    objects = _as_objects(query)
    unsigned = key_dtype == torch.uint64
    possible = _UINT64 if unsigned else _INT64
    wholes = [_whole_number(element) for element in objects.flat]
    valid = [whole is not None and whole in possible for whole in wholes]
    words = np.array(
        [whole if ok else 0 for whole, ok in zip(wholes, valid, strict=True)],
        dtype=np.uint64 if unsigned else np.int64,
    )
    return (
        torch.from_numpy(words.reshape(objects.shape)),
        torch.from_numpy(np.array(valid, dtype=bool).reshape(objects.shape)),
    )


def _as_tensor(data: Any) -> Tensor | None:
    """None if the elements have to be looked at one by one."""
    if isinstance(data, Tensor):
        return data.view(data.shape)  # of a HashTensor, this is its plain values
    if isinstance(data, Iterator | Set | KeysView) or np.ma.isMaskedArray(data):
        return None
    array = np.asarray(data)
    # NumPy turns [-1, 2**63], [2**60 + 1, 1.0] and integers with nulls into floats, losing digits.
    exact = isinstance(data, np.ndarray | np.generic) and array.dtype.itemsize <= 8
    if array.dtype.kind in "biu" or (array.dtype.kind == "f" and exact):
        native = np.dtype(f"{array.dtype.kind}{array.dtype.itemsize}")
        return torch.from_numpy(np.require(array, native, ["C", "A", "W"]).view(native))
    if array.dtype.kind in "mM":
        raise TypeError(f"keys and queries must be numbers, not {array.dtype}")
    return None


def _as_objects(data: Any) -> npt.NDArray[np.object_]:
    if isinstance(data, Iterator | Set | KeysView):
        data = list(data)
    elif hasattr(data, "to_pylist"):  # Arrow, which would go through floats
        data = data.to_pylist()
    elif np.ma.isMaskedArray(data):
        data = data.tolist()
    return np.asarray(data, dtype=object)


def _is_null(element: Any) -> bool:
    return element is None or type(element).__name__ == "NAType"  # pandas is optional


def _whole_number(element: Any) -> int | None:
    """The integer that equals a query's element, if there is one."""
    if isinstance(element, Tensor | np.ndarray | np.bool_):
        element = element.item()
    if isinstance(element, numbers.Integral):
        return int(element)
    if isinstance(element, numbers.Real):
        return int(element) if math.isfinite(element) and element == int(element) else None  # type: ignore[call-overload]
    if _is_null(element):
        return None
    raise TypeError(f"cannot query integer keys with {type(element).__name__} ({element!r})")


def _keys_from_objects(objects: npt.NDArray[np.object_]) -> Tensor:
    for position, key in enumerate(objects.flat):
        if _is_null(key):
            raise ValueError(f"keys must not be null, but {key} is at position {position}")
        if not isinstance(key, numbers.Integral):
            raise TypeError(
                f"keys must be integers, but {type(key).__name__} ({key!r}) "
                f"is at position {position}"
            )
    keys = [int(key) for key in objects.flat]
    low, high = min(keys, default=0), max(keys, default=0)
    for possible, dtype in ((_INT64, np.int64), (_UINT64, np.uint64)):
        if low in possible and high in possible:
            return torch.from_numpy(np.array(keys, dtype=dtype).reshape(objects.shape))
    raise ValueError(f"keys must all fit int64 or all fit uint64, but run from {low} to {high}")


def _convert_exactly(keys: Tensor, dtype: torch.dtype) -> Tensor:
    if keys.numel() > 0:
        array = keys.numpy(force=True)
        for key in (int(array.min()), int(array.max())):
            if key not in integer_range(dtype):
                raise ValueError(f"the key {key} does not fit {dtype}; choose a wider dtype")
    return keys.to(dtype)
