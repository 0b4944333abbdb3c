"""`data.NeighborSampler` as one of PyG's samplers."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, NumNeighbors, SamplerOutput
from torch_geometric.sampler.base import SubgraphType

from .. import _migrations
from .. import data as plain
from .._keys.column import NUMBER, Column
from .._keys.key_types import Encoded, KeyType
from .._tables.hash_tensor import HashTensor
from ..data._columns import column_of, on_cpu
from ..data._sampler import Seeds
from ..data._subgraph import ONLY_TYPE
from ._negatives import Negatives
from ._nodes import Nodes
from ._source import Source


class NeighborSampler(BaseSampler):  # type: ignore[misc]
    """Samples for PyG's `NodeLoader` and `LinkLoader`, where edges and inputs may hold raw ids.

    The arguments are those of `NeighborLoader`.
    """

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        *,
        seed: int | None = None,
        subgraph_type: Any = "directional",
        replace: bool = False,
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        node_keys: Any = None,
    ) -> None:
        source = Source(data)
        self._subgraph_type = SubgraphType(subgraph_type)
        self._nodes = source.nodes(node_keys)
        self._negatives: dict[tuple[str, str], Negatives] = {}
        edge_time, node_time = (
            ({}, {}) if time_attr is None else source.times(time_attr, self._nodes)
        )
        weights = (
            {}
            if weight_attr is None
            else source.in_edge_order(weight_attr, source.edge_values(weight_attr))
        )
        if weight_attr is not None and not weights:
            raise ValueError(f"weight_attr: {weight_attr!r} is not an attribute of any edges")
        if isinstance(num_neighbors, NumNeighbors):
            num_neighbors = num_neighbors.get_values(list(source.edges) if source.typed else None)

        def by_type(values: dict[Any, Any]) -> Any:
            return (values or None) if source.typed else next(iter(values.values()), None)

        self._sampler = plain.NeighborSampler(
            by_type(source.edges),
            num_neighbors,
            seed=seed,
            replace=replace,
            disjoint=disjoint,
            edge_weight=by_type(weights),
            edge_time=by_type(edge_time),
            node_time=by_type(node_time),
            temporal_strategy=temporal_strategy,
            _more_node_types=source.node_types,
        )
        for nodes in self._nodes.values():
            if nodes.count is None:
                nodes.count = _count_of_positions(self._sampler._nodes(nodes.name))
        self._keyed = frozenset(
            name for name, own in self._nodes.items() if own.differ_from_positions()
        )
        self._misread = tuple(
            name for group in self._keyed for name in _by_position(source, self._nodes[group])
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_migrations.with_pyg_sampler_defaults(state))

    def set_epoch(self, epoch: int) -> None:
        self._sampler.set_epoch(epoch)

    def sample_from_nodes(self, index: Any, **kwargs: Any) -> Any:
        self._warn_of_attributes()
        # For a mask, or without input nodes, PyG makes `input_id` equal to `node`.
        ids = index.input_id
        if (index.input_type or "") in self._keyed and ids is not None and ids.equal(index.node):
            _warn("a mask, or no input_nodes,")
        return self._from_nodes(index, on_cpu(index.node))

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> Any:
        self._warn_of_attributes()
        names = (index.input_type or ONLY_TYPE)[::2]
        ends = zip(names, (index.row, index.col), strict=True)
        sources, targets = (
            self._nodes[name].positions(on_cpu(ids), "edge_label_index") for name, ids in ends
        )
        return self._from_edges(index, sources, targets, neg_sampling)

    def _warn_of_attributes(self) -> None:
        if self._misread:
            _warn(f"the attribute {self._misread[0]!r}")

    def _sample(self, seeds: Seeds) -> Any:
        induced = self._subgraph_type == SubgraphType.induced
        node, ends, edge, node_counts, edge_counts, batch = self._sampler._sample(seeds, induced)
        if self._sampler._typed:
            output = HeteroSamplerOutput
            row, col = ({kind: pair[end] for kind, pair in ends.items()} for end in (0, 1))
        else:
            output, (row, col) = SamplerOutput, ends
        counts = (None, None) if induced else (node_counts, edge_counts)
        out = output(node, row, col, edge, batch if self._sampler._disjoint else None, *counts)
        return out.to_bidirectional() if self._subgraph_type == SubgraphType.bidirectional else out

    def _from_nodes(self, index: Any, ids: Column, time_kind: str = NUMBER) -> Any:
        name = index.input_type or ""
        if name not in self._sampler._node_types:
            raise ValueError(
                f"the input nodes' type must be one of {self._sampler._node_types}, not {name!r}"
            )
        out = self._sample({name: (ids, _time_column(index.time, time_kind))})
        out.metadata = index.input_id, _decoded(index.time, time_kind)
        return out

    def _from_edges(
        self, index: Any, sources: Tensor, targets: Tensor, negatives: Any, time_kind: str = NUMBER
    ) -> Any:
        """`sources` and `targets` are positions."""
        names, positives, label = (index.input_type or ONLY_TYPE)[::2], len(sources), index.label
        ends = [sources, targets]
        if negatives is not None:
            generator = self._sampler._generator(map(column_of, [*ends, index.input_id]))
            count = math.ceil(positives * negatives.amount)
            for end in (0, 1) if negatives.is_binary() else (1,):
                source = self._negatives_of(
                    names[end], "dst_weight" if end else "src_weight", negatives
                )
                ends[end] = torch.cat(
                    [ends[end], source.draw(count, index.time, time_kind, generator)]
                )
            if negatives.is_binary():
                label = torch.ones(positives, device="cpu") if label is None else label
                label = torch.cat([label, label.new_zeros(count, *label.shape[1:])])

        # For each seed, the index of the positive edge that it belongs to.
        owners = torch.cat([torch.arange(len(each), device="cpu") % positives for each in ends])
        times = None if index.time is None else index.time[owners]
        groups = (
            {names[0]: torch.cat(ends)}
            if names[0] == names[1]
            else dict(zip(names, ends, strict=True))
        )
        seeds, places, start = {}, [], 0
        for name, positions in groups.items():
            own_times = None if times is None else times[start : start + len(positions)]
            start += len(positions)
            if self._sampler._disjoint:
                places.append(torch.arange(len(positions), device="cpu"))
            else:
                positions, inverse = positions.unique(return_inverse=True)
                places.append(inverse)
            seeds[name] = self._nodes[name].ids(positions), _time_column(own_times, time_kind)

        out = self._sample(seeds)
        if isinstance(out.batch, dict):
            out.batch = {name: owners[batch] for name, batch in out.batch.items()}
        elif out.batch is not None:
            out.batch = owners[out.batch]
        source_places, target_places = torch.cat(places).tensor_split([len(ends[0])])
        time = _decoded(None if times is None else times[: len(ends[0])], time_kind)
        if negatives is None or negatives.is_binary():
            out.metadata = index.input_id, torch.stack([source_places, target_places]), label, time
        else:
            others = target_places[positives:].view(-1, positives).t().squeeze(1).contiguous()
            out.metadata = index.input_id, source_places, target_places[:positives], others, time
        return out

    def _negatives_of(self, name: str, weight_name: str, sampling: Any) -> Negatives:
        weight, known = getattr(sampling, weight_name), self._negatives.get((name, weight_name))
        if known is None or known.weight is not weight:
            known = Negatives(self._nodes[name], weight, self._sampler._node_times.get(name))
            self._negatives[name, weight_name] = known
        return known


def _time_column(times: Tensor | None, kind: str) -> Column | None:
    return None if times is None else column_of(times, kind)


def _decoded(times: Tensor | None, kind: str) -> Any:
    return None if times is None else KeyType(kind).decode(Encoded(times))


def _count_of_positions(ids: Column) -> int | None:
    values = ids.runs[0].values
    if ids.category != NUMBER or values.dtype != torch.int64:
        return None
    return max(int(values.max()) + 1, 0) if len(values) > 0 else 0


def _by_position(source: Source, nodes: Nodes) -> list[str]:
    """The attributes of keyed nodes that are not looked up by key."""
    own = {} if source.store is not None else source.attributes(nodes.name)
    return [
        name
        for name, value in own.items()
        if not isinstance(value, HashTensor)
        and tuple(getattr(value, "shape", ())[:1]) == (nodes.count,)
        and "edge" not in name
    ]


def _warn(what: str) -> None:
    warnings.warn(
        f"PyG's own loaders read {what} by position, but these nodes are named by keys, so batches "
        "may get the wrong rows. Use torch_pinion.pyg.NeighborLoader or LinkNeighborLoader",
        stacklevel=3,
    )
