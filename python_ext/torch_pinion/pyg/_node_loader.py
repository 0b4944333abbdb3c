"""PyG's `NeighborLoader`, on Pinion's sampler."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric import loader

from .._tables.hash_tensor import HashTensor
from ..data._columns import on_cpu
from ._loading import Loading
from ._nodes import Nodes
from ._sampler import NeighborSampler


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


class NeighborLoader(Loading, loader.NeighborLoader):  # type: ignore[misc]
    """PyG's `NeighborLoader`, with its arguments and batches. Nodes may be named by keys.

    Args:
        node_keys: The keys of the nodes, or a dict of them by type. By default they are those of
            `x`, if that is one of Pinion's tables. Masks and plain attributes follow their order.
        seed: Makes the order and the samples depend only on this and on `set_epoch`.
        strictly_before: Also leaves out an edge at the seed's own time.
        time_window: Leaves out edges that are more than this much earlier than the seed's time.
    """

    _base, _sampler_name = loader.NodeLoader, "node_sampler"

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
        strictly_before: bool = False,
        time_window: Any = None,
        **kwargs: Any,
    ) -> None:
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
        inputs = (
            (name, chosen) if source.typed else chosen,
            self._read_times(input_time, "input_time", count),
            transform,
            transform_sampler_output,
        )
        self._start(data, count, inputs, kwargs | {"filter_per_worker": filter_per_worker})
        self.input_nodes = input_nodes

    def _sample(self, inputs: Any) -> Any:
        ids = self._neighbors._nodes[inputs.input_type or ""].ids(inputs.node)
        return self._neighbors._from_nodes(inputs, ids, self._time_kind)
