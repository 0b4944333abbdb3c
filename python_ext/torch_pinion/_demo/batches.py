"""Mini-batches of raw ids: sampled on the CPU, with their rows gathered by key."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import torch_pinion as pinion

from .graphs import Graph

FANOUT = 10


class Batch(NamedTuple):
    features: Tensor  # [nodes, width]: the seeds, then their 1-hop and 2-hop neighbours
    edge_index: Tensor  # [2, edges], as row numbers in `features`: the seeds' edges first
    labels: Tensor  # [seeds]
    near_nodes: int  # the seeds and their neighbours
    near_edges: int


class Batches:
    """`features_of` turns raw ids into rows."""

    def __init__(self, graph: Graph, features_of: Callable[[Tensor], Tensor], seed: int) -> None:
        self.features_of = features_of
        self.labels = pinion.HashTensor(graph.ids, graph.labels)
        both_ways = torch.cat([graph.edges, graph.edges.flip(1)]).t()
        self.sampler = pinion.data.NeighborSampler(both_ways, [FANOUT, FANOUT], seed=seed)
        self.generator = torch.Generator().manual_seed(seed)

    def epoch(self, number: int, ids: Tensor, size: int) -> Iterator[Batch]:
        self.sampler.set_epoch(number)
        for seeds in ids[torch.randperm(len(ids), generator=self.generator)].split(size):
            found = self.sampler.sample(seeds)
            near = sum(found.node_counts[:2]), found.edge_counts[0]
            yield Batch(self.features_of(found.nodes), found.edge_index, self.labels[seeds], *near)


def gatherer(graph: Graph, pin: bool) -> Callable[[Tensor], Tensor]:
    """With `pin`, rows go straight into pinned memory, and the Prefetcher need not stage them."""
    table = pinion.HashTensor(graph.ids, graph.features)
    return lambda ids: table.get(ids, out=torch.empty(len(ids), table.size(1), pin_memory=pin))
