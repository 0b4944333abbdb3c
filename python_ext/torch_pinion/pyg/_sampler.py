"""`data.NeighborSampler` as one of PyG's samplers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.sampler import BaseSampler, HeteroSamplerOutput, NumNeighbors, SamplerOutput
from torch_geometric.sampler.base import SubgraphType

from .. import _migrations
from .. import data as plain
from .._keys.column import NUMBER, Column
from .._keys.key_types import Encoded, KeyType
from ..data._columns import column_of, on_cpu
from ..data._sampler import Excluded, Seeds
from ..data._subgraph import ONLY_TYPE, EdgeType
from ._callers import check_sampling
from ._filtered_negatives import FilteredNegatives
from ._negatives import Negatives, node_arrivals
from ._source import Source


def _setting(name: str, read: Any = None) -> Any:
    """Setting it replaces the inner sampler, so that a shallow copy has settings of its own."""

    def get(self: "NeighborSampler") -> Any:
        return getattr(self._sampler, f"_{name}") if read is None else read(self._sampler)

    def put(self: "NeighborSampler", value: Any) -> None:
        self._sampler = self._checked(self._sampler._changed(name, value))

    return property(get, put)


def _fixed(name: str) -> Any:
    def refuse(self: "NeighborSampler", value: Any) -> None:
        raise AttributeError(f"{name} is read when the sampler is made; make another sampler")

    return property(fset=refuse)


class NeighborSampler(BaseSampler):  # type: ignore[misc]
    """Samples for PyG's `NodeLoader` and `LinkLoader`, where edges and inputs may hold raw ids.

    The arguments are those of `NeighborLoader`. Those that do not describe the graph are also
    attributes, and may be set.
    """

    seed = _setting("seed")
    replace = _setting("replace")
    disjoint = _setting("disjoint")
    strictly_before = _setting("strictly_before")
    time_window = _setting("time_window")
    temporal_strategy = _setting(
        "temporal_strategy", lambda own: "last" if own._last else "uniform"
    )
    time_attr, weight_attr, node_keys = map(_fixed, ("time_attr", "weight_attr", "node_keys"))
    keep_orig_edges = False
    _has_ambiguous_times = False
    _without_edges: frozenset[EdgeType] = frozenset()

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
        strictly_before: bool = False,
        time_window: Any = None,
        is_sorted: bool = False,
        share_memory: bool = False,
    ) -> None:
        source = Source(data)
        self._subgraph_type = SubgraphType(subgraph_type)
        self._nodes, self._time_attr = source.nodes(node_keys), time_attr
        self._edge_counts = {kind: source.edge_count(kind) for kind in source.edges}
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
        every = source.graph.edge_types if isinstance(source.graph, HeteroData) else []
        self._without_edges = frozenset(every) - source.edges.keys()

        def by_type(values: dict[Any, Any]) -> Any:
            return (values or None) if source.typed else next(iter(values.values()), None)

        self._sampler = plain.NeighborSampler(
            source.edges if source.typed else source.edges[ONLY_TYPE],
            self._fanouts_of(num_neighbors, list(source.edges)),
            seed=seed,
            replace=replace,
            disjoint=disjoint,
            edge_weight=by_type(weights),
            edge_time=by_type(edge_time),
            node_time=by_type(node_time),
            temporal_strategy=temporal_strategy,
            strictly_before=strictly_before,
            time_window=time_window,
            _more_node_types=source.node_types,
        )
        if time_attr is not None and node_time:
            self._has_ambiguous_times = source.may_be_edge_times(time_attr, self._nodes)
        self._checked(self._sampler)
        for nodes in self._nodes.values():
            if nodes.count is None:
                nodes.count = _count_of_positions(self._sampler._nodes(nodes.name))

    def _checked(self, sampler: plain.NeighborSampler) -> plain.NeighborSampler:
        """PyG takes ambiguous times for the nodes', which would defeat a limit on the edges'."""
        if self._has_ambiguous_times and (
            sampler._strictly_before or sampler._time_window is not None
        ):
            raise ValueError(
                f"time_attr: {self._time_attr!r} could belong to the nodes or the edges, as there "
                "are as many of each. Name it 'node_time' or 'edge_time'"
            )
        return sampler

    def _fanouts_of(self, given: Any, kinds: list[EdgeType]) -> Any:
        if isinstance(given, NumNeighbors) and isinstance(given.values, Mapping):
            named = {kind.to_tuple(): counts for kind, counts in given.values.items()}
            given = (dict.fromkeys(kinds, given.default) if given.default else {}) | named
        elif isinstance(given, NumNeighbors):
            given = given.values
        if isinstance(given, Mapping):
            return {kind: each for kind, each in given.items() if kind not in self._without_edges}
        return given

    @property
    def num_neighbors(self) -> Any:
        fanouts = {kind: list(each) for kind, each in self._sampler._fanouts.items()}
        return NumNeighbors(fanouts if self._sampler._typed else fanouts[ONLY_TYPE])

    @num_neighbors.setter
    def num_neighbors(self, value: Any) -> None:
        fanouts = self._fanouts_of(value, list(self._sampler._fanouts))
        self._sampler = self._sampler._changed("num_neighbors", fanouts)

    @property
    def subgraph_type(self) -> Any:
        return self._subgraph_type

    @subgraph_type.setter
    def subgraph_type(self, value: Any) -> None:
        self._subgraph_type = SubgraphType(value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_migrations.with_pyg_sampler_defaults(state))

    def set_epoch(self, epoch: int) -> None:
        self._sampler.set_epoch(epoch)

    def sample_from_nodes(self, index: Any, **kwargs: Any) -> Any:
        check_sampling(self._nodes, self._edge_counts)
        return self._from_nodes(index, on_cpu(index.node))

    def sample_from_edges(self, index: Any, neg_sampling: Any = None) -> Any:
        check_sampling(self._nodes, self._edge_counts)
        names = (index.input_type or ONLY_TYPE)[::2]
        ends = zip(names, (index.row, index.col), strict=True)
        sources, targets = (
            self._nodes[name].positions(on_cpu(ids), "edge_label_index") for name, ids in ends
        )
        return self._from_edges(index, sources, targets, neg_sampling)

    def _sample(self, seeds: Seeds, excluded: Excluded = ()) -> Any:
        induced = self._subgraph_type == SubgraphType.induced
        fields = self._sampler._sample(seeds, induced, excluded)
        node, ends, edge, node_counts, edge_counts, batch = fields
        if self._sampler._typed:
            output = HeteroSamplerOutput
            row, col = ({kind: pair[end] for kind, pair in ends.items()} for end in (0, 1))
        else:
            output, (row, col) = SamplerOutput, ends
        counts = (None, None) if induced else (node_counts, edge_counts)
        out = output(node, row, col, edge, batch if self._sampler._disjoint else None, *counts)
        if self._subgraph_type != SubgraphType.bidirectional:
            return out
        return out.to_bidirectional(True) if self.keep_orig_edges else out.to_bidirectional()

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
        self,
        index: Any,
        sources: Tensor,
        targets: Tensor,
        negatives: Any,
        time_kind: str = NUMBER,
        excluded_types: Sequence[EdgeType] = (),
        filtered: FilteredNegatives | None = None,
    ) -> Any:
        """`sources` and `targets` are positions."""
        names, positives, label = (index.input_type or ONLY_TYPE)[::2], len(sources), index.label
        ends = [sources, targets]
        excluded = self._excluded(excluded_types, names, ends)
        if negatives is not None:
            generator = self._sampler._generator(map(column_of, [*ends, index.input_id]))
            count = math.ceil(positives * negatives.amount)
            if filtered is not None:
                limits = index.time, time_kind, self._needs_earlier_sighting()
                drawn = list(filtered.draw(negatives, count, sources, limits, generator))
            else:
                drawn = [None, None]
                for end in (0, 1) if negatives.is_binary() else (1,):
                    own = self._negatives_of(
                        names[end], ("src_weight", "dst_weight")[end], negatives
                    )
                    drawn[end] = own.draw(count, index.time, time_kind, generator)
            ends = [
                each if more is None else torch.cat([each, more])
                for each, more in zip(ends, drawn, strict=True)
            ]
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

        out = self._sample(seeds, excluded)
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

    def _excluded(
        self, kinds: Sequence[EdgeType], names: tuple[str, ...], ends: list[Tensor]
    ) -> Excluded:
        """The label edges in each direction in which an edge of these types could join them."""
        if not kinds:
            return ()
        ids = [self._nodes[name].ids(each) for name, each in zip(names, ends, strict=True)]
        return [
            (kind, ids[first], ids[1 - first])
            for kind in kinds
            for first in (0, 1)
            if kind[::2] == (names[first], names[1 - first])
        ]

    def _needs_earlier_sighting(self) -> bool:
        """A node with a time of its own exists at that time, even with `strictly_before`."""
        return bool(self.strictly_before) and not self._sampler._node_times

    def _negatives_of(self, name: str, weight_name: str, sampling: Any) -> Negatives:
        weight, known = getattr(sampling, weight_name), self._negatives.get((name, weight_name))
        if known is None or known.weight is not weight:
            nodes = self._nodes[name]
            known = Negatives(
                nodes, weight, node_arrivals(nodes, self._sampler._node_times.get(name))
            )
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
