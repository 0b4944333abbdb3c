"""Readers of saved formats that Pinion no longer writes. tests/fixtures has a file of each."""

from typing import Any

import torch
from torch import Tensor

from . import _C
from ._tables.hash_map import HashMap


class SamplerEdges1:
    """The edges of one type in a sampler's pickle of version 1, grouped by target."""

    _targets: HashMap
    _starts: Tensor
    _sources_and_ids: Tensor

    def edge_index(self) -> Tensor:
        sources, ids = self._sources_and_ids.cpu().unbind(1)
        targets = torch.as_tensor(self._targets.keys(), device="cpu")
        ends = torch.stack([sources, targets.repeat_interleave(self._starts.cpu().diff())])
        return torch.empty_like(ends).index_copy_(1, ids, ends)


def pop_sampler_edges(attributes: dict[str, Any]) -> dict[Any, Tensor] | None:
    """Each type's `edge_index`, if these are the attributes of a sampler of version 1."""
    edges = attributes.pop("_edges", None)
    return None if edges is None else {kind: each.edge_index() for kind, each in edges.items()}


def with_pyg_sampler_defaults(attributes: dict[str, Any]) -> dict[str, Any]:
    """Adds what the pickle of a `pinion.pyg.NeighborSampler` lacks in version 1."""
    from torch_geometric.sampler.base import SubgraphType

    defaults = {"_subgraph_type": SubgraphType.directional, "_keyed": frozenset(), "_misread": ()}
    return defaults | attributes


def pop_embedding_entries(attributes: dict[str, Any], weight: Tensor) -> dict[str, Tensor] | None:
    """The `state_dict` entries of the ids, if a pickled embedding has them in a `HashMap`."""
    if (ids := attributes.pop("_map", None)) is None:
        return None
    table = ids._table
    _, *entries = _C.entries_of(weight, table.keys_at(slice(len(weight))).native, table.kind)
    return dict(entries)
