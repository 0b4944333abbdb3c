"""Uniform neighbour sampling on a graph whose nodes are raw ids."""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._keys.column import NUMBER
from .._keys.encoding import as_keys, unique
from .._tables.hash_map import HashMap

EdgeType = tuple[str, str, str]  # source, relation and target

_ONLY_TYPE: EdgeType = ("", "", "")


class Subgraph(NamedTuple):
    """In a graph with types, each field is a dict by node type or by edge type."""

    nodes: Any  # raw ids: the seeds as given, then each other node once
    edge_index: Any  # [2, edges]: the positions in `nodes` of each source and target
    edge_ids: Any  # the edges' positions in the graph's `edge_index`
    node_counts: Any  # the seeds, and the new nodes of each hop
    edge_counts: Any  # the edges of each hop


class NeighborSampler:
    """Follows edges backwards from seed nodes, sampling each node's without replacement.

    Args:
        edge_index: The integer ids of sources and targets, of shape [2, edges]. For a graph with
            types, a dict of those by (source type, relation, target type).
        num_neighbors: How many edges to take of each node in each hop; -1 takes all. It may be a
            dict by edge type.
        seed: Makes a sample depend only on this, the epoch and the seed nodes. Without it, samples
            come from PyTorch's CPU generator.
    """

    def __init__(
        self,
        edge_index: Tensor | Mapping[EdgeType, Tensor],
        num_neighbors: Sequence[int] | Mapping[EdgeType, Sequence[int]],
        *,
        seed: int | None = None,
    ) -> None:
        self._typed = isinstance(edge_index, Mapping)
        graph = edge_index if isinstance(edge_index, Mapping) else {_ONLY_TYPE: edge_index}
        self._fanouts = _checked_fanouts(num_neighbors, list(graph))
        self._edges = {kind: _Edges(edges) for kind, edges in graph.items()}
        self._seed = None if seed is None else operator.index(seed)
        self._epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """With a `seed`, gives other samples from now on, in workers that are running too."""
        self._epoch.fill_(operator.index(epoch))

    def sample(self, seeds: Any, node_type: str | None = None) -> Subgraph:
        """`node_type` is that of the seeds, in a graph with types."""
        types = {name for source, _, target in self._edges for name in (source, target)}
        if (node_type not in types) if self._typed else (node_type is not None):
            known = f"one of {sorted(types)}" if self._typed else "None in a graph without types"
            raise ValueError(f"sample: node_type must be {known}, not {node_type!r}")
        seeds = _checked_ids("the seeds", seeds, dims=1)
        found = {name: _Nodes(seeds[: None if name == (node_type or "") else 0]) for name in types}
        draws = torch.randint(2**63 - 1, (len(self._edges),), generator=self._generator(seeds))

        pairs, edge_ids = defaultdict(list), defaultdict(list)
        for hop, fanouts in enumerate(zip(*self._fanouts.values(), strict=True)):
            for (kind, edges), fanout, draw in zip(
                self._edges.items(), fanouts, draws.tolist(), strict=True
            ):
                targets, first = found[kind[2]].frontier
                sources, owners, ids = edges.sample(targets, fanout, draw + hop)
                pairs[kind].append(torch.stack([found[kind[0]].add(sources), owners + first]))
                edge_ids[kind].append(ids)
            for nodes in found.values():
                nodes.end_hop()

        none = seeds.new_empty(2, 0)
        parts: list[dict[Any, Any]] = [
            {name: torch.cat(found[name].hops) for name in sorted(types)},
            {kind: torch.cat([none, *pairs[kind]], dim=1) for kind in self._edges},
            {kind: torch.cat([none[0], *edge_ids[kind]]) for kind in self._edges},
            {name: [len(hop) for hop in found[name].hops] for name in sorted(types)},
            {kind: [len(hop) for hop in edge_ids[kind]] for kind in self._edges},
        ]
        return Subgraph(*(part if self._typed else part.popitem()[1] for part in parts))

    def _generator(self, seeds: Tensor) -> torch.Generator | None:
        if self._seed is None:
            return None
        # Python's hash of integers is the same in every process.
        state = hash((self._seed, int(self._epoch), *seeds.tolist()))
        return torch.Generator().manual_seed(state % 2**63)


class _Edges:
    """The edges of one type, grouped by target."""

    def __init__(self, edge_index: Any) -> None:
        edge_index = _checked_ids("edge_index", edge_index, dims=2)
        if len(edge_index) != 2:
            raise ValueError(
                f"edge_index must have 2 rows, not the shape {tuple(edge_index.shape)}"
            )
        targets, groups = unique(edge_index[1])
        self._targets = HashMap(targets)
        self._starts = torch.cat([groups.new_zeros(1), groups.bincount().cumsum(0)])
        order = groups.argsort(stable=True)
        # Side by side, so that an edge costs one visit to memory.
        self._sources_and_ids = torch.stack([edge_index[0, order], order], dim=1)

    def sample(self, targets: Tensor, fanout: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each sampled edge's source, its target's position in `targets`, and its id."""
        picks, owners = _C.sample_edges(self._starts, self._targets.find(targets), fanout, seed)
        sources, ids = self._sources_and_ids.index_select(0, picks).unbind(1)
        return sources, owners, ids


class _Nodes:
    """The nodes of one type that a sample has reached, hop by hop."""

    def __init__(self, seeds: Tensor) -> None:
        self.hops = [seeds]
        self._new: list[Tensor] = []
        self._rows = HashMap(dtype=torch.int64, device="cpu")
        rows = self._rows.insert(seeds)
        # A repeated seed keeps its place, and an edge from it names its first.
        self._repeats = len(seeds) - len(self._rows)
        self._firsts = _first_positions(rows, len(self._rows)) if self._repeats else rows

    @property
    def frontier(self) -> tuple[Tensor, int]:
        """The last hop's ids, and the position of the first."""
        return self.hops[-1], sum(map(len, self.hops[:-1]))

    def add(self, ids: Tensor) -> Tensor:
        """Returns their positions."""
        known = len(self._rows)
        rows = self._rows.insert(ids)
        self._new.append(self._rows._table.keys[known : len(self._rows)])
        if not self._repeats:
            return rows
        seeds = len(self._firsts)
        return self._firsts[rows.clamp(max=seeds - 1)].where(rows < seeds, rows + self._repeats)

    def end_hop(self) -> None:
        self.hops.append(torch.cat([self.hops[0][:0], *self._new]))
        self._new = []


def _first_positions(rows: Tensor, count: int) -> Tensor:
    positions = torch.arange(len(rows), device="cpu")
    return rows.new_empty(count).scatter_reduce_(0, rows, positions, "amin", include_self=False)


def _checked_ids(name: str, ids: Any, dims: int) -> Tensor:
    keys, key_type = as_keys(ids)
    tensor = keys.items.cpu().as_subclass(Tensor)
    inexact = tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool
    if tensor.numel() > 0 and (inexact or key_type.kind != NUMBER):
        raise TypeError(f"{name} must hold integer ids, not {key_type}")
    if tensor.dim() != dims:
        raise ValueError(f"{name} must have {dims} dimension(s), not {tensor.dim()}")
    wide = tensor.to(torch.int64)
    if tensor.dtype == torch.uint64 and bool((wide < 0).any()):
        raise ValueError(f"{name} must fit int64; use .view(torch.int64) on all ids")
    return wide


def _checked_fanouts(
    num_neighbors: Sequence[int] | Mapping[EdgeType, Sequence[int]], kinds: list[EdgeType]
) -> dict[EdgeType, list[int]]:
    if not kinds or not all(isinstance(kind, tuple) and len(kind) == 3 for kind in kinds):
        raise ValueError(f"edge types must be (source, relation, target), but these are {kinds}")
    if not isinstance(num_neighbors, Mapping):
        num_neighbors = dict.fromkeys(kinds, num_neighbors)
    if set(num_neighbors) != set(kinds):
        raise ValueError(f"num_neighbors must name the edge types {kinds}, and no others")
    fanouts = {kind: [operator.index(n) for n in num_neighbors[kind]] for kind in kinds}
    if len({len(hops) for hops in fanouts.values()}) > 1:
        raise ValueError("num_neighbors must have as many hops for every edge type")
    if any(fanout < -1 for hops in fanouts.values() for fanout in hops):
        raise ValueError("num_neighbors must be counts, or -1 for all")
    return fanouts
