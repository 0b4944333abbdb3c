"""PyG's `LinkNeighborLoader`, on Pinion's sampler."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric import loader
from torch_geometric.sampler import NegativeSampling

from .._keys.values import read_values
from ..data._subgraph import ONLY_TYPE, EdgeType
from ._filtered_negatives import FilteredNegatives, first_sightings
from ._label_times import check_precision
from ._loading import Loading, check_length
from ._negatives import Negatives, node_arrivals
from ._sampler import NeighborSampler
from ._source import Source, positions_of_ends


class LinkNeighborLoader(Loading, loader.LinkNeighborLoader):  # type: ignore[misc]
    """PyG's `LinkNeighborLoader`, with its arguments and batches. Nodes may be named by keys.

    `node_keys`, `seed`, `strictly_before` and `time_window` are as for `NeighborLoader`. The seed
    also fixes the negatives.

    Args:
        exclude_label_edges: Samples as if no edge joined the two ends of any of the batch's label
            edges, in either direction. With types, `True` for all edge types, or a list of them.
        filter_negatives: Draws no negative that is an edge of the graph or a label edge. With edge
            times, draws only nodes that have been an end of an edge by then.
    """

    _base, _sampler_name = loader.LinkLoader, "link_sampler"

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: NeighborSampler | None = None,
        directed: bool = True,
        *,
        node_keys: Any = None,
        seed: int | None = None,
        strictly_before: bool = False,
        time_window: Any = None,
        exclude_label_edges: Any = False,
        filter_negatives: bool = False,
        **kwargs: Any,
    ) -> None:
        if time_attr is not None and edge_label_time is None:
            raise ValueError("time_attr needs edge_label_time")
        source = self._read(
            data,
            neighbor_sampler,
            num_neighbors,
            seed=seed,
            subgraph_type=subgraph_type if directed else "induced",
            replace=replace,
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            time_attr=time_attr,
            weight_attr=weight_attr,
            node_keys=node_keys,
            strictly_before=strictly_before,
            time_window=time_window,
        )
        kind, ends = (
            _type_and_ends(source, edge_label_index)
            if source.typed
            else (ONLY_TYPE, edge_label_index)
        )
        if ends is None and kind not in source.edges:
            raise ValueError(f"edge_label_index: the graph has no edges of the type {kind}")
        ends = source.edges[kind] if ends is None else ends
        positions = positions_of_ends(kind, ends, self._neighbors._nodes, "edge_label_index")
        count = positions.size(1)
        if edge_label is not None:
            edge_label = read_values(edge_label, None, "cpu")
            check_length("edge_label", edge_label, count)
        times = self._read_times(edge_label_time, "edge_label_time", count)
        if times is not None and self._neighbors.strictly_before:
            check_precision(source, self._neighbors, kind, times, self._time_kind)
        self._excluded_types = _types_to_exclude(source, self._neighbors, exclude_label_edges)
        self._filtered: FilteredNegatives | None = None
        negatives = (
            NegativeSampling("binary", neg_sampling_ratio)
            if neg_sampling_ratio
            else NegativeSampling.cast(neg_sampling)
        )
        if filter_negatives:
            self._filtered = _filter(source, self._neighbors, kind, positions, negatives)
            limits = times, self._time_kind, self._neighbors._needs_earlier_sighting()
            kept = self._filtered.possible(positions[0], limits).nonzero().view(-1)
            if len(kept) < count:
                _report_left_out(count, len(kept), kwargs)
                if edge_label is not None:  # PyG adds 1 if any label is 0, which may be left out
                    shift = negatives.is_binary() and edge_label.min() == 0
                    edge_label = (edge_label + 1 if shift else edge_label)[kept]
                given = kwargs.get("input_id")
                kwargs["input_id"] = kept if given is None else given[kept]
                positions, times = positions[:, kept], None if times is None else times[kept]
        inputs = (
            (kind, positions) if source.typed else positions,
            edge_label,
            times,
            negatives,
            None,
            transform,
            transform_sampler_output,
        )
        options = kwargs | {"filter_per_worker": filter_per_worker}
        self._start(data, positions.size(1), inputs, options)
        self.edge_label_index = edge_label_index

    def _sample(self, inputs: Any) -> Any:
        return self._neighbors._from_edges(
            inputs,
            inputs.row,
            inputs.col,
            self.neg_sampling,
            self._time_kind,
            self._excluded_types,
            self._filtered,
        )


def _types_to_exclude(source: Source, neighbors: NeighborSampler, given: Any) -> list[EdgeType]:
    kinds = list(neighbors._sampler._fanouts)
    if isinstance(given, bool):
        return kinds if given else []
    if not source.typed or not isinstance(given, list | tuple | set):
        raise TypeError("exclude_label_edges must be a bool, or with types a list of edge types")
    is_one = isinstance(given, tuple) and all(isinstance(each, str) for each in given)
    chosen = [source.canonical(each) for each in ([given] if given and is_one else given)]
    if unknown := [each for each in chosen if each not in (*kinds, *neighbors._without_edges)]:
        raise ValueError(f"exclude_label_edges has {unknown[0]!r}, which is not one of {kinds}")
    return [kind for kind in kinds if kind in chosen]


def _filter(
    source: Source, neighbors: NeighborSampler, kind: EdgeType, labelled: Tensor, sampling: Any
) -> FilteredNegatives:
    if sampling is None:
        raise ValueError("filter_negatives needs neg_sampling or neg_sampling_ratio")
    nodes, core = neighbors._nodes, neighbors._sampler
    edge_times = {}
    if core._timed and not core._node_times:
        if neighbors._time_attr is None:
            raise ValueError("filter_negatives: this saved sampler lacks time_attr; make it again")
        edge_times = source.times(neighbors._time_attr, nodes)[0]
    arrivals = {
        name: first_sightings(source, edge_times, nodes, name)
        or node_arrivals(nodes[name], core._node_times.get(name))
        for name in {*kind[::2]}
    }
    sources, targets = (
        Negatives(nodes[name], weight, arrivals[name])
        for name, weight in zip(kind[::2], (sampling.src_weight, sampling.dst_weight), strict=True)
    )
    if kind in source.edges:
        edges = positions_of_ends(kind, source.edges[kind], nodes, "edge_index")
        labelled = torch.cat([labelled, edges], 1)
    return FilteredNegatives(sampling, sources, targets, labelled)


def _report_left_out(count: int, kept: int, options: dict[str, Any]) -> None:
    cause = (
        f"filter_negatives: {count - kept} of the {count} label edges can have no negative, as "
        "each pair that could be drawn is an edge, or has a node that has not been seen by then"
    )
    if kept == 0:
        raise ValueError(f"{cause}. Give later label edges, or do not filter")
    given = options.get("sampler")
    given = options.get("batch_sampler") if given is None else given
    # A trainer that makes the loader again gives it a sampler of the edges that were kept.
    if given is not None and len(getattr(getattr(given, "sampler", given), "dataset", ())) != kept:
        raise ValueError(
            f"{cause}. Your sampler counts them, so remove them from edge_label_index. A loader "
            "without a sampler gives the others, and names them in input_id"
        )
    warnings.warn(f"{cause}. The loader leaves them out", stacklevel=3)


def _type_and_ends(source: Source, given: Any) -> tuple[Any, Any]:
    if isinstance(given, tuple | list) and len(given) > 1:
        kind, ends = (given, None) if isinstance(given[0], str) else given[:2]
        kind = source.canonical(kind)
        if (
            isinstance(kind, tuple | list)
            and len(kind) == 3
            and {*kind[::2]} <= {*source.node_types}
        ):
            return tuple(kind), ends
    raise ValueError(
        "edge_label_index must be an edge type between the node types "
        f"{source.node_types}, or a pair of one and its edges"
    )
