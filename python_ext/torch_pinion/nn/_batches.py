"""Finds the columns of a collection's batch."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

from torch import Tensor

_MOST_NAMES_SHOWN = 30


class Jagged(NamedTuple):
    """A column's bags. The offsets include the last end, and the first of them stands for 0."""

    ids: Tensor
    offsets: Tensor
    weights: Tensor | None


def is_keyed_jagged(batch: Any) -> bool:
    """Whether it has the methods of TorchRec's `KeyedJaggedTensor`."""
    kind = type(batch)
    return hasattr(kind, "offsets") and hasattr(kind, "keys") and hasattr(kind, "values")


def weights_in(jagged: Any, is_weighted: bool | None) -> Tensor | None:
    """With None, they are used if there are any."""
    has_method = is_weighted is not False and hasattr(jagged, "weights_or_none")
    weights: Tensor | None = jagged.weights_or_none() if has_method else None
    if is_weighted and weights is None:
        raise ValueError(
            "with is_weighted=True, a batch must be a KeyedJaggedTensor that has weights, or a "
            "mapping of such JaggedTensors"
        )
    return weights


def check_names(names: Sequence[str], present: Mapping[Any, Any]) -> None:
    for name in names:
        if name not in present:
            shown = list(map(repr, present.keys()))
            shown[_MOST_NAMES_SHOWN:] = ["..."] * (len(shown) > _MOST_NAMES_SHOWN)
            raise KeyError(f"the batch has no column {name!r}. It has [{', '.join(shown)}]")


def windows_of(batch: Any, names: Sequence[str]) -> tuple[list[int], int]:
    """Each name's place among the keys of a keyed jagged tensor, and the number of examples."""
    keys = list(batch.keys())
    places = {key: place for place, key in enumerate(keys)}
    check_names(names, places)
    if len(places) < len(keys):
        _check_distinct(names, keys)
    bags = batch.offsets().size(0) - 1
    if hasattr(batch, "variable_stride_per_key") and batch.variable_stride_per_key():
        _check_strides(batch, keys)
    if bags % len(keys) != 0:
        raise ValueError(
            f"all columns must have one length, but the batch's {bags} bags are not shared evenly "
            f"by {keys}"
        )
    return [places[name] for name in names], bags // len(keys)


def columns_of(batch: Any, names: Sequence[str], is_weighted: bool | None) -> list[Any]:
    """Each is a `Jagged`, or is as the batch has it."""
    if is_keyed_jagged(batch):
        return _split(batch, names, weights_in(batch, is_weighted))
    if isinstance(batch, Mapping):
        check_names(names, batch)
    else:
        present = _names_in(batch)
        check_names(names, dict.fromkeys(present))
        _check_distinct(names, present)
    columns = [batch[name] for name in names]
    if is_weighted or set(map(type, columns)) != {Tensor}:
        return [_as_jagged(column, is_weighted) for column in columns]
    return columns


def _check_strides(batch: Any, keys: list[str]) -> None:
    if len(set(batch.stride_per_key())) > 1 or batch.inverse_indices_or_none() is not None:
        strides = dict(zip(keys, batch.stride_per_key(), strict=True))
        raise ValueError(
            f"all columns must have one length and no inverse indices, but the batch has {strides}"
        )


def check_column(column: Any) -> None:
    """Refuses what would be read without an error, but probably not as it was meant."""
    if isinstance(column, Mapping | Set):
        raise TypeError(
            f"a {type(column).__name__} is not a column. For a pandas frame, give the frame itself"
        )
    if type(column) is list and len(column) > 1:
        kind = type(column[0])
        if kind in (Tensor, tuple) and all(
            type(each) is kind and getattr(each, "ndim", 1) == 1 and len(each) == len(column)
            for each in column
        ):
            raise ValueError(
                f"{len(column)} bags of {len(column)} ids may be lists that a DataLoader's default "
                "collation has transposed. Give each example's ids as an array or a tensor, or "
                "give the column as one matrix or a list of lists"
            )
    if hasattr(column, "iloc") and getattr(column, "dtype", None) == "float64":
        largest = column.abs().max()
        if 2**53 < largest <= 2**64 and column.dropna().mod(1).eq(0).all():
            raise ValueError(
                f"pandas has made floats of ids as large as {largest:.0f}, which have lost digits. "
                "Read the column with dtype='Int64', or with dtype_backend='pyarrow'"
            )


def _names_in(batch: Any) -> list[Any]:
    kind = type(batch)
    for attribute in ("column_names", "columns"):
        if hasattr(kind, attribute) and hasattr(kind, "__len__"):
            return list(getattr(batch, attribute))
    raise TypeError(
        "a batch must be a mapping of columns, a data frame in memory, an Arrow table or a "
        f"KeyedJaggedTensor, not a {kind.__name__}"
    )


def _check_distinct(names: Sequence[str], present: list[Any]) -> None:
    counts = collections.Counter(present)
    for name in names:
        if counts[name] > 1:
            raise ValueError(f"the batch has {counts[name]} columns named {name!r}")


def _as_jagged(column: Any, is_weighted: bool | None) -> Any:
    weights = weights_in(column, is_weighted)
    if not hasattr(type(column), "weights_or_none"):
        return list(column) if isinstance(column, Iterator) else column
    return Jagged(column.values(), column.offsets(), weights)


def _split(batch: Any, names: Sequence[str], weights: Tensor | None) -> list[Jagged]:
    places, examples = windows_of(batch, names)
    ids, offsets, keys = batch.values(), batch.offsets(), len(batch.keys())
    if not (ids.is_cpu or ids.is_floating_point() or ids.dtype.itemsize == 8):
        ids = ids.long()  # or each table would take a launch to do that
    step = offsets.stride(0)
    windows = offsets.as_strided((keys, examples + 1), (examples * step, step))
    if offsets.is_cpu or not hasattr(batch, "length_per_key"):
        bounds = offsets.as_strided((keys + 1,), (examples * step,)).tolist()
        lengths = [end - start for start, end in itertools.pairwise(bounds)]
    else:
        lengths = batch.length_per_key()  # it keeps these on the host
    if min(lengths) < 0 or sum(lengths) != len(ids):
        raise ValueError(
            f"the batch's offsets give its keys {lengths} ids, but it has {len(ids)} in all"
        )
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(f"the batch has {len(ids)} ids, but {weights.numel()} weights")
    own_ids, own_offsets = ids.split_with_sizes(lengths), windows.unbind()
    own_weights = [None] * keys if weights is None else weights.split_with_sizes(lengths)
    return [Jagged(own_ids[place], own_offsets[place], own_weights[place]) for place in places]
