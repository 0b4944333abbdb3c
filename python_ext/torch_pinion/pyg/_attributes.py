"""Tells which attributes of a `Data` or `HeteroData` belong to nodes, and which to edges."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.typing import TensorFrame

from ..data._subgraph import ONLY_TYPE, EdgeType
from ._adjacency import matrix_name
from ._nodes import Keyed
from ._source import is_of_edges

Group = str | EdgeType  # a node type or an edge type


class Attribute(NamedTuple):
    group: Group
    name: str
    value: Any
    dim: int  # the one that runs over the nodes or edges


def storage_of(data: Any, group: Group) -> Any:
    return data[group] if isinstance(data, HeteroData) else data.stores[0]


def attributes_of(data: Any, counts: dict[Group, int]) -> Iterator[Attribute]:
    """Those with an element for each node or edge. A table is one of them, whatever its length."""
    typed = isinstance(data, HeteroData)
    for storage in data.stores[1:] if typed else data.stores:
        structure = ("edge_index", matrix_name(storage))
        for name, value in storage.items():
            if name in structure or not _has_rows(value):
                continue
            is_array = isinstance(value, Tensor | np.ndarray) and not isinstance(value, Keyed)
            dim = data.__cat_dim__(name, value, storage) if is_array else 0
            if not isinstance(dim, int):
                continue
            length, group = value.shape[dim] if is_array else len(value), storage._key
            if not typed:
                of_edges = is_of_edges(name, value, length, counts[""], counts[ONLY_TYPE])
                group = ONLY_TYPE if of_edges else ""
            if group in counts and (isinstance(value, Keyed) or length == counts[group]):
                yield Attribute(group, name, value, dim)


def _has_rows(value: Any) -> bool:
    if isinstance(value, Keyed | list | tuple | TensorFrame):
        return True
    return (
        hasattr(value, "__array__") and hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    )
