"""The graphs that every sampler gets, and DGL and pyg-lib. Their processes have no Pinion."""

import os
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from peer_process import serve
from torch import Tensor

FANOUTS = [15, 10, 5]
SEEDS = 1024
BATCHES = 8
LATEST = 10**9
POWER = 2.5  # of the degrees' power law


@dataclass(frozen=True)
class Shape:
    nodes: int
    edges: int
    power_law: bool = False
    timed: bool = False


class Contender:
    """Subclasses build a graph from `ends` and `times`, and return the number of sampled edges."""

    def load(self, fields: dict[str, Any]) -> None:
        self.graph: Any = None
        self.shape = shape = Shape(**fields)
        rng = np.random.default_rng(0)
        if shape.power_law:  # the same nodes are popular as sources and as targets
            ranks = rng.random((2, shape.edges)) ** ((POWER - 1) / (POWER - 2)) * shape.nodes
            ends = rng.permutation(shape.nodes)[ranks.astype(np.int64)]
        else:
            ends = rng.integers(shape.nodes, size=(2, shape.edges))
        self.ends = torch.from_numpy(ends)
        self.times = torch.from_numpy(rng.integers(LATEST, size=shape.edges * shape.timed))
        self.rng = rng

    def make(self) -> Any:
        raise NotImplementedError

    def sample(self, seeds: Tensor, times: Tensor) -> int:
        raise NotImplementedError

    def named(self, seeds: Tensor) -> Tensor:
        return seeds

    def build(self) -> list[float]:
        self.graph = None
        start = time.perf_counter_ns()
        self.graph = self.make()
        return [time.perf_counter_ns() - start]

    def turn(self) -> list[float]:
        """Nanoseconds for each sampled edge, in each of several new batches."""
        results = []
        for _ in range(BATCHES):
            count = min(SEEDS, self.shape.nodes)
            seeds = self.named(torch.from_numpy(self.rng.choice(self.shape.nodes, count, False)))
            times = torch.from_numpy(self.rng.integers(LATEST // 2, LATEST, count))
            start = time.perf_counter_ns()
            edges = self.sample(seeds, times)
            results.append((time.perf_counter_ns() - start) / max(edges, 1))
        return results


class Dgl(Contender):
    """Its defaults were the fastest: int64 ids, and the fused sampler."""

    def make(self) -> Any:
        os.environ["DGLBACKEND"] = "pytorch"
        import dgl  # type: ignore[import-not-found]

        self.sampler = dgl.dataloading.NeighborSampler(FANOUTS[::-1])
        graph = dgl.graph(tuple(self.ends), num_nodes=self.shape.nodes).formats("csc")
        graph.create_formats_()
        return graph

    def sample(self, seeds: Tensor, times: Tensor) -> int:
        return sum(block.num_edges() for block in self.sampler.sample(self.graph, seeds)[2])


class PygLib(Contender):
    def make(self) -> Any:
        """As PyG does, but with two radix sorts for times, which beat its `lexsort`."""
        import pyg_lib  # type: ignore[import-not-found]

        self.library, (sources, targets) = pyg_lib, self.ends
        by_time = pyg_lib.ops.index_sort(self.times, LATEST)[1] if self.shape.timed else None
        targets, order = pyg_lib.ops.index_sort(
            targets if by_time is None else targets[by_time], self.shape.nodes
        )
        order = order if by_time is None else by_time[order]
        starts = torch._convert_indices_from_coo_to_csr(targets, self.shape.nodes)
        return starts, sources[order], None if by_time is None else self.times[order]

    def sample(self, seeds: Tensor, times: Tensor) -> int:
        starts, sources, edge_time = self.graph
        temporal = {"edge_time": edge_time, "seed_time": times, "disjoint": True}
        options = temporal if self.shape.timed else {}
        sample = self.library.sampler.neighbor_sample
        return len(sample(starts, sources, seeds, FANOUTS, csc=True, **options)[0])


class _Child:
    def choose(self, name: str) -> None:
        self._chosen = {"DGL": Dgl, "pyg-lib": PygLib}[name]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen, name)


if __name__ == "__main__":
    serve(_Child())
