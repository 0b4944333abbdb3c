"""Gives a sample its attributes, from the data as it is at that moment."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader.utils import index_select
from torch_geometric.typing import TensorFrame

from .._tables.cached import CachedHashTensor
from ..data._columns import on_cpu
from ..data._subgraph import ONLY_TYPE, EdgeType
from ._adjacency import matrix_like, matrix_name, values_of
from ._attributes import Attribute, Group, attributes_of, storage_of
from ._nodes import Keyed, Nodes, rows_by_key
from ._source import count_of_edges, names_edges
from ._store import HashFeatureStore


class Features:
    def __init__(self, nodes: dict[str, Nodes], edge_counts: dict[EdgeType, int]) -> None:
        """Both describe the graph as the sampler has it."""
        self._nodes, self._edge_counts, self._typed = nodes, edge_counts, "" not in nodes
        self._converted: dict[tuple[Group, str], tuple[Any, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Features, (self._nodes, self._edge_counts)

    def batch(self, data: Any, out: Any, custom_cls: Any, annotate: Callable[..., Any]) -> Any:
        """`annotate(batch, out)` adds what PyG's loader knows of the inputs."""
        out = copy.copy(out)
        ids = out.node if self._typed else {"": out.node}
        if isinstance(data, Data | HeteroData):
            batch, structure = copy.copy(data), self._in_matrix_order(data, out)
            self._gather(data, ids, self._by_type(out.edge), batch)
        else:
            batch = (custom_cls or (HeteroData if self._typed else Data))()
            structure = dict.fromkeys(self._edge_counts, ("edge_index",))
            self._fetch(data[0], ids, batch)
        devices = {
            kind: _device_of(storage_of(batch, kind).get("edge_index")) for kind in structure
        }
        annotate(batch, out)

        rows, columns, edges = map(self._by_type, (out.row, out.col, out.edge))
        for kind, names in structure.items():
            own, row, column = storage_of(batch, kind), rows[kind], columns[kind]
            own.pop("edge_index", None)
            for name in names:
                if name == "edge_index":
                    own[name] = torch.stack([row, column]).to(devices[kind])
                    continue
                values = self._convert(kind, name, own[name], values_of)
                if values is not None and (taken := edges.get(kind)) is not None:
                    values = values[taken.to(values.device)]
                else:
                    values = None
                size = len(ids[kind[0]]), len(ids[kind[2]])
                ends, size = (
                    ((column, row), size[::-1]) if name == "adj_t" else ((row, column), size)
                )
                own[name] = matrix_like(own[name], *ends, values, size)
                for end in kind[::2]:  # the matrix fixes their numbers, so the batch states them
                    storage_of(batch, end).num_nodes = len(ids[end])
        return batch

    def _by_type(self, field: Any) -> dict[EdgeType, Any]:
        return dict(field or {}) if self._typed else {ONLY_TYPE: field}

    def _in_matrix_order(self, data: Any, out: Any) -> dict[EdgeType, tuple[str, ...]]:
        """Sorts the sampled edges of each matrix. Returns the attributes that hold the edges."""
        structure = {}
        fields = [self._by_type(field) for field in (out.row, out.col, out.edge)]
        for kind in fields[0]:
            own = storage_of(data, kind) if not self._typed or kind in data.edge_types else {}
            name = matrix_name(own)
            has_index = "edge_index" in own or (name is None and self._edge_counts.get(kind, 0) > 0)
            structure[kind] = ("edge_index",) * has_index + ((name,) if name else ())
            if name is not None:
                minor, major = (
                    field[kind] for field in fields[:2][:: 1 if name == "adj_t" else -1]
                )
                order = (major * 2**31 + minor).argsort(stable=True)
                for field in fields:
                    field[kind] = None if field.get(kind) is None else field[kind][order]
        out.row, out.col, out.edge = (f if self._typed else f[ONLY_TYPE] for f in fields)
        return structure

    def _gather(
        self, data: Any, ids: dict[str, Any], edges: dict[EdgeType, Any], batch: Any
    ) -> None:
        nodes, counts = self.layout(data)
        positions: dict[str, Tensor] = {}
        for attribute in attributes_of(data, counts):
            group, name, value, _ = attribute
            if isinstance(group, str):
                if group not in positions and not isinstance(value, Keyed):
                    positions[group] = nodes[group].positions(on_cpu(ids[group]), "the sample")
                index = ids[group] if isinstance(value, Keyed) else positions[group]
            elif counts[group] != self._edge_counts[group]:
                raise ValueError(
                    f"{name!r} belongs to {counts[group]} edges, but the sampler was made with "
                    f"{self._edge_counts[group]}. Make a new loader after you change the edges"
                )
            else:
                index = edges.get(group)  # bidirectional edges may have no ids
            storage_of(batch, group)[name] = None if index is None else self._rows(attribute, index)
        for name, each in ids.items():
            if "num_nodes" in (own := storage_of(batch, name)) or "x" not in own:
                own.num_nodes = len(each)
            keys = own.get("key")
            is_array = isinstance(keys, np.ndarray) and keys.dtype.kind in "OmM"  # of to_positions
            if is_array and keys is storage_of(data, name).get("key"):
                raise ValueError(
                    f"{nodes[name].label} number {len(nodes[name])}, but their 'key' has the shape "
                    f"{keys.shape}. A transform that adds or removes nodes may pass over an array; "
                    "set 'key' again after it"
                )

    def layout(self, data: Any) -> tuple[dict[str, Nodes], dict[Group, int]]:
        """The nodes in the order of the plain attributes, and the number of nodes and edges."""
        types: list[Group] = data.node_types + data.edge_types if self._typed else ["", ONLY_TYPE]
        own = {group: storage_of(data, group) for group in types}
        nodes = {name: each.as_in(own.get(name, {})) for name, each in self._nodes.items()}
        counts: dict[Group, int] = {name: len(each) for name, each in nodes.items()}
        for kind, count in self._edge_counts.items():
            ends = own.get(kind, {}).get("edge_index")
            counts[kind] = count if ends is None else count_of_edges(ends)
        return nodes, counts

    def _rows(self, attribute: Attribute, index: Any) -> Any:
        group, name, value, dim = attribute
        if isinstance(value, Keyed):
            return rows_by_key(value, index)
        if isinstance(value, Tensor | TensorFrame):
            return index_select(value, index.to(value.device), dim)
        if isinstance(
            value, list | tuple
        ):  # it may be ragged, or mix types that NumPy would coerce
            return np.fromiter(map(value.__getitem__, index.tolist()), object, len(index))
        return as_feature(self._convert(group, name, value, np.asarray).take(index.numpy(), dim))

    def _convert(self, group: Group, name: str, value: Any, convert: Callable[[Any], Any]) -> Any:
        """Converts each value once, as that may read all of it."""
        known = self._converted.get((group, name))
        if known is None or known[0] is not value:
            known = self._converted[group, name] = value, convert(value)
        return known[1]

    def _fetch(self, store: Any, ids: dict[str, Any], batch: Any) -> None:
        attrs = [
            copy.copy(attr)
            for attr in store.get_all_tensor_attrs()
            if (attr.group_name in ids if self._typed else not names_edges(attr.attr_name))
        ]
        groups = [attr.group_name if self._typed else "" for attr in attrs]
        for attr, group in zip(attrs, groups, strict=True):
            attr.index = ids[group]
        for attr, group, rows in zip(attrs, groups, store.multi_get_tensor(attrs), strict=True):
            storage_of(batch, group)[attr.attr_name] = rows
        for name, each in ids.items():
            storage_of(batch, name).num_nodes = len(each)


def as_feature(array: np.ndarray) -> Any:
    """Numbers become a tensor. Strings and timestamps stay an array."""
    return torch.from_numpy(array) if array.dtype.kind in "biufc" else array


def values_in(data: Any) -> list[Any]:
    """All attributes, unless they are in a store that is not Pinion's."""
    if isinstance(data, Data | HeteroData):
        return [value for storage in data.stores for value in storage.values()]
    return list(data[0]._tables.values()) if isinstance(data[0], HashFeatureStore) else []


def need_main_process(data: Any) -> bool:
    """Whether any feature is on a device or in a device cache, which workers cannot use."""
    return any(
        isinstance(each, CachedHashTensor) or _device_of(each).type != "cpu"
        for each in values_in(data)
    )


def without_edge_index(data: Any) -> Any:
    """What a worker needs of the data. Of each `edge_index`, that is only the length."""
    if not isinstance(data, Data | HeteroData):
        return data[0], None
    data = copy.copy(data)
    for storage in data.edge_stores:
        if "edge_index" in storage:
            storage.edge_index = (range(count_of_edges(storage.edge_index)),) * 2
    return data


def _device_of(value: Any) -> torch.device:
    return value.device if isinstance(value, Tensor) else torch.device("cpu")
