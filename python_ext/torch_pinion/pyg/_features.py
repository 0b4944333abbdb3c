"""Gives a sample its attributes.

PyG gathers by position, from a copy of the data with only what it can index. This adds the rest.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from .._tables.cached import CachedHashTensor
from ..data._columns import on_cpu
from ..data._subgraph import EdgeType
from ._nodes import Keyed, Nodes, rows_by_key
from ._source import Source
from ._store import HashFeatureStore


class Features:
    def __init__(self, source: Source, nodes: dict[str, Nodes], custom_cls: Any) -> None:
        self._typed, self._nodes, self._store = source.typed, nodes, source.store
        self._apart: list[tuple[str | EdgeType, str, Any]] = []  # by type and name
        self._stored: list[tuple[str | EdgeType, Any]] = []  # descriptions, for the feature store
        if source.store is None:
            self.plain = copy.copy(source.graph)
            for storage in self.plain.stores[1:] if source.typed else self.plain.stores:
                self._set_apart(source, storage)
        else:
            self.plain = (custom_cls or (HeteroData if source.typed else Data))()
            self._stored = [
                (name, attr)
                for name in nodes
                for attr in source.store_attributes(name).values()
                if source.typed or "edge" not in attr.attr_name
            ]
        # PyG needs `num_nodes` to find node attributes. It is removed from batches that have `x`.
        self._counted = [
            name
            for name in nodes
            if source.store is None
            and "x" in (own := source.attributes(name))
            and "num_nodes" not in own
        ]
        for name, own in nodes.items():
            self._storage(self.plain, name).num_nodes = len(own)
        for kind, ends in source.edges.items():
            stand_in = torch.zeros(2, 1, dtype=torch.int64, device=_device_of(ends))
            self._storage(self.plain, kind).edge_index = stand_in.expand(2, source.edge_count(kind))

    def _storage(self, data: Any, group: str | EdgeType) -> Any:
        return data[group] if self._typed else data.stores[0]

    def _set_apart(self, source: Source, storage: Any) -> None:
        """Takes out tables, and columns that PyG cannot index, such as strings and timestamps."""
        for name, value in list(storage.items()):
            is_table = isinstance(value, Keyed)
            is_column = isinstance(value, list | tuple) or (
                hasattr(value, "__array__") and np.ndim(value) > 0
            )
            if name == "edge_index" or not (
                is_table or (is_column and not isinstance(value, Tensor))
            ):
                continue
            group = storage._key or ""
            if not self._typed and source.is_of_edges(name, value, self._nodes[""]):
                (group,) = source.edges
            if is_table:
                self._apart.append((group, name, storage.pop(name)))
            elif len(value) == self._count(source, group):
                array = _as_array(value)
                storage[name] = array
                if array.dtype.kind not in "biufc":
                    self._apart.append((group, name, storage.pop(name)))

    def _count(self, source: Source, group: str | EdgeType) -> int | None:
        if isinstance(group, str):
            return self._nodes[group].count
        return source.edge_count(group) if group in source.edges else None

    def need_main_process(self) -> bool:
        """Whether any feature is on a device or in a device cache, which workers cannot use."""
        values = [value for _, _, value in self._apart]
        values += [value for storage in self.plain.stores for value in storage.values()]
        if isinstance(self._store, HashFeatureStore):
            values += self._store._tables.values()
        return any(
            isinstance(each, CachedHashTensor) or _device_of(each).type != "cpu" for each in values
        )

    def batch(self, out: Any, by_position: Callable[[Any], Any]) -> Any:
        """`by_position` is PyG's filter on `plain`."""
        ids = out.node if self._typed else {"": out.node}
        positions = {
            name: self._nodes[name].positions(on_cpu(each), "the sample")
            for name, each in ids.items()
        }
        numbered = copy.copy(out)
        numbered.node = dict(positions) if self._typed else positions[""]
        batch = by_position(numbered)

        for name, each in ids.items():
            if "n_id" not in self._storage(self.plain, name):
                self._storage(batch, name).n_id = each
        for group, name, value in self._apart:
            if isinstance(group, str):
                keys, rows = ids[group], positions[group]
            else:
                keys = rows = out.edge.get(group) if self._typed else out.edge
            if keys is not None:  # bidirectional edges may have no ids
                taken = (
                    rows_by_key(value, keys) if isinstance(value, Keyed) else value[rows.numpy()]
                )
                self._storage(batch, group)[name] = taken
        if self._stored:
            attrs = [copy.copy(attr) for _, attr in self._stored]
            for attr, (group, _) in zip(attrs, self._stored, strict=True):
                attr.index = ids[group]
            for (group, attr), rows in zip(
                self._stored, self._store.multi_get_tensor(attrs), strict=True
            ):
                self._storage(batch, group)[attr.attr_name] = rows
        for name in self._counted:
            del self._storage(batch, name)["num_nodes"]
        return batch


def _device_of(value: Any) -> torch.device:
    return value.device if isinstance(value, Tensor) else torch.device("cpu")


def _as_array(value: Any) -> np.ndarray:
    """Lists become object arrays: they may be ragged, or mix types that NumPy would coerce."""
    if isinstance(value, list | tuple):
        return np.fromiter(value, object, len(value))
    return np.asarray(value)
