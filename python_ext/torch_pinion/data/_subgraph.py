"""What a sampler returns."""

import functools
from typing import Any, NamedTuple

import torch

EdgeType = tuple[str, str, str]  # source, relation and target

ONLY_TYPE: EdgeType = ("", "", "")


class Subgraph(NamedTuple):
    """In a graph with types, each field is a dict by node type or by edge type."""

    nodes: Any  # raw ids: the seeds as given, then each other node once
    edge_index: Any  # [2, edges]: the positions in `nodes` of each source and target
    edge_ids: Any  # the edges' positions in the graph's `edge_index`
    node_counts: Any  # the seeds, and the new nodes of each hop
    edge_counts: Any  # the edges of each hop

    @property
    def batch(self) -> Any:
        """In a disjoint sample, the position of each node's seed. Otherwise `None`."""
        return None


class DisjointSubgraph(Subgraph):
    """Loaders rebuild a named tuple from its fields alone, so `batch` is recomputed from them."""

    @functools.cached_property
    def batch(self) -> Any:
        typed = isinstance(self.edge_index, dict)
        edges = self.edge_index if typed else {ONLY_TYPE: self.edge_index}
        node_counts = self.node_counts if typed else {"": self.node_counts}
        edge_counts = self.edge_counts if typed else {ONLY_TYPE: self.edge_counts}
        device = next(iter(edges.values())).device
        batch = {name: torch.arange(sum(each), device=device) for name, each in node_counts.items()}
        hops = [
            edges[kind].split(list(edge_counts[kind]), 1) for kind in edges if edge_counts[kind]
        ]
        for hop in zip(*hops, strict=True):
            for (source, _, target), (rows, columns) in zip(edges, hop, strict=True):
                batch[source][rows] = batch[target][columns]
        return batch if typed else batch[""]


Subgraph.__module__ = DisjointSubgraph.__module__ = "torch_pinion.data._sampler"  # for pickles
