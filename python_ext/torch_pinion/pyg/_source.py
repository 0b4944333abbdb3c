"""Reads the structure of what PyG's loaders take: `Data`, `HeteroData`, or a pair of stores."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, FeatureStore, HeteroData

from .._tables.hash_tensor import HashTensor
from ..data._columns import NodeTimes, read_ends, read_times
from ..data._subgraph import ONLY_TYPE, EdgeType
from ._nodes import Keyed, Nodes
from ._store import HashFeatureStore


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
        self.edges = self._read_edges()
        self.typed = ONLY_TYPE not in self.edges
        if not self.edges:
            raise ValueError("NeighborSampler: the graph has no edge_index")
        names = [name for source, _, target in self.edges for name in (source, target)]
        if self.store is not None:
            names += [attr.group_name for attr in self.store.get_all_tensor_attrs()] * self.typed
        elif self.typed:
            names = data.node_types + names
        self.node_types: list[str] = [
            name for name in dict.fromkeys(names) if isinstance(name, str)
        ]

    def _read_edges(self) -> dict[EdgeType, Any]:
        graph = self.graph
        if isinstance(graph, Data | HeteroData):
            stores = (
                dict(graph.edge_items()) if isinstance(graph, HeteroData) else {ONLY_TYPE: graph}
            )
            return {kind: each.edge_index for kind, each in stores.items() if "edge_index" in each}
        edges = {}
        for attr in sorted(graph.get_all_edge_attrs(), key=lambda each: each.layout.value != "coo"):
            if (kind := attr.edge_type or ONLY_TYPE) not in edges:
                ends = list(graph.get_edge_index(attr))
                if (packed := {"csr": 0, "csc": 1}.get(attr.layout.value)) is not None:
                    ends[packed] = torch.repeat_interleave(ends[packed].diff())
                edges[kind] = ends
        return edges

    def edge_count(self, kind: EdgeType) -> int:
        ends = self.edges[kind]
        return len(ends[0]) if isinstance(ends, list | tuple) else ends.shape[-1]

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

    def is_of_edges(self, name: str, value: Any, nodes: Nodes) -> bool:
        """Whether an untyped graph's attribute is per edge, by length and then name, as in PyG."""
        fits_edges = len(value) == self.edge_count(ONLY_TYPE)
        if isinstance(value, Keyed) or len(value) == nodes.count:
            return fits_edges and "edge" in name
        return fits_edges

    def nodes(self, node_keys: Any) -> dict[str, Nodes]:
        if node_keys is not None and isinstance(node_keys, Mapping) != self.typed:
            form = "a dict by node type" if self.typed else "no dict, as the graph has no types"
            raise TypeError(f"node_keys must be {form}")
        given = {} if node_keys is None else node_keys if self.typed else {"": node_keys}
        if unknown := [name for name in given if name not in self.node_types]:
            raise ValueError(
                f"node_keys has the type {unknown[0]!r}, which is not one of {self.node_types}"
            )
        return {name: self._nodes(name, given.get(name)) for name in self.node_types}

    def _nodes(self, name: str, keys: Any) -> Nodes:
        if self.store is not None:
            attrs = self.store_attributes(name)
            first = min(attrs, key=lambda each: (each != "x", "edge" in each), default=None)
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
        nodes = Nodes.keyed(name, x if keys is None else keys)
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
            (of_nodes if self.is_of_edges(name, of_nodes[""], nodes[""]) else of_edges).clear()
        if bool(of_edges) == bool(of_nodes):
            found = "both nodes and edges" if of_edges else "neither nodes nor edges"
            raise ValueError(f"time_attr: {name!r} is an attribute of {found}")
        return self.in_edge_order(name, of_edges), {
            each: _node_times(name, of_nodes[each], nodes[each]) for each in of_nodes
        }

    def positions_of_ends(self, kind: EdgeType, ends: Any, nodes: dict[str, Nodes]) -> Tensor:
        columns = read_ends(ends, "edge_label_index")
        sources, targets = (
            nodes[name].positions(ids, "edge_label_index")
            for name, ids in zip(kind[::2], columns, strict=True)
        )
        if len(sources) != len(targets):
            raise ValueError(
                f"edge_label_index must have columns of one length, but has {len(sources)} sources "
                f"and {len(targets)} targets"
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
