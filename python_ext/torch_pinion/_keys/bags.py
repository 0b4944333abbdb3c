"""Reads bags of keys, which unlike nested keys may have different lengths."""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arrow import offers_arrow, read_arrow_bags
from .column import NUMBER, Column, shown
from .containers import read_column
from .encoding import as_keys
from .key_types import KeyType, encode_keys


class BagInput(NamedTuple):
    """How a call's ids are cut into bags. See ops/embedding/bags.h."""

    offsets: Tensor | None
    include_last_offset: bool
    weights: Tensor | None
    mean: bool
    is_window: bool = False


def read_bags(data: Any) -> tuple[Any, Tensor | None]:
    """The flat elements, and the bags' offsets including the last end. None for a matrix."""
    if isinstance(data, Tensor | list | tuple):
        return split_bags(data)
    pd, pl = sys.modules.get("pandas"), sys.modules.get("polars")
    if pd is not None and isinstance(data, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        array = getattr(data, "array", data)
        is_arrow = isinstance(array, pd.arrays.ArrowExtensionArray)
        data = array.__arrow_array__() if is_arrow else np.asarray(array)
    if isinstance(data, np.ndarray):
        return split_bags(list(data)) if data.dtype == object and data.ndim == 1 else (data, None)
    if pl is not None and isinstance(data, pl.Series) and data.dtype == pl.Object:
        return split_bags(data.to_list())
    if hasattr(data, "columns"):  # each row of a frame is a bag
        return data, None
    if offers_arrow(data):
        return read_arrow_bags(data)
    return split_bags(list(data)) if _is_bag(data) or hasattr(data, "__next__") else (data, None)


def read_bags_or_ids(data: Any) -> tuple[Any, Tensor | None]:
    """As `read_bags`, for a column that may instead have one id for each example."""
    pd, pl = sys.modules.get("pandas"), sys.modules.get("polars")
    dtype = getattr(data, "dtype", None)
    if (
        pd is not None
        and isinstance(data, pd.Series | pd.Index | pd.api.extensions.ExtensionArray)
        and not isinstance(dtype, pd.ArrowDtype)
        and dtype != np.dtype(object)
    ):
        return data, None
    has_objects = (
        isinstance(data, list | tuple | range)
        or (isinstance(dtype, np.dtype) and dtype.hasobject)
        or (pl is not None and dtype is not None and isinstance(dtype, pl.Object))
    )
    return (data, None) if has_objects and not starts_with_a_bag(data) else read_bags(data)


def starts_with_a_bag(elements: Iterable[Any]) -> bool:
    """Goes by the first that is not null."""
    for element in elements:
        if not _is_null(element):
            return _is_bag(element)
    return False


def split_bags(data: Any) -> tuple[Any, Tensor | None]:
    """The part of `read_bags` that torch.compile can trace. It returns other data as it is."""
    if isinstance(data, Tensor) and data.is_nested:
        if data.layout == torch.jagged and data.lengths() is None:  # type: ignore[attr-defined]
            return data.values(), data.offsets()  # type: ignore[attr-defined]
        data = data.unbind()
    if not isinstance(data, list | tuple):
        return data, None
    bags = data
    if not all(type(bag) is list for bag in data):
        bags = [_as_bag(bag, position) for position, bag in enumerate(data)]
    bounds = [0, *itertools.accumulate([len(bag) for bag in bags])]
    offsets = torch.tensor(bounds, dtype=torch.int64, device="cpu")
    filled = [bag for bag in bags if len(bag) > 0]
    # Joining arrays of different dtypes could round them.
    for array_type, join in ((Tensor, torch.cat), (np.ndarray, np.concatenate)):
        if filled and all(
            type(bag) is array_type and bag.dtype == filled[0].dtype for bag in filled
        ):
            return join(filled), offsets
    return [key for bag in filled for key in bag], offsets


def as_packed_jagged(nested: Any) -> Any:
    """A jagged tensor whose `values()` has no elements outside its sequences."""
    if nested.layout == torch.jagged and nested.lengths() is None:
        return nested
    return torch.nested.as_nested_tensor(nested.unbind(), layout=torch.jagged)


def _is_bag(data: Any) -> bool:
    is_key = isinstance(data, str | bytes | bytearray) or getattr(data, "ndim", 1) == 0
    return isinstance(data, Collection) and not is_key and not isinstance(data, Mapping)


def _is_null(element: Any) -> bool:
    """pandas represents a null as NaN."""
    if element is None or isinstance(element, float):
        return element is None or element != element
    pd = sys.modules.get("pandas")
    return pd is not None and element is pd.NA


def _as_bag(bag: Any, position: int) -> Any:
    """A null bag is empty."""
    if _is_bag(bag):
        return bag
    if _is_null(bag):
        return []
    raise ValueError(
        f"without offsets, each element must be a bag of ids, but {shown(bag)} is at position "
        f"{position}. Give offsets, or a list of lists"
    )


def read_indices(data: Any) -> Tensor:
    return as_keys(data, torch.int64)[0].items


def read_weights(data: Any, offsets: Tensor | None) -> Tensor:
    """Per-sample weights, flat if the ids were ragged and have these offsets."""
    if offsets is not None and not _is_flat(data):
        data, own = read_bags(data)
        if own is None:
            data = _as_numbers(data)
            own = torch.arange(len(data) + 1, device="cpu") * data.shape[1:].numel()
            own, data = (own, data.flatten()) if data.dim() > 1 else (offsets, data)
        if not own.cpu().equal(offsets.cpu()):
            raise ValueError("per_sample_weights must have bags of the same lengths as the ids")
    return _as_numbers(data)


def _is_flat(data: Any) -> bool:
    return isinstance(data, list | tuple) and len(data) > 0 and isinstance(data[0], int | float)


def _as_numbers(data: Any) -> Tensor:
    if isinstance(data, Tensor):
        return data
    column = data if isinstance(data, Column) else read_column(data)
    if column.category not in (NUMBER, None) or (column.null is not None and column.null.any()):
        raise ValueError("per_sample_weights must all be numbers, and none may be null")
    return encode_keys(column, KeyType(NUMBER, torch.float64))[0].items


def read_call(
    ids: Any, offsets: Any, weights: Any, has_end: bool, is_mean: bool
) -> tuple[Any, BagInput]:
    """The flat ids and the bags of a call with the arguments of `nn.EmbeddingBag`."""
    ragged = None
    if offsets is None:
        ids, ragged = read_bags(ids)
        offsets, has_end = ragged, True
    elif not isinstance(offsets, Tensor):
        offsets = read_indices(offsets)
    if weights is not None:
        weights = read_weights(weights, ragged)
    return ids, BagInput(offsets, has_end, weights, is_mean)


def for_each_id(ids: Any, rows_of: Callable[[Any], Tensor]) -> Tensor:
    """Jagged ids give a jagged result."""
    if isinstance(ids, Tensor) and ids.is_nested:
        jagged = as_packed_jagged(ids)
        rows = rows_of(jagged.values())
        return torch.nested.nested_tensor_from_jagged(rows, jagged.offsets().to(rows.device))
    return rows_of(ids)
