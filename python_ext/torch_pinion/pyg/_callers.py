"""Refuses PyG's own code where it would take keys for positions.

That code passes a sampler nothing but the inputs, and a loader nothing at all. So these checks find
it among the calling frames.
"""

import inspect
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader
from torch_geometric.nn.models.basic_gnn import BasicGNN

from .._tables.hash_tensor import HashTensor
from ..data._subgraph import EdgeType
from ._attributes import attributes_of, storage_of
from ._features import Features
from ._nodes import Nodes

_COLLATING = (NodeLoader.collate_fn.__code__, LinkLoader.collate_fn.__code__)
_INFERENCE = inspect.unwrap(BasicGNN.inference).__code__
_DEPTH = 16  # enough for subclasses and wrappers


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    for _ in range(_DEPTH):
        if frame is not None and (frame := frame.f_back) is not None:
            yield frame


def check_iterating(loader: Any, nodes: dict[str, Nodes]) -> None:
    if not any(frame.f_code is _INFERENCE for frame in _frames()):
        return
    if any(index != place for place, index in enumerate(loader.sampler)):
        raise ValueError("PyG's inference() takes the batches to be in order; use shuffle=False")
    if any(own.differ_from_positions for own in nodes.values()):
        raise ValueError(
            "PyG's inference() reads each layer's output by position, but these nodes are named by "
            "keys. Load torch_pinion.pyg.to_positions(data) instead"
        )


def check_sampling(nodes: dict[str, Nodes], edge_counts: dict[EdgeType, int]) -> None:
    """For a sampler that PyG's `NodeLoader` or `LinkLoader` may be calling."""
    keyed = [name for name, own in nodes.items() if own.differ_from_positions]
    callers = (frame for frame in _frames() if any(frame.f_code is code for code in _COLLATING))
    if (caller := next(callers, None)) is None:
        return
    loader = caller.f_locals["self"]
    if isinstance(loader, NodeLoader) and (loader.input_data.input_type or "") in keyed:
        given = loader.input_nodes
        if loader.input_data.input_type is not None:
            given = None if isinstance(given, str) else given[1]
        if given is None or (isinstance(given, Tensor) and given.dtype == torch.bool):
            _refuse("all the nodes" if given is None else "the mask in input_nodes")
    if isinstance(data := loader.data, Data | HeteroData):
        counts = Features(nodes, edge_counts).layout(data)[1]
        for group, name, value, _ in attributes_of(data, counts):
            if group in keyed and not _is_read_by_key(storage_of(data, group), name, value):
                _refuse(f"the attribute {name!r}")
            if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
                raise TypeError(
                    f"PyG's own loaders cannot put {name!r} in a batch, as it does not hold "
                    "numbers. Remove it, or use torch_pinion.pyg's loaders"
                )


def _is_read_by_key(storage: Any, name: str, value: Any) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyG warns when it must guess `num_nodes`
        return isinstance(value, HashTensor) and bool(storage.is_node_attr(name))


def _refuse(what: str) -> None:
    raise ValueError(
        f"PyG's own loaders do not read {what} by key, so a node would get another's rows. Use "
        "torch_pinion.pyg.NeighborLoader or LinkNeighborLoader, or give the sampler and the loader "
        "torch_pinion.pyg.to_positions(data)"
    )
