"""PyG's two neighbour loaders, on Pinion's sampler.

Their inputs are held as positions, which PyG can put in batches. Samples hold the nodes' ids.
"""

import copyreg
import functools
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Sampler
from torch_geometric.data import HeteroData
from torch_geometric.loader import LinkLoader, NodeLoader

from .._keys.column import NUMBER
from .._keys.values import read_values
from .._tables.hash_tensor import HashTensor
from ..data._columns import on_cpu, read_times
from ..data._subgraph import ONLY_TYPE
from ._features import Features
from ._nodes import Nodes
from ._sampler import NeighborSampler
from ._source import Source


class _Shuffled(Sampler[int]):
    """Its order depends only on the seed and the epoch. Trainers call a sampler's `set_epoch`."""

    def __init__(self, count: int, neighbors: NeighborSampler) -> None:
        self._count, self._neighbors = count, neighbors

    def set_epoch(self, epoch: int) -> None:
        self._neighbors.set_epoch(epoch)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        generator = self._neighbors._sampler._generator()
        for part in torch.randperm(self._count, generator=generator, device="cpu").split(1 << 16):
            yield from part.tolist()


class _Loading:
    """What both loaders add to PyG's."""

    _base: Any  # PyG's loader
    input_data: Any
    sampler: Any
    transform: Callable[[Any], Any] | None
    transform_sampler_output: Callable[[Any], Any] | None
    filter_per_worker: bool

    def _read(
        self, data: Any, given: Any, make: Callable[[], NeighborSampler], custom_cls: Any
    ) -> Source:
        if given is not None and not isinstance(given, NeighborSampler):
            raise TypeError("neighbor_sampler must be a torch_pinion.pyg.NeighborSampler")
        self._neighbors = given or make()
        source, nodes = Source(data), self._neighbors._nodes
        for name, own in nodes.items():
            own.positions(self._neighbors._sampler._nodes(name), "edge_index")
        self._features = Features(source, nodes, custom_cls)
        self._time_kind = NUMBER
        return source

    def _read_times(self, times: Any, name: str, count: int) -> Tensor | None:
        core = self._neighbors._sampler
        if times is None:
            return None
        if not (core._timed or core._node_times):
            raise ValueError(f"{name} needs time_attr")
        ticks, self._time_kind = read_times(times, name)
        _check_length(name, ticks, count)
        return ticks

    def _options(
        self, count: int, filter_per_worker: bool | None, options: dict[str, Any]
    ) -> dict[str, Any]:
        """The keywords for PyG's loader."""
        in_workers = filter_per_worker is not False and not self._features.need_main_process()
        options = options | {"filter_per_worker": in_workers}
        generator = self._neighbors._sampler._generator()
        if generator is not None and options.get("generator") is None:
            options["generator"] = generator  # or each pass would draw from the global generator
            if options.get("shuffle") and options.get("sampler") is None:
                options |= {"shuffle": False, "sampler": _Shuffled(count, self._neighbors)}
        return options

    def set_epoch(self, epoch: int) -> None:
        """With a `seed`, gives another order, other samples and other negatives from now on."""
        self._neighbors.set_epoch(epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def _sample(self, inputs: Any) -> Any:
        raise NotImplementedError

    def collate_fn(self, index: Any) -> Any:
        out = self._sample(self.input_data[torch.as_tensor(index, dtype=torch.int64, device="cpu")])
        return self.filter_fn(out) if self.filter_per_worker else out

    def filter_fn(self, out: Any) -> Any:
        if self.transform_sampler_output:
            out = self.transform_sampler_output(out)
        own = {"data": self._features.plain, "transform": None, "transform_sampler_output": None}
        as_pyg_sees_it = SimpleNamespace(**vars(self) | own)
        batch = self._features.batch(out, functools.partial(self._base.filter_fn, as_pyg_sees_it))
        return batch if self.transform is None else self.transform(batch)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, _send)


def _send(loader: _Loading) -> tuple[Any, ...]:
    """A spawned worker gets only what it uses."""
    unused = ["data", "input_nodes", "edge_label_index", "_iterator"]
    unused += ["generator", "sampler", "batch_sampler"]  # PyTorch cannot send a generator
    unused += [] if loader.filter_per_worker else ["_features", "transform"]
    state = vars(loader) | dict.fromkeys(unused)
    return copyreg.__newobj__, (type(loader),), state  # type: ignore[attr-defined]


def _check_length(name: str, values: Tensor, count: int) -> None:
    if values.shape[:1] != (count,):
        raise ValueError(
            f"{name} must have the length of the inputs, {count}, not the shape "
            f"{tuple(values.shape)}"
        )


def _positions_or_mask(given: Any, nodes: Nodes) -> Tensor:
    if given is None:
        return torch.arange(len(nodes), device="cpu")
    is_keyed_mask = isinstance(given, HashTensor) and given.dtype == torch.bool
    ids = on_cpu(nodes.rows_in(given) if is_keyed_mask else given)
    if len(ids.runs) != 1 or ids.runs[0].values.dtype != torch.bool or ids.null is not None:
        return nodes.positions(ids, "input_nodes")
    if tuple(ids.shape) != (len(nodes),):
        raise ValueError(
            f"input_nodes is a mask of shape {tuple(ids.shape)}, but the number of "
            f"{nodes.label} is {len(nodes)}"
        )
    return ids.runs[0].values


class NeighborLoader(_Loading, NodeLoader):  # type: ignore[misc]
    """PyG's `NeighborLoader`, with its arguments and batches. Nodes may be named by keys.

    Args:
        node_keys: The keys of the nodes, or a dict of them by type. By default they are those of
            `x`, if that is one of Pinion's tables. Masks and plain attributes follow their order.
        seed: Makes the order and the samples depend only on this and on `set_epoch`.
    """

    _base = NodeLoader

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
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
        **kwargs: Any,
    ) -> None:
        make = functools.partial(
            NeighborSampler,
            data,
            num_neighbors,
            seed=seed,
            subgraph_type=subgraph_type if directed else "induced",
            replace=replace,
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            time_attr=time_attr,
            weight_attr=weight_attr,
            node_keys=node_keys,
        )
        source = self._read(data, neighbor_sampler, make, kwargs.get("custom_cls"))
        name, given = "", input_nodes
        if source.typed:
            is_pair = isinstance(given, tuple | list) and len(given) == 2
            name, given = given if is_pair else (given, None)
            if not isinstance(name, str) or name not in source.node_types:
                raise ValueError(
                    f"input_nodes must be one of {source.node_types}, or a pair of one and nodes"
                )
        chosen = _positions_or_mask(given, self._neighbors._nodes[name])
        count = int(chosen.sum()) if chosen.dtype == torch.bool else len(chosen)
        core = self._neighbors._sampler
        if input_time is None and core._timed and name not in core._node_times:
            raise ValueError("input_time is needed, as the input nodes have no times of their own")
        super().__init__(
            self._features.plain,
            self._neighbors,
            (name, chosen) if source.typed else chosen,
            self._read_times(input_time, "input_time", count),
            transform,
            transform_sampler_output,
            **self._options(count, filter_per_worker, kwargs),
        )
        self.data, self.input_nodes = data, input_nodes

    def _sample(self, inputs: Any) -> Any:
        ids = self._neighbors._nodes[inputs.input_type or ""].ids(inputs.node)
        return self._neighbors._from_nodes(inputs, ids, self._time_kind)


class LinkNeighborLoader(_Loading, LinkLoader):  # type: ignore[misc]
    """PyG's `LinkNeighborLoader`, with its arguments and batches. Nodes may be named by keys.

    `node_keys` and `seed` are as for `NeighborLoader`. The seed also fixes the negatives.
    """

    _base = LinkLoader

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
        **kwargs: Any,
    ) -> None:
        if time_attr is not None and edge_label_time is None:
            raise ValueError("time_attr needs edge_label_time")
        make = functools.partial(
            NeighborSampler,
            data,
            num_neighbors,
            seed=seed,
            subgraph_type=subgraph_type if directed else "induced",
            replace=replace,
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            time_attr=time_attr,
            weight_attr=weight_attr,
            node_keys=node_keys,
        )
        source = self._read(data, neighbor_sampler, make, kwargs.get("custom_cls"))
        kind, ends = (
            _type_and_ends(source, edge_label_index)
            if source.typed
            else (ONLY_TYPE, edge_label_index)
        )
        if ends is None and kind not in source.edges:
            raise ValueError(f"edge_label_index: the graph has no edges of the type {kind}")
        ends = source.edges[kind] if ends is None else ends
        positions = source.positions_of_ends(kind, ends, self._neighbors._nodes)
        count = positions.size(1)
        if edge_label is not None:
            edge_label = read_values(edge_label, None, "cpu")
            _check_length("edge_label", edge_label, count)
        super().__init__(
            self._features.plain,
            self._neighbors,
            (kind, positions) if source.typed else positions,
            edge_label,
            self._read_times(edge_label_time, "edge_label_time", count),
            neg_sampling,
            neg_sampling_ratio,
            transform,
            transform_sampler_output,
            **self._options(count, filter_per_worker, kwargs),
        )
        self.data, self.edge_label_index = data, edge_label_index

    def _sample(self, inputs: Any) -> Any:
        return self._neighbors._from_edges(
            inputs, inputs.row, inputs.col, self.neg_sampling, self._time_kind
        )


def _type_and_ends(source: Source, given: Any) -> tuple[Any, Any]:
    if isinstance(given, tuple | list) and len(given) > 1:
        kind, ends = (given, None) if isinstance(given[0], str) else given[:2]
        if isinstance(kind, tuple | list) and isinstance(source.graph, HeteroData):
            kind = source.graph._to_canonical(*kind)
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
