"""`NeighborSampler`: the Python wrapper of ops/graph/graph.h."""

import copyreg
import operator
from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from .. import _C, _compat, _migrations
from .._device.storages import share
from .._keys.column import Column
from .._keys.key_types import Encoded, KeyType
from . import _saved_graph
from ._columns import NodeTimes, column_of, digest, on_cpu, read_ends
from ._epoch import Epoch
from ._saved_graph import Edges
from ._subgraph import ONLY_TYPE, DisjointSubgraph, EdgeType, Subgraph

# Pickles name these classes in this module.
__all__ = ["DisjointSubgraph", "NeighborSampler", "Subgraph"]
_Edges = _migrations.SamplerEdges1

Seeds = dict[str, tuple[Column, Column | None]]  # ids and times, by node type
Excluded = Sequence[tuple[EdgeType, Column, Column]]  # sources and targets not to be joined


class NeighborSampler:
    """Follows edges backwards from seed nodes, and samples each node's incoming edges.

    Nodes are keys of any kind. Any method may be called from several threads at once, and one that
    raises has changed nothing.

    Args:
        edge_index: The sources and targets, with the shape [2, edges] or as a pair of columns. For
            a graph with types, a dict of those by (source type, relation, target type). Weights and
            times are then dicts too, which may leave types out.
        num_neighbors: How many edges to take of each node in each hop; -1 takes all. It may be a
            dict by edge type.
        seed: Makes a sample depend only on this, the epoch and the arguments of `sample`. Without
            it, samples come from PyTorch's CPU generator.
        replace: Whether an edge may be taken more than once.
        disjoint: Gives each seed a subgraph of its own. Times imply it.
        edge_weight: Edges are drawn in proportion to these. One of weight 0 is never taken.
        edge_time: Numbers or timestamps. No edge later than its seed's time is taken.
        node_time: A `HashTensor`. Edges take their source node's time. Seeds default to theirs.
        temporal_strategy: "uniform", or "last" for the latest edges.
        strictly_before: Also leaves out an edge at the seed's own time.
        time_window: Leaves out edges that are more than this much earlier than the seed's time. It
            is a number, or a duration if the times are timestamps or durations.
    """

    _strictly_before = False
    _time_window: Any = None

    def __init__(
        self,
        edge_index: Any,
        num_neighbors: Sequence[int] | Mapping[EdgeType, Sequence[int]],
        *,
        seed: int | None = None,
        replace: bool = False,
        disjoint: bool = False,
        edge_weight: Any = None,
        edge_time: Any = None,
        node_time: Any = None,
        temporal_strategy: str = "uniform",
        strictly_before: bool = False,
        time_window: Any = None,
        _more_node_types: Iterable[str] = (),
    ) -> None:
        self._typed = isinstance(edge_index, Mapping)
        kinds = list(edge_index) if self._typed else [ONLY_TYPE]
        if not (kinds or _more_node_types) or not all(map(_is_edge_type, kinds)):
            raise ValueError(
                f"edge types must be (source, relation, target), but these are {kinds}"
            )
        self._last = _is_last(temporal_strategy)
        if edge_time is not None and node_time is not None:
            raise ValueError("give either edge_time or node_time, not both")
        self._fanouts = _checked_fanouts(num_neighbors, kinds)
        self._node_types = sorted(
            {*_more_node_types, *(kind[end] for kind in kinds for end in (0, 2))}
        )
        by_type = self._by_type(node_time, "node_time", self._node_types)
        self._node_times = {name: NodeTimes.of(each) for name, each in by_type.items()}
        self._epoch: Epoch | None = None
        self._set_seed(seed)
        edges = self._read_edges(edge_index, edge_weight, edge_time)
        self._build(list(edges.values()))
        self._replace, self._disjoint = bool(replace), bool(disjoint or self._has_times)
        self._set_time_limits(strictly_before, time_window)

    @property
    def _has_times(self) -> bool:
        return bool(self._timed or self._node_times)

    def _set_seed(self, seed: int | None) -> None:
        self._seed = None if seed is None else operator.index(seed)
        self._epoch = None if seed is None else self._epoch or Epoch()

    def _set_time_limits(self, strictly_before: bool, window: Any) -> None:
        if (strictly_before or window is not None) and not self._has_times:
            raise ValueError("strictly_before and time_window need a graph with times")
        if window is not None:
            _C.check_window(_window_column(window))
        self._strictly_before, self._time_window = bool(strictly_before), window

    def _changed(self, name: str, value: Any) -> "NeighborSampler":
        """A sampler of the same graph and epoch, with another value of a constructor's argument."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        match name:
            case "num_neighbors":
                other._fanouts = _checked_fanouts(value, list(self._fanouts))
            case "seed":
                other._set_seed(value)
            case "replace":
                other._replace = bool(value)
            case "disjoint":
                other._disjoint = bool(value or self._has_times)
            case "temporal_strategy":
                other._last = _is_last(value)
            case "strictly_before":
                other._set_time_limits(value, self._time_window)
            case "time_window":
                other._set_time_limits(self._strictly_before, value)
        return other

    def _by_type(self, value: Any, name: str, types: Sequence[Any]) -> Mapping[Any, Any]:
        if value is None:
            return {}
        if isinstance(value, Mapping) != self._typed:
            form = "a dict by type" if self._typed else "no dict, as the graph has no types"
            raise TypeError(f"{name} must be {form}")
        if not self._typed:
            return {types[0]: value}
        if unknown := [each for each in value if each not in types]:
            raise ValueError(
                f"{name} has the type {unknown[0]!r}, which is not one of {list(types)}"
            )
        return {each: column for each, column in value.items() if column is not None}

    def _read_edges(self, edge_index: Any, weight: Any, time: Any) -> dict[EdgeType, Edges]:
        graph = self._by_type(edge_index, "edge_index", list(self._fanouts))
        weights = self._by_type(weight, "edge_weight", list(graph) or [ONLY_TYPE])
        times = self._by_type(time, "edge_time", list(graph) or [ONLY_TYPE])
        if edge_index is None or (self._typed and len(graph) < len(edge_index)):
            raise TypeError("edge_index must hold sources and targets, not None")
        if times and self._node_times:
            raise ValueError("edge_time cannot be used, as the sampler was made with node_time")
        edges = {}
        for kind, ends in graph.items():
            sources, targets = read_ends(ends)
            weight, time = (
                on_cpu(each[kind]) if kind in each else None for each in (weights, times)
            )
            if kind[0] in self._node_times:
                time = self._node_times[kind[0]].at(sources)
            edges[kind] = sources, targets, weight, time
        return edges

    def _end_types(self) -> list[tuple[int, int]]:
        index = self._node_types.index
        return [(index(source), index(target)) for source, _, target in self._fanouts]

    def _build(self, edges: list[Edges]) -> None:
        types = [
            _C.EdgeType(f" of {kind}" * self._typed, *ends, weight is not None, time is not None)
            for kind, ends, (*_, weight, time) in zip(
                self._fanouts, self._end_types(), edges, strict=True
            )
        ]
        self._timed = any(each.timed for each in types)
        self._core = _C.Graph(len(self._node_types), types)
        self._add(dict(zip(self._fanouts, edges, strict=True)))

    def _add(self, edges: dict[EdgeType, Edges]) -> None:
        index = list(self._fanouts).index
        self._core.add(
            [
                _C.Edges(
                    index(kind), sources.native, targets.native, _native(weights), _native(times)
                )
                for kind, (sources, targets, weights, times) in edges.items()
            ]
        )

    @_compat.never_traced
    def add_edges(self, edge_index: Any, edge_weight: Any = None, edge_time: Any = None) -> None:
        """Adds edges, and their nodes if new. Edge ids continue from those of the earlier edges.

        The arguments are as for the constructor. Workers that are running do not see the change.
        """
        self._add(self._read_edges(edge_index, edge_weight, edge_time))

    def set_epoch(self, epoch: int) -> None:
        """With a `seed`, gives other samples from now on, in workers that are running too."""
        epoch = operator.index(epoch)
        if self._epoch is not None:
            self._epoch.set(epoch)

    @_compat.never_traced
    def sample(self, seeds: Any, node_type: str | None = None, *, time: Any = None) -> Subgraph:
        """`node_type` is the seeds' type, in a graph with types. `time` has a time per seed."""
        types = self._node_types
        if (node_type not in types) if self._typed else (node_type is not None):
            known = f"one of {types}" if self._typed else "None in a graph without types"
            raise ValueError(f"sample: node_type must be {known}, not {node_type!r}")
        times = None if time is None else on_cpu(time)
        *fields, batch = self._sample({node_type or "": (on_cpu(seeds), times)})
        if not self._disjoint:
            return Subgraph(*fields)
        found = DisjointSubgraph(*fields)
        vars(found)["batch"] = batch
        return found

    def _sample(self, seeds: Seeds, induced: bool = False, excluded: Excluded = ()) -> list[Any]:
        """The fields of a `Subgraph`, and then `batch`."""
        given = []
        for name, (ids, times) in seeds.items():
            if times is None and name in self._node_times:
                times = self._node_times[name].at(ids)
            is_idle = self._node_times and not self._timed  # no source has a time
            given.append(
                _C.Seeds(
                    self._node_types.index(name), ids.native, None if is_idle else _native(times)
                )
            )
        generator = self._generator(column for each in seeds.values() for column in each)
        draws = torch.randint(2**63 - 1, (len(self._fanouts),), generator=generator, device="cpu")
        rules = _C.SamplingRules(self._replace, self._disjoint, self._last, induced)
        index = list(self._fanouts).index
        options = _C.SamplingOptions(
            rules,
            self._strictly_before,
            None if self._time_window is None else _window_column(self._time_window),
            [_C.ExcludedEdges(index(kind), a.native, b.native) for kind, a, b in excluded],
        )
        sampled = self._core.sample(given, list(self._fanouts.values()), draws.tolist(), options)

        nodes, edges = sampled.nodes, sampled.edges
        keys = [KeyType(each.nodes.kind).decode(Encoded.of(each.nodes.keys)) for each in nodes]
        fields: list[tuple[Iterable[Any], list[Any]]] = [
            (self._node_types, keys),
            (self._fanouts, [each.edge_index for each in edges]),
            (self._fanouts, [each.ids for each in edges]),
            (self._node_types, [each.counts for each in nodes]),
            (self._fanouts, [each.counts for each in edges]),
            (self._node_types, [each.batch for each in nodes]),
        ]
        return [dict(zip(*field, strict=True)) if self._typed else field[1][0] for field in fields]

    def _generator(self, columns: Iterable[Column | None] = ()) -> torch.Generator | None:
        if self._epoch is None:
            return None
        numbers = (number for each in columns if each is not None for number in digest(each))
        return torch.Generator().manual_seed(
            hash((self._seed, self._epoch.get(), *numbers)) % 2**63
        )

    def _nodes(self, node_type: str) -> Column:
        """The nodes of this type that occur in an edge."""
        nodes = self._core.nodes(self._node_types.index(node_type))
        return column_of(nodes.keys.items, nodes.kind, nodes.keys.text)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_core": _saved_graph.saved(self._core),
            "_epoch": None if self._epoch is None else self._epoch.get(),
            "_node_times": {name: tuple(each) for name, each in self._node_times.items()},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if (graph := _migrations.pop_sampler_edges(vars(self))) is not None:
            edge_index = graph if self._typed else graph[ONLY_TYPE]
            NeighborSampler.__init__(self, edge_index, self._fanouts, seed=self._seed)
            self.set_epoch(int(state["_epoch"]))
        elif isinstance(state["_core"], dict):
            self._build(_saved_graph.edges_in(state["_core"], self._end_types()))
            self._epoch = None if self._seed is None else Epoch(state["_epoch"])
            self._node_times = {name: NodeTimes(*each) for name, each in self._node_times.items()}
        else:
            self._core = _C.Graph.receive(state["_core"])

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, _send)


def _send(sampler: NeighborSampler) -> tuple[Any, ...]:
    state = vars(sampler) | {"_core": sampler._core.send(share)}
    return copyreg.__newobj__, (type(sampler),), state  # type: ignore[attr-defined]


ForkingPickler.register(NeighborSampler, _send)


def _native(column: Column | None) -> _C.Column | None:
    return None if column is None else column.native


def _window_column(window: Any) -> _C.Column:
    return on_cpu(window.reshape(-1) if isinstance(window, torch.Tensor) else [window]).native


def _is_last(strategy: str) -> bool:
    if strategy not in ("uniform", "last"):
        raise ValueError(f"temporal_strategy must be 'uniform' or 'last', not {strategy!r}")
    return strategy == "last"


def _is_edge_type(kind: Any) -> bool:
    return isinstance(kind, tuple) and len(kind) == 3


def _checked_fanouts(
    num_neighbors: Sequence[int] | Mapping[EdgeType, Sequence[int]], kinds: list[EdgeType]
) -> dict[EdgeType, list[int]]:
    if not isinstance(num_neighbors, Mapping):
        num_neighbors = dict.fromkeys(kinds, num_neighbors)
    if set(num_neighbors) != set(kinds):
        raise ValueError(f"num_neighbors must name the edge types {kinds}, and no others")
    fanouts = {kind: [min(operator.index(n), 2**62) for n in num_neighbors[kind]] for kind in kinds}
    if len({len(hops) for hops in fanouts.values()}) > 1:
        raise ValueError("num_neighbors must have as many hops for every edge type")
    if any(fanout < -1 for hops in fanouts.values() for fanout in hops):
        raise ValueError("num_neighbors must be counts, or -1 for all")
    return fanouts
