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
    """Adds what the pickle of a `pinion.pyg.NeighborSampler` lacks in versions 1 and 2."""
    from torch_geometric.sampler.base import SubgraphType

    defaults = {"_subgraph_type": SubgraphType.directional, "_time_attr": None}
    return (
        defaults | {"_edge_counts": {}} | attributes | {"_negatives": {}}
    )  # a cache, whose entries have changed


def pop_embedding_ids(
    attributes: dict[str, Any], width: int
) -> tuple[Any, dict[str, Tensor]] | None:
    """The settings and the ids, if these are the attributes of an embedding of version 1."""
    if (ids := attributes.pop("_map", None)) is None:
        return attributes.pop("_ids", None)  # type: ignore[no-any-return]
    keys = ids._table.keys_at(slice(len(attributes["_parameters"]["weight"])))
    return (width,), _C.fields_of(keys.native, ids._table.kind)


def embedding_seed(
    entries: dict[str, Any], metadata: dict[str, Any], own: int | None
) -> dict[str, Tensor]:
    """The seed of a `state_dict` with four entries, which `torch.save` kept in its metadata."""
    has_seed = "keys" in entries and "seed" not in entries and "seed" in metadata
    return (
        {"seed": torch.tensor(metadata["seed"], device="cpu")} if has_seed and own is None else {}
    )
