"""Reads the structure of what PyG's loaders take: `Data`, `HeteroData`, or a pair of stores."""

import copy
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, FeatureStore, HeteroData

from .._tables.hash_tensor import HashTensor
from ..data._columns import NodeTimes, as_columns, read_ends, read_times
from ..data._subgraph import ONLY_TYPE, EdgeType
from ._adjacency import entries, matrix_name
from ._nodes import Keyed, Nodes
from ._store import HashFeatureStore


def names_edges(name: str) -> bool:
    """Whether a word of the name starts with "edge", as in "edge_attr" but not "knowledge"."""
    return re.search("(?<![A-Za-z])edge|Edge", name) is not None


def is_of_edges(name: str, value: Any, length: int, nodes: int | None, edges: int) -> bool:
    """Whether an untyped graph's attribute is per edge, by length and then name, as in PyG."""
    return length == edges and (
        names_edges(name) or not (isinstance(value, Keyed) or length == nodes)
    )


def count_of_edges(ends: Any) -> int:
    ends = as_columns(ends)
    return len(ends[0]) if isinstance(ends, list | tuple) else int(ends.shape[-1])


class Source:
    """In a graph without types, the only node type is "", and the only edge type `ONLY_TYPE`."""

    def __init__(self, data: Any) -> None:
        self.store: Any = None  # the feature store, if there is one
        self.graph = data
        if isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], FeatureStore):
            self.store, self.graph = data
        elif not isinstance(data, Data | HeteroData):
            raise TypeError(
                "data must be a Data, a HeteroData, or a FeatureStore and a GraphStore, not "
                f"{type(data).__name__}"
            )
        self.matrices: list[EdgeType] = []  # the types whose edges are an adjacency matrix
        self.edges = self._read_edges()
        kinds = list(self.edges)
        if self.store is not None:
            groups = [attr.group_name for attr in self.store.get_all_tensor_attrs()]
            self.typed = ONLY_TYPE not in kinds and any([*kinds, *groups])
        else:
            self.typed = isinstance(data, HeteroData)
            groups, kinds = (data.node_types, data.edge_types) if self.typed else ([], [])
        names = [*groups, *(name for kind in kinds for name in kind[::2])] if self.typed else [""]
        self.node_types: list[str] = [
            name for name in dict.fromkeys(names) if isinstance(name, str)
        ]
        if not self.typed:
            self.edges.setdefault(ONLY_TYPE, torch.empty(2, 0, dtype=torch.int64, device="cpu"))

    def _read_edges(self) -> dict[EdgeType, Any]:
        graph = self.graph
        edges: dict[EdgeType, Any] = {}
        if isinstance(graph, Data | HeteroData):
            stores = (
                dict(graph.edge_items()) if isinstance(graph, HeteroData) else {ONLY_TYPE: graph}
            )
            for kind, each in stores.items():
                if (name := matrix_name(each.stores[0] if each is graph else each)) is not None:
                    rows, columns, _ = entries(each[name])
                    edges[kind] = (columns, rows) if name == "adj_t" else (rows, columns)
                    self.matrices.append(kind)
                elif "edge_index" in each:
                    edges[kind] = each.edge_index
            return edges
        for attr in sorted(graph.get_all_edge_attrs(), key=lambda each: each.layout.value != "coo"):
            if (kind := attr.edge_type or ONLY_TYPE) not in edges:
                ends = list(graph.get_edge_index(attr))
                if (packed := {"csr": 0, "csc": 1}.get(attr.layout.value)) is not None:
                    ends[packed] = torch.repeat_interleave(ends[packed].diff())
                edges[kind] = ends
        return edges

    def edge_count(self, kind: EdgeType) -> int:
        return count_of_edges(self.edges[kind])

    def attributes(self, group: str | EdgeType) -> Any:
        """The storage of a node type or an edge type, in a `Data` or `HeteroData`."""
        if not self.typed:
            return self.graph.stores[0]
        return self.graph[group] if group in self.graph.node_types + self.graph.edge_types else {}

    def store_attributes(self, group: str | EdgeType) -> dict[str, Any]:
        """The feature store's descriptions of a type's attributes, by name."""
        attrs = self.store.get_all_tensor_attrs()
        return {
            each.attr_name: each for each in attrs if not self.typed or each.group_name == group
        }

    def value(self, group: str | EdgeType, name: str) -> Any:
        """A whole attribute, or `None`."""
        if self.store is None:
            return self.attributes(group).get(name)
        if (attr := copy.copy(self.store_attributes(group).get(name))) is None:
            return None
        attr.index = None
        return self.store.get_tensor(attr)

    def nodes(self, node_keys: Any) -> dict[str, Nodes]:
        if node_keys is not None and isinstance(node_keys, Mapping) != self.typed:
            form = "a dict by node type" if self.typed else "no dict, as the graph has no types"
            raise TypeError(f"node_keys must be {form}")
        given = {} if node_keys is None else node_keys if self.typed else {"": node_keys}
        if unknown := [name for name in given if name not in self.node_types]:
            raise ValueError(
                f"node_keys has the type {unknown[0]!r}, which is not one of {self.node_types}"
            )
        nodes = {name: self._nodes(name, given.get(name)) for name in self.node_types}
        for own in (nodes[name] for kind in self.matrices for name in kind[::2]):
            if own.differ_from_positions:
                raise ValueError(
                    f"an adjacency matrix names nodes by position, but {own.label} have keys. Give "
                    "an edge_index, or call to_positions before ToSparseTensor"
                )
        return nodes

    def _nodes(self, name: str, keys: Any) -> Nodes:
        if self.store is not None:
            attrs = self.store_attributes(name)
            first = min(attrs, key=lambda each: (each != "x", names_edges(each)), default=None)
            if keys is None and first is not None and isinstance(self.store, HashFeatureStore):
                keys = self.value(name, first)
            if keys is not None or first is None:
                return Nodes(name, None) if keys is None else Nodes.keyed(name, keys)
            size = self.store.get_tensor_size(attrs[first])
            return Nodes(name, size[0] if size else None)
        own = self.attributes(name)
        x = own.get("x")
        if keys is None and not isinstance(x, Keyed):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PyG warns when it must guess `num_nodes`
                return Nodes(name, getattr(own, "num_nodes", None))
        nodes = Nodes.keyed(name, x if keys is None else keys, follows_x=keys is None)
        if x is not None and not isinstance(x, Keyed) and len(x) != len(nodes):
            raise ValueError(
                f"node_keys lists {len(nodes)} keys for {nodes.label}, but x has {len(x)} rows"
            )
        return nodes

    def edge_values(self, name: str) -> dict[EdgeType, Any]:
        found = {kind: self.value(kind, name) for kind in self.edges}
        return {kind: value for kind, value in found.items() if value is not None}

    def in_edge_order(self, name: str, values: dict[EdgeType, Any]) -> dict[EdgeType, Any]:
        """Turns each `HashTensor`, whose keys are edge positions, into a tensor in edge order."""
        ordered = dict(values)
        for kind, value in values.items():
            if isinstance(value, HashTensor):
                ids = torch.arange(self.edge_count(kind), device="cpu")
                if not value.contains(ids).all():
                    raise ValueError(f"the table {name!r} must have each edge's position as a key")
                ordered[kind] = value[ids]
        return ordered

    def times(
        self, name: str, nodes: dict[str, Nodes]
    ) -> tuple[dict[EdgeType, Any], dict[str, NodeTimes]]:
        """The edge times and the node times, by type. Exactly one of the two dicts is empty."""
        of_edges = self.edge_values(name)
        of_nodes = {each: value for each in nodes if (value := self.value(each, name)) is not None}
        if of_edges and not self.typed:
            value, counts = of_nodes[""], (nodes[""].count, self.edge_count(ONLY_TYPE))
            (of_nodes if is_of_edges(name, value, len(value), *counts) else of_edges).clear()
        if bool(of_edges) == bool(of_nodes):
            found = "both nodes and edges" if of_edges else "neither nodes nor edges"
            raise ValueError(f"time_attr: {name!r} is an attribute of {found}")
        for kind in of_edges:
            reverse = kind[2], f"rev_{kind[1]}", kind[0]
            if reverse in self.edges and reverse not in of_edges:
                raise ValueError(
                    f"time_attr: {kind} has {name!r} but its reverse has not, so samples would "
                    f"have later edges. Give {reverse} the same times. ToUndirected copies only "
                    "tensors, so call to_positions before it"
                )
        return self.in_edge_order(name, of_edges), {
            each: _node_times(name, of_nodes[each], nodes[each]) for each in of_nodes
        }

    def may_be_edge_times(self, name: str, nodes: dict[str, Nodes]) -> bool:
        """For node times: whether neither their number nor their name rules out the edges."""
        return (
            not self.typed
            and nodes[""].count == self.edge_count(ONLY_TYPE)
            and "node" not in name.lower()
            and not isinstance(self.value("", name), Keyed)
        )

    def canonical(self, kind: Any) -> Any:
        """An edge type in full, if it is one of PyG's short forms."""
        kind = tuple(kind) if isinstance(kind, list) else kind
        if isinstance(self.graph, HeteroData) and isinstance(kind, tuple | str):
            return self.graph._to_canonical(*(kind if isinstance(kind, tuple) else [kind]))
        return kind


def positions_of_ends(kind: EdgeType, ends: Any, nodes: dict[str, Nodes], name: str) -> Tensor:
    sources, targets = (
        nodes[end].positions(ids, name)
        for end, ids in zip(kind[::2], read_ends(ends, name), strict=True)
    )
    if len(sources) != len(targets):
        raise ValueError(
            f"{name} must have columns of one length, but has {len(sources)} sources and "
            f"{len(targets)} targets"
        )
    return torch.stack([sources, targets])


def _node_times(name: str, value: Any, nodes: Nodes) -> NodeTimes:
    if isinstance(value, HashTensor):
        return NodeTimes.of(value)
    times, kind = read_times(value, repr(name))
    if len(times) != len(nodes):
        raise ValueError(
            f"time_attr: {name!r} has {len(times)} times, but {nodes.label} number {len(nodes)}"
        )
    return NodeTimes(nodes.lookup_table(), times, kind)
