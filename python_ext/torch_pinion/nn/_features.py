"""Looks the columns of a collection's batch up, each in its bag."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C, _compat
from .._keys.bags import BagInput, read_bags_or_ids
from . import _batches
from ._bag import HashEmbeddingBag
from ._batches import Jagged

Bags = Sequence[HashEmbeddingBag]

# By mode, for a tensor whose rows, or whose elements if it is a vector, are the examples.
_BY_EXAMPLE = {mode: BagInput(None, True, None, mode == "mean") for mode in ("sum", "mean")}


def is_plain(bag: HashEmbeddingBag) -> bool:
    """Whether it need not see its calls."""
    return type(bag).forward is HashEmbeddingBag.forward and not _compat.has_call_hooks(bag)


def read(bags: Bags, columns: Sequence[Any], names: Sequence[str]) -> list[Any]:
    """The features, as the core takes them."""
    features = []
    for bag, column, name in zip(bags, columns, names, strict=True):
        bounds = _BY_EXAMPLE.get(bag.mode)
        if type(column) is not Tensor or column.is_nested or bounds is None:
            column, bounds = _read(bag, column, name)
        features.append(bag._feature(column, bounds, name))
    return features


def look_up(bags: Bags, columns: Sequence[Any], names: Sequence[str]) -> Tensor:
    """Calls the bags in turn if one must see its calls or is sharded, or if weights learn."""
    together = True
    for bag, column in zip(bags, columns, strict=True):
        is_local = bag._channel is None or bag._channel.size == 1
        learns = type(column) is Jagged and _requires_grad(column.weights)
        together = together and is_local and not learns and is_plain(bag)
    if not together:
        calls = zip(bags, arguments_of(bags, columns, names), strict=True)
        return torch.cat([bag(*arguments) for bag, arguments in calls], 1)
    values, retyped = _C.look_up_together(read(bags, columns, names))
    for bag in bags if retyped else ():
        bag._table.note_type()
    return values


def arguments_of(bags: Bags, columns: Sequence[Any], names: Sequence[str]) -> list[Any]:
    """Those of each bag's own call."""
    calls = [_arguments(*each) for each in zip(bags, columns, names, strict=True)]
    check_lengths(names, [examples for examples, _ in calls])
    return [arguments for _, arguments in calls]


def check_lengths(names: Sequence[str], lengths: list[int]) -> None:
    for name, length in zip(names, lengths, strict=True):
        if length != lengths[0]:
            raise ValueError(
                f"all columns must have one length, but {names[0]!r} has {lengths[0]} "
                f"examples and {name!r} has {length}"
            )


def _requires_grad(weights: Tensor | None) -> bool:
    return weights is not None and weights.requires_grad and torch.is_grad_enabled()


def _read(bag: HashEmbeddingBag, column: Any, name: str) -> tuple[Any, BagInput]:
    """The ids, as a tensor or a `Column`, and their bags."""
    if type(column) is Jagged:
        return column.ids, BagInput(column.offsets, True, column.weights, bag._is_mean(), True)
    try:
        _batches.check_column(column)
        ids, offsets = read_bags_or_ids(column)
        ids = ids if type(ids) is Tensor else bag._read(ids)
        if offsets is not None and len(ids.shape) != 1:
            raise ValueError("each bag must be a flat list of ids")
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{error} (in the column {name!r})") from error
    return ids, BagInput(offsets, True, None, bag._is_mean())


def _arguments(bag: HashEmbeddingBag, column: Any, name: str) -> tuple[int, Any]:
    """The number of examples, and the arguments of the bag's own call."""
    ids, bounds = _read(bag, column, name)
    end = int(bag.include_last_offset)
    if bounds.offsets is None and len(ids.shape) == 1:
        return ids.shape[0], (column, torch.arange(ids.shape[0] + end, device="cpu"))
    examples = _C.check_bags(bounds, ids.shape, bag.weight)
    if type(column) is not Jagged:
        return examples, (column,)
    return examples, (ids, (column.offsets - column.offsets[0])[: examples + end], column.weights)
