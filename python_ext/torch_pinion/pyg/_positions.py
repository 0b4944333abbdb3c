"""`to_positions`: a keyed graph in the form that PyG's transforms and utilities expect."""

import contextlib
import copy
import datetime
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from .._tables.cached import CachedHashTensor
from ..data._columns import on_cpu, read_times
from ..data._subgraph import ONLY_TYPE
from ._attributes import Group, attributes_of, storage_of
from ._features import as_feature
from ._negatives import as_times
from ._nodes import Keyed, Nodes
from ._source import Source, positions_of_ends

# The attributes in which PyG names nodes.
_PAIRS = re.compile(r"(\w+_)?edge_(label_)?index")
_SPLITS = re.compile("(train|val|valid|test|pred)_(idx|index)")


def to_positions(data: Any, node_keys: Any = None) -> Any:
    """Returns a copy of a graph that names nodes by position, and has their ids in `key`.

    Tables become plain tensors in the order of the keys, and so do columns, with times in
    nanoseconds. Strings stay arrays. Other tensors are shared with `data`.

    Args:
        data: A `Data` or `HeteroData`.
        node_keys: As for `NeighborLoader`.
    """
    if not isinstance(data, Data | HeteroData):
        raise TypeError(f"to_positions takes a Data or a HeteroData, not {type(data).__name__}")
    source, result = Source(data), copy.copy(data)
    nodes = source.nodes(node_keys)
    for name, own in nodes.items():
        _check_nodes(own, source.attributes(name))
    counts: dict[Group, int] = {name: len(own) for name, own in nodes.items()}
    counts |= {kind: source.edge_count(kind) for kind in source.edges}

    for group, name, value, _ in attributes_of(data, counts):
        if _PAIRS.fullmatch(name) or _SPLITS.fullmatch(name):
            continue
        if isinstance(value, Keyed):
            table = value._source if isinstance(value, CachedHashTensor) else value
            keys = nodes[group].keys() if isinstance(group, str) else range(counts[group])
            value = table.get(keys, default=None if table.dtype.is_signed else 0)
        elif hasattr(value, "__array__") and not isinstance(value, Tensor):
            value = _as_tensor_or_array(value)
        storage_of(result, group)[name] = value

    for kind in data.edge_types if source.typed else [ONLY_TYPE]:
        for name, value in source.attributes(kind).items():
            if _PAIRS.fullmatch(name):
                positions = positions_of_ends(kind, value, nodes, name)
                storage_of(result, kind)[name] = _beside(positions, value)
    for group, own in nodes.items():
        storage = storage_of(result, group)
        for name, value in source.attributes(group).items():
            if _SPLITS.fullmatch(name):
                storage[name] = _beside(own.positions(on_cpu(value), name), value)
        storage.setdefault("key", own.keys())
        if "x" not in storage:
            storage.num_nodes = len(own)
    return result


def _as_tensor_or_array(column: Any) -> Any:
    """Times become nanoseconds if all of them fit, as PyG's transforms pass over arrays."""
    array = np.array(column)
    first = array.flat[0] if array.size > 0 else None
    if array.dtype.kind == "O" and isinstance(first, datetime.datetime):  # with a time zone
        with contextlib.suppress(TypeError, ValueError):  # nulls, or other objects
            array = as_times(*read_times(column, "times"))
    if array.dtype.kind in "mM":
        ticks = array.astype(f"{array.dtype.kind}8[ns]")
        array = ticks.view(np.int64) if (ticks.astype(array.dtype) == array).all() else array
    return as_feature(array)


def _check_nodes(nodes: Nodes, attributes: Any) -> None:
    if nodes.table is not None and "key" in attributes:
        raise ValueError(f"to_positions: {nodes.label} have an attribute 'key' already; rename it")
    if nodes.table is None and not ("x" in attributes or "num_nodes" in attributes):
        raise ValueError(
            f"to_positions: {nodes.label} have no keys, x or num_nodes. List their ids in "
            "node_keys, or set num_nodes if the edges hold positions already"
        )


def _beside(positions: Tensor, ids: Any) -> Tensor:
    return positions.to(ids.device if isinstance(ids, Tensor) else torch.device("cpu"))
