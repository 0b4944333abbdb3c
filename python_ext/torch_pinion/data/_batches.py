"""Replaces the tensors of a nested batch, keeping its types and leaving the original alone."""

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._tables.hash_map import HashMap

Leaf = Tensor | HashMap


def map_batch(
    batch: Any, convert: Callable[[Leaf], Leaf], move: Callable[[Any], Any] | None = None
) -> Any:
    """Converts each tensor once. Objects with a `to` method of their own go to `move`, if given."""
    return _Visitor(convert, move)(batch)


class _Visitor:
    """A class, as a recursive closure's reference cycle would keep a batch alive until a GC."""

    def __init__(self, convert: Callable[[Leaf], Leaf], move: Callable[[Any], Any] | None) -> None:
        self._convert, self._move = convert, move
        self._done: dict[int, tuple[Any, Any]] = {}  # holds the original, so its id stays unique

    def __call__(self, value: Any) -> Any:
        is_leaf = isinstance(value, Leaf)
        if not is_leaf and not _moves_itself(value):
            return _rebuild(value, self)
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # for an object that refers to itself
            self._done[id(value)] = value, self._convert(value) if is_leaf else self._visit(value)
        return self._done[id(value)][1]

    def _visit(self, value: Any) -> Any:
        if self._move is not None:
            return self._move(value)
        if isinstance(value, tuple | list | dict | deque):
            return _rebuild(value, self)
        names = [*getattr(value, "__dict__", ()), *_filled_slots(value)]
        return _with_attributes(value, names, self) if names else value


def _moves_itself(value: Any) -> bool:
    """Whether to call its `to`. A module's works in place, and an array's converts units."""
    return (
        callable(getattr(type(value), "to", None))
        and not isinstance(value, PackedSequence | nn.Module | np.ndarray)
        and not _is_graph(value)
    )


def _filled_slots(value: Any) -> list[str]:
    members = (item for cls in type(value).__mro__ for item in vars(cls).items())
    slots = (name for name, member in members if isinstance(member, MemberDescriptorType))
    return [name for name in slots if not name.startswith("__") and hasattr(value, name)]


def _is_graph(value: Any) -> bool:
    module = sys.modules.get("torch_geometric.data.data")
    return module is not None and isinstance(value, module.BaseData)


def _rebuild(value: Any, visit: Callable[[Any], Any]) -> Any:
    if isinstance(value, PackedSequence):  # its batch sizes stay on the CPU
        orders = visit(value.sorted_indices), visit(value.unsorted_indices)
        return PackedSequence(visit(value.data), value.batch_sizes, *orders)
    if isinstance(value, tuple):
        items = [visit(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, list | deque):
        result = copy.copy(value)
        result.clear()
        result.extend(map(visit, value))
        return result
    if isinstance(value, MutableMapping):
        return _with_items(value, visit)
    if isinstance(value, Mapping):
        make: Any = type(value)
        return make({key: visit(item) for key, item in value.items()})
    if _is_graph(value):
        graph = copy.copy(value)
        for store in graph.stores:
            for key, item in list(store.items()):
                store[key] = visit(item)
        return graph
    if isinstance(value, SimpleNamespace):
        return _with_attributes(value, list(vars(value)), visit)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return _with_attributes(value, names, visit)
    return value


def _with_items(mapping: MutableMapping[Any, Any], visit: Callable[[Any], Any]) -> Any:
    # Without `__copy__`, a shallow copy of a non-dict could share its contents with the original.
    own_copy = isinstance(mapping, dict) or hasattr(mapping, "__copy__")
    result = copy.copy(mapping) if own_copy else copy.deepcopy(mapping, _shared(mapping))
    for key, item in mapping.items():
        result[key] = visit(item)
    return result


def _shared(mapping: Mapping[Any, Any]) -> dict[int, Any]:
    """A memo with which `deepcopy` leaves the values as they are."""
    return {id(item): item for item in mapping.values()}


def _with_attributes(value: Any, names: list[str], visit: Callable[[Any], Any]) -> Any:
    result = copy.copy(value)
    for name in names:
        object.__setattr__(result, name, visit(getattr(value, name)))  # it may be frozen
    return result
